"""What several ranks allocate, and offload under DDP and FSDP2."""

import gc
import importlib.util

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from ampstep import OptimizerStep
from ampstep.tensors import offload
from tests.distributed.support import as_lists, mesh
from tests.support import assert_same, whole

pytestmark = pytest.mark.ranks(2)


@pytest.mark.full
@pytest.mark.cpu_only
@pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="needs transformers")
@pytest.mark.parametrize(("name", "wrapper"), [("SmolLM2", "ddp"), ("Qwen3-MoE", "ddp"), ("Qwen3-MoE", "fsdp")])
def test_the_peak_is_the_expected_one(name, wrapper):
    from bench.peaks import measure

    found, expected = measure(name, wrapper, small=True)
    assert found == pytest.approx(expected, rel=0.05), (found, expected)
    assert wrapper == "fsdp" or found < measure(name, None, small=True)[0] + 0.5


class Job:
    """Its first weight is longer than a bucket."""

    def __init__(self, wrapper, storage, where=None, layers=3):
        torch.manual_seed(0)
        widths = [640, 512, *[256] * layers]
        model = nn.Sequential(*map(nn.Linear, widths, widths[1:])).bfloat16()
        for each in [*model, model] if wrapper == "fsdp" else ():
            fully_shard(each, mesh=mesh("dp"))
        self.model = DistributedDataParallel(model) if wrapper == "ddp" else model
        optimizer = torch.optim.AdamW(model.parameters())
        options = {"storage": storage, "offload": where, "accumulation_steps": 2, "max_grad_norm": 0.1}
        self.step = OptimizerStep(optimizer, self.model, **options)

    def train(self, *indices):
        for index in indices:
            x = torch.randn(2, 640, generator=torch.Generator().manual_seed(2 * index + dist.get_rank()), device="cpu")
            self.step(self.model(x.to(torch.get_default_device(), torch.bfloat16)).float().square().mean())
        return self

    def masters(self):
        with self.step.fp32_weights():
            return [whole(each) for each in self.model.parameters()]


@pytest.mark.parametrize("storage", ["32/32/8", "32/32/16"])
@pytest.mark.parametrize("is_unused_on_rank_1", [False, True])
def test_a_tensor_that_travels_in_stretches(storage, is_unused_on_rank_1, engine):
    """With SGD at a rate of 1 and from weights of 0, the masters show the gradient that the step has used."""
    model = DistributedDataParallel(nn.Linear(1000, 777).bfloat16())
    weight, bias = (nn.init.zeros_(each) for each in model.parameters())
    step = OptimizerStep(torch.optim.SGD([weight, bias], lr=1), model, storage=storage, engine=engine)
    slopes = (torch.arange(weight.numel()).view_as(weight) % 251 + 1) / 256
    is_used = not (is_unused_on_rank_1 and dist.get_rank() == 1)
    step(bias.float().sum() + ((weight * slopes * 2 ** dist.get_rank()).sum() if is_used else 0))
    with step.fp32_weights():
        errors = weight.detach() + slopes * (0.5 if is_unused_on_rank_1 else 1.5)
        assert errors.abs().max() < 0.06 and errors.mean().abs() < 1e-4 and bias.unique().tolist() == [-1]
        return weight.double().sum().item()


def test_ddp_averages_again_when_the_step_is_gone():
    model = DistributedDataParallel(nn.Linear(3, 1).bfloat16())
    step = OptimizerStep(torch.optim.SGD(model.parameters()), model, engine="torch")
    step(model(torch.ones(3, dtype=torch.bfloat16)).sum())
    del step
    gc.collect()
    model.forward(torch.full((3,), 2.0 * dist.get_rank(), dtype=torch.bfloat16)).sum().backward()
    assert model.module.weight.grad.tolist() == [[1, 1, 1]]


each_wrapper = pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])


@pytest.mark.cuda_only
@pytest.mark.every_case
@each_wrapper
@pytest.mark.parametrize(("storage", "where"), [("24/8/8", "all"), (None, "all"), ("24/8", "state")])
def test_offload_changes_no_bit_also_through_a_checkpoint(wrapper, storage, where, tmp_path):
    job, resumed = Job(wrapper, storage, where).train(0, 1), Job(wrapper, storage, where)
    assert offload.is_offloaded(job.step._inner.parameters.slots[0].master.stored)
    dcp.save({"model": job.model, "step": job.step}, checkpoint_id=tmp_path)
    dcp.load({"model": resumed.model, "step": resumed.step}, checkpoint_id=tmp_path)
    expected = Job(wrapper, storage).train(*range(6)).masters()
    assert_same([each.train(*range(2, 6)).masters() for each in (job, resumed)], [expected, expected])
    return as_lists(expected[1::2])


@pytest.mark.cuda_only
@each_wrapper
def test_offloaded_sums_pass_through_the_device_in_pieces(wrapper):
    """Under FSDP2, the shards of the gradients no longer wait for the end of the backward pass either."""

    def peak(where):
        gc.collect()
        job = Job(wrapper, "24/8/8", where, layers=60).train(0, 1)
        torch.cuda.reset_peak_memory_stats()
        job.train(2, 3)
        return torch.cuda.max_memory_allocated() / sum(map(torch.numel, job.model.parameters()))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ampstep.storage.packs.CAPACITY", {"cpu": 2**15, "other": 2**15})
        patch.setattr("ampstep.engines.torch.batched.STRETCH", {"cpu": 2**16, "other": 2**16})
        assert (saved := peak(None) - peak("all")) > {"ddp": 3.8, "fsdp": 4.8 / 2}[wrapper], saved


def test_a_fresh_steps_state_leaves_the_dtypes_of_sharded_weights_alone():
    job = Job("fsdp", "24/8")
    job.step.state_dict()
    assert {each.clone().dtype for each in job.model.parameters()} == {torch.bfloat16}
    assert {each._spec.tensor_meta.dtype for each in job.model.parameters()} == {torch.bfloat16}


@each_wrapper
def test_paired_moments_resume_exactly_from_a_distributed_checkpoint(wrapper, tmp_path):
    if wrapper == "fsdp" and torch.__version__ < "2.7":
        pytest.skip("its FSDP2 fails on this model on a CPU, also without a step")
    job, resumed = Job(wrapper, "24/4/8").train(0, 1), Job(wrapper, "24/4/8")
    dcp.save({"model": job.model, "step": job.step}, checkpoint_id=tmp_path)
    dcp.load({"model": resumed.model, "step": resumed.step}, checkpoint_id=tmp_path)
    assert_same(resumed.train(2, 3).masters(), expected := job.train(2, 3).masters())
    return as_lists(expected[1::2])
