"""`fully_shard([a, b])`: modules that share one group of parameters, as Trainer and Accelerate set them up."""

import math

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard

from tests.distributed.support import Run, Vector, batch, mesh, net, sgd, squared_error, whole_weights
from tests.support import make_step

pytestmark = pytest.mark.ranks(2)

needs_partial_groups = pytest.mark.skipif(
    not hasattr(FSDPModule, "reset_iter_state"), reason="this torch must run all modules of a group, in one pass"
)


class Pair(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.a, self.b = Vector(2, mode), Vector(2, mode)

    def forward(self, g):
        return self.a(g) + self.b(g)


@pytest.mark.parametrize("closed_by", ["a pass that syncs", "a pass that does not", "flush"])
def test_every_deferred_micro_batch_counts(mode, engine, closed_by):
    model = Pair(mode)
    fully_shard([model.a, model.b], mesh=mesh("dp"))
    fully_shard(model, mesh=mesh("dp"))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    step = make_step(optimizer, model, mode=mode, engine=engine, accumulation_steps=None if closed_by == "flush" else 2)
    for g in (8.0, 2.0):
        model.set_requires_gradient_sync(g == 2 and closed_by == "a pass that syncs")
        step(model(torch.tensor(g)))
    step.flush()
    assert [each.tolist() for each in whole_weights(step)] == [[-5, -5], [-5, -5]]


def grouped_run(mode, group, **options):
    """As Accelerate does it, the group stays gathered between the forward and the backward pass."""
    run = Run("none", mode)
    run.model = net(mode)
    fully_shard(run.model.up, mesh=mesh("dp"))
    fully_shard([getattr(run.model, name) for name in group], mesh=mesh("dp"), reshard_after_forward=False)
    fully_shard(run.model, mesh=mesh("dp"))
    run.optimizer = sgd(run.model.parameters())
    run.step = make_step(run.optimizer, run.model, mode=mode, **options)
    return run


def feed(run, index, loss_of, how):
    x = batch(index, run.share)

    def loss():
        with run.step.autocast():
            return loss_of(run.model, x, index)

    def backward(scale):
        ((value := loss()) * scale).backward()
        return value

    return run.step(loss(), weight=len(x)) if how == "step" else run.step.custom_backward(backward, weight=len(x))


def checked_window(run, indices, loss_of, defers, how="step"):
    for index in indices:
        run.model.set_requires_gradient_sync(not defers or index == indices[-1])
        result = feed(run, index, loss_of, how)
    return checked_update(run, result, indices, loss_of)


def checked_update(run, result, indices, loss_of):
    parts = {index: run.joined([index]) for index in indices}
    loss = sum(len(x) * loss_of(run.plain, x, index) for index, x in parts.items()) / sum(map(len, parts.values()))
    return run.check(result, run.plain_update(run.joined(indices), loss=loss))


def with_all(model, x, index):
    return squared_error(model(x), x)


def with_spare_in_some(model, x, index):
    return squared_error(model(x, spare=index in (0, 5)), x)


def with_spare_outside(model, x, index):
    """As a loss that applies the output layer by itself."""
    output = model(x, spare=False)
    return squared_error(model.spare(output.expand(-1, 7)), x)


@pytest.mark.parametrize("how", ["step", "custom_backward"])
@pytest.mark.parametrize("defers", [True, False])
@pytest.mark.parametrize("group", [("spare", "head"), ("first", "spare", "head")], ids=["tail", "both ends"])
@pytest.mark.parametrize(
    "loss_of",
    [with_all, *(pytest.param(each, marks=needs_partial_groups) for each in (with_spare_in_some, with_spare_outside))],
)
@pytest.mark.skipif(torch.__version__ < "2.7", reason="its FSDP2 fails on this model on a CPU, also without a step")
def test_the_update_is_that_of_the_joined_batch(mode, loss_of, group, defers, how):
    run = grouped_run(mode, group, accumulation_steps=3)
    return [checked_window(run, range(first, first + 3), loss_of, defers, how) for first in (0, 3)]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its FSDP2 fails on this model on a CPU, also without a step")
def test_a_deferred_nan_of_weight_0_adds_nothing(mode):
    run = grouped_run(mode, ("first", "spare", "head"), accumulation_steps=3)
    run.model.set_requires_gradient_sync(False)
    run.feed(0)
    run.step(run.loss(1) * math.nan, weight=0)
    return run.check(run.feed(2), run.plain_update(run.joined([0, 2])))


@needs_partial_groups
@pytest.mark.parametrize("defers", [True, False])
def test_a_module_that_ran_alone_keeps_no_stale_weights(mode, defers):
    """FSDP takes the group to be in the middle of a forward pass, and its `reshard()` then does nothing."""
    run = grouped_run(mode, ("spare", "head"), accumulation_steps=2)
    run.model.set_requires_gradient_sync(not defers)
    run.feed(0)
    with torch.no_grad(), run.step.autocast():
        run.model.head(torch.ones(1, 7))
    checked_update(run, run.step.flush(), [0], with_all)
    return checked_window(run, [1, 2], with_all, defers)
