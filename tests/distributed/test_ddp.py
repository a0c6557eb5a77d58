"""DistributedDataParallel: its options, what users leave in their loops, and what is refused."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

from ampstep import OptimizerStep, RestoreBuffers, UnsupportedError
from tests.distributed.support import (
    Collectives,
    Run,
    as_lists,
    batch,
    logged,
    net,
    sgd,
    squared_error,
    vector_step,
    whole_weights,
    wrap,
)
from tests.gradients.apex_double import amp_module
from tests.support import assert_same, make_step, weight_dtype

pytestmark = pytest.mark.ranks(2)

OPTIONS = ["find_unused_parameters", "gradient_as_bucket_view", "static_graph"]


@pytest.mark.parametrize("option", OPTIONS)
def test_ddp_options(mode, option):
    run = Run("ddp", mode, wrap_with={option: True}, accumulation_steps=2)
    return [run.window(indices) for indices in ([0, 1], [2, 3], [4])]


@pytest.mark.parametrize("calls", [{0}, {1}, {0, 1}])
def test_leftover_no_sync(mode, calls):
    run = Run("ddp", mode, accumulation_steps=2)
    for first in (0, 2):
        for call in range(2):
            with run.model.no_sync() if call in calls else contextlib.nullcontext():
                result = run.feed(first + call)
        seen = run.check(result, run.plain_update(run.joined([first, first + 1])))
    return seen


@pytest.mark.parametrize("find_unused", [False, True])
def test_parameter_used_on_one_rank_only(mode, engine, find_unused):
    run = Run("ddp", mode, engine=engine, wrap_with={"find_unused_parameters": find_unused})
    for user in (0, 1):
        result, x = run.feed(user, spare=run.share == user), run.joined([user])
        output = torch.cat([run.plain(batch(user, share), spare=share == user) for share in range(2)])
        seen = run.check(result, run.plain_update(x, loss=squared_error(output, x)))
    return seen


def test_sum_over_ranks_is_fp32(engine):
    model, step = vector_step("ddp", 1, "bf16-master", engine=engine)
    step(model([256, 1][dist.get_rank()]))
    assert whole_weights(step)[0].item() == -128.5  # bf16 has no 257.


def test_validation_on_one_rank_only():
    run = Run("ddp", accumulation_steps=2, make_model=with_batch_norm)
    for index in range(4):
        result = run.feed(index)
        if run.share == 0:
            with Collectives() as collectives, torch.no_grad():
                run.model.eval()(batch(9, 0))
            run.model.train()
            assert collectives.seen == []
    assert result.updated
    return as_lists(run.model.state_dict().values())


def with_batch_norm(mode):
    return nn.Sequential(nn.BatchNorm1d(6, momentum=0.5), net(mode))


@pytest.mark.parametrize("broadcast", [True, False])
def test_buffers_are_those_of_rank_0_after_each_window(broadcast):
    options = {} if broadcast else {"broadcast_buffers": False}
    run = Run("ddp", accumulation_steps=2, make_model=with_batch_norm, wrap_with=options)
    expected = torch.zeros(6)
    for index in range(4):
        expected = (expected + batch(index, 0 if broadcast else run.share).mean(0)) / 2
        if run.feed(index).updated:
            torch.testing.assert_close(run.model.module[0].running_mean, expected)
    assert run.step.updates == 2


@pytest.mark.parametrize("bad_rank", [0, 1])
def test_restore_buffers(bad_rank):
    run = Run("ddp", make_model=with_batch_norm, hooks=[RestoreBuffers()])
    run.feed(0)
    before = as_lists(run.model.buffers())
    assert run.step(run.model(batch(1, 0) * (math.nan if run.share == bad_rank else 1)).mean()).skipped
    assert as_lists(run.model.buffers()) == before
    return before


@pytest.mark.parametrize("compiled", ["outside", "inside"])
@pytest.mark.parametrize("mode", ["fp32", "bf16-master"])
@pytest.mark.full
def test_compiled_model(mode, compiled):
    torch.compiler.reset()
    run = Run("none", mode)
    if compiled == "inside":
        run.model = wrap(torch.compile(run.model, backend="aot_eager", dynamic=True), "ddp", bucket_cap_mb=25)
    else:
        run.model = torch.compile(wrap(run.model, "ddp", bucket_cap_mb=25), backend="aot_eager", dynamic=True)
    run.step = make_step(run.optimizer, run.model, mode=mode, accumulation_steps=2)
    assert next(run.step.named_parameters())[0] == "first.weight"
    return [run.window([0, 1]), run.window([2, 3])]


class Lookup(nn.Module):
    def __init__(self, mode, sparse, tied):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.out = nn.Embedding(9, 4, sparse=sparse), nn.Linear(4, 9)
        if tied:
            self.out.weight = self.table.weight
        self.to(weight_dtype(mode))

    def forward(self, rows):
        return self.out(self.table(torch.tensor(rows))).float().square().mean()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("weights", [(3, 2), (3, 0)])
def test_sparse_embedding_equals_the_dense_one(mode, tied, weights):
    rows = [[1, 1, 4], [4, 7]]
    run = Run("none", mode, make_model=lambda mode: Lookup(mode, False, tied))
    model = wrap(Lookup(mode, True, tied), "ddp")
    run.step = make_step(sgd(model.parameters()), model, mode=mode, accumulation_steps=2, max_grad_norm=0.2)
    joined = [row for rank in range(2) if weights[rank] for row in rows[rank]] * 2
    for _ in range(2):
        for _ in range(2):
            result = run.step(lambda: model(rows[dist.get_rank()]), weight=weights[dist.get_rank()])
        seen = run.check(result, run.plain_update(joined, lambda ps: clip_grad_norm_(ps, 0.2), run.plain(joined)))
    return seen


def test_sparse_adam_on_a_model_with_no_dense_parameter():
    torch.manual_seed(0)
    model = wrap(nn.Embedding(5, 2, sparse=True), "ddp")
    before = model.module.weight.detach().clone()
    step = OptimizerStep(torch.optim.SparseAdam(model.parameters(), lr=0.5), model)
    assert step(model(torch.tensor([2 * dist.get_rank()])).sum()).grad_norm == pytest.approx(1)
    assert (before - model.module.weight)[:, 0].tolist() == pytest.approx([0.5, 0, 0.5, 0, 0], abs=1e-5)


def test_complex_fp64_channels_last_and_scalar_parameters():
    class Assorted(nn.Module):
        def __init__(self, tensors):
            super().__init__()
            self.all = nn.ParameterList(tensors)

        def forward(self, g):
            return sum((p * torch.arange(p.numel()).view(p.shape) * g).real.sum() for p in self.all)

    image = torch.zeros(2, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    model = wrap(Assorted([torch.zeros(3, dtype=torch.float64), image, torch.zeros(()), torch.zeros(0)]), "ddp")
    model.module.all.append(torch.zeros(3, dtype=torch.complex64))  # Not every gloo can broadcast it for DDP.
    step = OptimizerStep(torch.optim.SGD(model.parameters(), lr=1.0), model)
    g, weight = [(4, 1), (0, 3)][dist.get_rank()]
    assert step(model(g), weight=weight).updated
    for p in model.parameters():
        torch.testing.assert_close(p.detach(), -torch.arange(p.numel()).view(p.shape).to(p.dtype))


def test_parameter_outside_the_model_is_reduced_too():
    model, outside = wrap(net(), "ddp"), nn.Parameter(torch.zeros(()))
    step = OptimizerStep(torch.optim.SGD([*model.parameters(), outside], lr=1.0), model)
    step(model(batch(0, 0)).mean() + outside * (1 + 2 * dist.get_rank()))
    assert outside.item() == -2


@pytest.mark.parametrize("option", [None, *OPTIONS])
@pytest.mark.parametrize("before", ["a forward pass", "one iteration", "three iterations"])
def test_step_is_built_on_a_ddp_model_that_has_run(option, before):
    run = Run("none")
    run.model = wrap(net(), "ddp", **({option: True} if option else {}))
    if before == "a forward pass":
        run.loss(7)
    for _ in range({"one iteration": 1, "three iterations": 3}.get(before, 0)):
        run.loss(7).backward()
    run.step = OptimizerStep(sgd(run.model.parameters()), run.model)
    return [run.window([index]) for index in range(3)]


@pytest.mark.parametrize("option", [None, *OPTIONS])
def test_dropping_the_last_step_gives_ddp_its_reduction_back(option):
    run = Run("ddp", wrap_with={option: True} if option else {})
    run.window([0])
    second = OptimizerStep(run.optimizer, run.model)
    run.step = second
    run.window([1])
    del run.step, second
    for index in range(3):
        for model in (run.model, run.plain):
            model.zero_grad()
        run.model(batch(index, run.share)).mean().backward()
        (sum(run.plain(batch(index, share)).mean() for share in range(2)) / 2).backward()
        for ours, plain in zip(run.model.parameters(), run.plain.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, plain.grad)


def test_two_ddp_models_with_a_step_each():
    torch.manual_seed(0)
    make = lambda: (nn.Linear(6, 6), net())  # noqa: E731
    models, plain = [wrap(model, "ddp") for model in make()], make()
    for model, copy in zip(models, plain, strict=True):
        copy.load_state_dict(model.module.state_dict())
    steps = [OptimizerStep(sgd(model.parameters()), model) for model in models]
    optimizers = [sgd(model.parameters()) for model in plain]
    for index in range(4):
        turn, x, joined = index % 2, batch(index, dist.get_rank()), torch.cat([batch(index, 0), batch(index, 1)])
        steps[turn](squared_error(models[1](models[0](x)), x), weight=len(x))
        optimizers[turn].zero_grad()
        squared_error(plain[1](plain[0](joined)), joined).backward()
        optimizers[turn].step()
    for model, copy in zip(models, plain, strict=True):
        torch.testing.assert_close(list(model.parameters()), list(copy.parameters()))


def test_ddp_on_a_subgroup():
    own, _ = dist.new_subgroups(1)
    model = wrap(net(), "ddp", process_group=own)
    assert OptimizerStep(sgd(model.parameters()), model)(model(batch(0, 0)).mean(), weight=3).weight == 3


@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
def test_apex(level):
    with amp_module() as amp:
        run = Run("none", make_model=lambda _: net().half().float())
        model = net().half().float()
        model, optimizer = amp.initialize(model, sgd(model.parameters()), opt_level=level, verbosity=0)
        if level != "O0":
            amp.load_state_dict({"loss_scaler0": {"loss_scale": 256.0, "unskipped": 0}})
        run.model, run.mode = wrap(model, "ddp"), "fp16"
        run.step = OptimizerStep(optimizer, run.model, accumulation_steps=2)
        run.window([0, 1])
        loss = run.loss(2)
        loss.register_hook(lambda grad: grad * (math.inf if run.share else 1))
        run.step(loss)
        assert run.feed(3).reason == ("nonfinite_grad" if level == "O0" else "overflow")
        assert run.step.loss_scale == (1 if level == "O0" else 128)
        run.window([4, 5])
        for index in (6, 7):
            result = run.feed(index) if run.share else run.step(run.loss(index) * math.nan, weight=0)
        return run.check(result, run.plain_update(run.joined([6, 7], [1]))), amp.state_dict()


def register(model, kind):
    if kind == "fp16_compress_hook":
        model.register_comm_hook(None, fp16_compress_hook)
    else:
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)


@pytest.mark.parametrize("kind", ["fp16_compress_hook", "FP16_COMPRESS"])
def test_communication_hook_is_refused_and_ddp_is_left_as_it_was(kind):
    model = wrap(net(), "ddp")
    register(model, kind)
    with pytest.raises(UnsupportedError, match=kind):
        OptimizerStep(sgd(model.parameters()), model)
    model(batch(0, dist.get_rank())).mean().backward()
    return as_lists(p.grad for p in model.parameters())


@pytest.mark.parametrize("kind", ["fp16_compress_hook", "FP16_COMPRESS"])
def test_communication_hook_that_comes_later_is_refused_before_anything_changes(kind):
    run = Run("ddp", accumulation_steps=2)
    run.feed(0)
    register(run.model, kind)
    for action in (lambda: run.feed(1), run.step.flush):
        with pytest.raises(UnsupportedError, match=kind):
            action()
    assert run.step.pending == 1
    assert_same(whole_weights(run.step), run.start)


def test_join_is_refused():
    run = Run("ddp")
    with pytest.raises(UnsupportedError, match="Join.*weight=0"), Join([run.model]):
        run.feed(0)
    assert_same(whole_weights(run.step), run.start)


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}], ids=str)
def test_a_framework_that_turns_the_reduction_back_on(mode, options):
    run = Run("ddp", mode, accumulation_steps=2, wrap_with=options)
    for first in (0, 2, 4):
        run.model.require_backward_grad_sync = True
        with Collectives() as collectives:
            run.feed(first)
        run.model.require_backward_grad_sync = True
        run.check(run.feed(first + 1), run.plain_update(run.joined([first, first + 1])))
        # Only the first call has any, with which the ranks compare their settings.
        assert [size for name, size in collectives.seen if name == "allreduce"] == ([] if first else [32])


def test_other_combinations_that_cannot_be_right_are_refused():
    from torch.distributed._composable import replicate

    ignoring, delaying = net(), net()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(ignoring, ["head.bias"])
    bias = delaying.head.bias
    delayed = {"delay_all_reduce_named_params": [("head.bias", bias)], "param_to_hook_all_reduce": bias}
    elsewhere = wrap(net(), "ddp", process_group=dist.new_group([0, 1]))
    for model, options, message in [
        (wrap(ignoring, "ddp"), {}, "ignore head.bias"),
        (DistributedDataParallel(delaying, **delayed), {}, "delay_all_reduce_named_params"),
        (replicate(net()), {}, "replicate"),
        (nn.ModuleList([wrap(net(), "ddp"), elsewhere]), {}, "different process groups"),
        (nn.ModuleList([wrap(net(), "ddp"), wrap(net(), "fsdp")]), {}, "DDP cannot be combined with FSDP"),
        (wrap(net(), "ddp"), {"shared_model": net()}, "shared_model"),
    ]:
        with pytest.raises(UnsupportedError, match=message):
            OptimizerStep(sgd(model.parameters()), model, **options)


def test_warns_of_parameters_that_nothing_reduces():
    with logged() as messages:
        Run("ddp", make_optimizer=lambda ps: sgd(list(ps)[:-1])).feed(0)
    assert len(messages) == 1 and "head.bias" in messages[0] and "across ranks" in messages[0]


@pytest.mark.ranks(2)
def test_buckets_that_leave_early_count_after_a_custom_backward_of_weight_0():
    run = Run("ddp", accumulation_steps=2)

    def masked(scale):
        loss = run.loss(0)
        (scale * loss).backward()
        return loss

    run.step.custom_backward(masked, weight=0)
    return run.check(run.feed(1), run.plain_update(run.joined([1])))
