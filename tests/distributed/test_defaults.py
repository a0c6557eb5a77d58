"""On several ranks too, a job with no option set gets the right result or an error."""

import gc
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD

from ampstep import OptimizerStep, UnsupportedError
from tests.distributed.support import logged, mesh, whole_weights

pytestmark = [pytest.mark.ranks(2), pytest.mark.every_case]


class Slope(nn.Module):
    """Counts its inputs in this rank's element of a buffer."""

    def __init__(self, size=1, persistent=True):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size))
        self.register_buffer("tokens", torch.zeros(2), persistent=persistent)

    def forward(self, slope):
        self.tokens[dist.get_rank()] += 4
        return (self.weight.float() * slope).sum()


@pytest.mark.parametrize("persistent", [False, True])
def test_the_loop_finds_each_ranks_own_buffer_after_an_update(persistent):
    def counts(with_step):
        ddp, seen = DistributedDataParallel(Slope(persistent=persistent)), []
        step = OptimizerStep(SGD(ddp.parameters(), lr=1), ddp) if with_step else torch.Tensor.backward
        for index in range(3):
            step(ddp(1.0))
            dist.all_reduce(total := ddp.module.tokens.clone())
            seen.append(total.tolist())
            if not index:
                ddp.module.tokens.zero_()
        return seen

    assert counts(True) == counts(False) == [[4, 4], [4, 4], [12, 4]]


def test_a_rank_may_still_validate_alone_or_run_no_forward_pass():
    ddp = DistributedDataParallel(Slope())
    step = OptimizerStep(SGD(ddp.parameters(), lr=1), ddp)
    for _ in range(3):
        step(torch.zeros(()), weight=0) if dist.get_rank() else step(ddp(1.0))
        if dist.get_rank():
            with torch.no_grad():
                ddp(1.0)
            ddp.eval()(1.0)
            ddp.train()
    assert ddp.module.weight.item() == -3


@pytest.mark.parametrize("given", ["nothing", "the inner model"])
def test_a_ddp_that_the_step_was_not_given_is_found(given):
    ddp = DistributedDataParallel(Slope())
    with logged() as messages:
        step = OptimizerStep(
            SGD(ddp.parameters(), lr=1), None if given == "nothing" else ddp.module, accumulation_steps=2
        )
        for weight in ((1, 1), (1, 3))[dist.get_rank()]:
            step(ddp((6.0, 0.0)[dist.get_rank()]), weight=weight)
    assert ddp.module.weight.item() == pytest.approx(-2) and not messages


def test_a_ddp_that_comes_after_the_step_is_an_error():
    step = OptimizerStep(SGD((model := Slope()).parameters(), lr=1), model)
    with pytest.raises(UnsupportedError, match="after wrapping"):
        step((ddp := DistributedDataParallel(model))(1.0))
    assert ddp.module.weight.item() == 0


def test_a_ddp_that_was_dropped_does_not_count_although_it_is_not_collected():
    gc.disable()
    try:
        ddp = DistributedDataParallel(model := Slope())
        vars(ddp)["cycle"] = ddp
        del ddp
        with logged() as messages:
            OptimizerStep(SGD(model.parameters(), lr=1), model)(model(float(dist.get_rank())))
    finally:
        gc.enable()
    assert model.weight.item() == -dist.get_rank() and ["alone" in each for each in messages] == [True]


def test_a_plain_optimizer_on_a_part_of_a_ddp_model_is_an_error():
    """The step has turned DDP's reduction off, so that part's replicas would drift apart."""
    ddp = DistributedDataParallel(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)))
    step, other = OptimizerStep(SGD(ddp.module[0].parameters()), ddp), SGD(ddp.module[1].parameters())
    step(ddp(torch.ones(1)).sum())
    other.step()
    with pytest.raises(UnsupportedError, match="1.weight, 1.bias, whose gradients are not reduced"):
        step(ddp(torch.ones(1)).sum())


def test_shards_that_were_replaced_before_fsdps_first_forward_pass():
    fully_shard(model := Slope(4), mesh=mesh("dp"))
    model.load_state_dict({name: each.clone() for name, each in model.state_dict().items()}, assign=True)
    step = OptimizerStep(SGD(model.parameters(), lr=1), model)
    step(model(2.0 * dist.get_rank()))
    assert whole_weights(step)[0].tolist() == [-1] * 4


@pytest.mark.full
@pytest.mark.cpu_only
@pytest.mark.parametrize("experts", [1, 2])
def test_a_model_that_from_pretrained_has_sharded(experts, tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    from transformers.distributed import DistributedConfig

    from tests.integrations.support import fresh_frameworks, small_mixture

    torch.manual_seed(0)
    plain, tokens = small_mixture(), torch.randint(32, (2, 1, 16))
    plain.save_pretrained(tmp_path)
    dist.barrier()
    with fresh_frameworks():
        config = DistributedConfig(fsdp_size=2, ep_size=experts)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, distributed_config=config).train()
    step = OptimizerStep(SGD(model.parameters(), lr=1), model, max_grad_norm=0.5)
    result = step(model(own := tokens[dist.get_rank()], labels=own).loss, weight=1 + 2 * dist.get_rank())
    sum(share * plain(each, labels=each).loss for share, each in zip((0.25, 0.75), tokens, strict=True)).backward()
    assert result.grad_norm == pytest.approx(nn.utils.clip_grad_norm_(plain.parameters(), 0.5).item(), rel=1e-4)
    SGD(plain.parameters(), lr=1).step()
    torch.testing.assert_close(whole_weights(step), list(plain.parameters()), rtol=0, atol=1e-5)


@pytest.mark.cuda_only
def test_a_hook_that_fsdp_calls_before_its_copy_to_the_host_has_ended():
    """torch does so before 2.13. Later releases wait if the parameter has a hook, so this one hides its hooks."""
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives

    fully_shard(model := Slope(4).bfloat16(), mesh=mesh("dp"), offload_policy=CPUOffloadPolicy())
    step = OptimizerStep(SGD(model.parameters(), lr=1), model)

    def passes(scale):
        (scale * model(1.0)).backward()
        return 0.0

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_fsdp_collectives, "bool", lambda _: False, raising=False)
        result = step.custom_backward(passes)
    assert result.grad_norm == pytest.approx(math.sqrt(4))
