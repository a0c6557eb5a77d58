"""Optimizers that run their own `step()` on batches of compact parameters, on several ranks."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from ampstep import OptimizerStep
from ampstep.engines.torch import batched
from tests.distributed.support import as_lists, batch, net, squared_error, wrap
from tests.support import assert_same, whole

# torch's Adafactor does not run on FSDP's shards, with or without a step.
PAIRS = [("ddp", "Muon"), ("ddp", "Adafactor"), ("ddp", "NAdam"), ("fsdp", "Muon"), ("fsdp", "NAdam")]
each_pair = pytest.mark.parametrize(("wrapper", "name"), PAIRS)


class Job:
    """AdamW has the vectors. Under FSDP one rank's shards of `head` are empty, and torch's Muon fails on that."""

    def __init__(self, wrapper, name, storage, seed=0, order=1):
        self.model = wrap(net("bf16-master", seed), wrapper)
        parameters = list(self.model.parameters())[::order]
        theirs = {p: None for p in parameters if p.ndim == 2 and (len(p) > 1 or name != "Muon")}
        rest = torch.optim.AdamW([p for p in parameters if p not in theirs], eps=0.01)
        optimizers = [getattr(torch.optim, name)(list(theirs), lr=0.01), rest]
        self.step = OptimizerStep(optimizers, self.model, storage=storage, max_grad_norm=1.0)

    def train(self, start, stop):
        with patch.object(batched, "SMALLEST_BATCH", 50):
            for index in range(start, stop):
                x = batch(index, dist.get_rank())
                with self.step.autocast():
                    loss = squared_error(self.model(x), x)
                assert self.step(loss).updated
        with self.step.fp32_weights():
            return [whole(p).flatten().clone() for p in self.model.parameters()]


@pytest.mark.ranks(2)
@each_pair
def test_split_masters_follow_the_default_storage(wrapper, name):
    found, expected = (Job(wrapper, name, storage).train(0, 3) for storage in ("32/32", None))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
    return as_lists(found)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["Muon", "Adafactor", "NAdam"])
def test_replicas_stay_identical_in_any_order_of_the_parameters(name):
    return as_lists(Job("ddp", name, "24/8/8", order=-1 if dist.get_rank() else 1).train(0, 4))


@pytest.mark.ranks(2)
@each_pair
def test_resume_is_exact(wrapper, name, tmp_path):
    straight, resumed = (Job(wrapper, name, "24/8/8", seed) for seed in (0, 1))
    straight.train(0, 2)
    dcp.save({"model": straight.model, "step": straight.step}, checkpoint_id=tmp_path)
    dcp.load({"model": resumed.model, "step": resumed.step}, checkpoint_id=tmp_path)
    assert_same(resumed.train(2, 4), straight.train(2, 4))
