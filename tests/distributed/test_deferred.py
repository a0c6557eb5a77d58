"""FSDP2 under `set_requires_gradient_sync(False)`."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy

from tests.distributed.support import Collectives, Run, batch, on, squared_error, vector_step, whole_weights
from tests.support import assert_same, through_a_file, whole

two_ranks = pytest.mark.ranks(2)


def reductions(action, *arguments):
    with Collectives() as collectives:
        result = action(*arguments)
    return result, sum("reduce_scatter" in name for name, _ in collectives.seen)


@pytest.mark.parametrize("wrapper", [on(2, "fsdp"), on(4, "hsdp"), on(4, "fsdp+tp")])
@pytest.mark.parametrize("closed_by", ["a pass that syncs", "a pass that does not", "flush"])
def test_one_reduction_per_update(wrapper, mode, engine, closed_by):
    run = Run(wrapper, mode, engine=engine, accumulation_steps=None if closed_by == "flush" else 3)
    _, in_a_plain_pass = reductions(lambda: run.loss(0).backward())
    run.model.zero_grad()
    checked = []
    for first in (0, 3):  # The weights rise within a window, so the sums are rescaled.
        counts = []
        for index in range(first, first + 3):
            run.model.set_requires_gradient_sync(index == first + 2 and closed_by == "a pass that syncs")
            result, count = reductions(run.feed, index)
            counts.append(count)
        if closed_by == "flush":
            result, counts[2] = reductions(run.step.flush) if counts[2] == 0 else (None, None)
        assert counts == [0, 0, in_a_plain_pass] and in_a_plain_pass > 0
        checked.append(run.check(result, run.plain_update(run.joined(range(first, first + 3)))))
    return checked


@two_ranks
@pytest.mark.parametrize("switch", ["set_requires_gradient_sync", "set_requires_all_reduce", "set_is_last_backward"])
@pytest.mark.parametrize("pattern", ["0101", "1001", "0010"])
def test_any_pattern_of_switching(mode, switch, pattern):
    run = Run("fsdp", mode, accumulation_steps=4)
    for index, flag in enumerate(pattern):
        getattr(run.model.first if index == 2 else run.model, switch)(flag == "1")
        result = run.feed(index)
    return run.check(result, run.plain_update(run.joined(range(4))))


@two_ranks
@pytest.mark.parametrize("reduce_dtype", [None, torch.float32])
def test_sums_are_fp32(reduce_dtype):
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
    model, step = vector_step("fsdp", 2, wrap_with={"mp_policy": policy}, accumulation_steps=65)
    model.set_requires_gradient_sync(False)
    for g in [64.0] + [1 / 64] * 64:  # In bf16, 64 + 1/64 is 64.
        step(model(torch.tensor(g)))
    assert whole_weights(step)[0].tolist() == pytest.approx([-1, -1], abs=1e-6)


@two_ranks
@pytest.mark.parametrize("used_in", [0, 1])
def test_a_parameter_that_one_micro_batch_uses(mode, used_in):
    run = Run("fsdp", mode, accumulation_steps=2)
    for index in (0, 1):
        run.model.set_requires_gradient_sync(index == 1)
        result = run.feed(index, spare=index == used_in)
    parts = [run.joined([index]) for index in (0, 1)]
    loss = sum(len(x) * squared_error(run.plain(x, spare=index == used_in), x) for index, x in enumerate(parts))
    return run.check(result, run.plain_update(torch.cat(parts), loss=loss / sum(map(len, parts))))


@two_ranks
@pytest.mark.parametrize("weightless", [0, 1])
def test_a_micro_batch_of_weight_0_on_all_ranks(mode, weightless):
    """It is NaN, and the only one to use `spare`."""
    run = Run("fsdp", mode, accumulation_steps=2)
    for index in (0, 1):
        run.model.set_requires_gradient_sync(index == 1)
        is_weightless = index == weightless
        result = run.step(run.loss(index) * math.nan, weight=0) if is_weightless else run.feed(index, spare=False)
    x = run.joined([1 - weightless])
    checked = run.check(result, run.plain_update(x, loss=squared_error(run.plain(x, spare=False), x)))
    assert run.model.spare.weight not in run.optimizer.state
    return checked


@two_ranks
@pytest.mark.parametrize("between", ["discard", "another backward pass"])
def test_only_the_windows_own_gradients_count(mode, between):
    run = Run("fsdp", mode, accumulation_steps=2, on_stray_grad="drop")
    run.model.set_requires_gradient_sync(False)
    run.feed(0)
    if between == "discard":
        run.step.discard()
        return run.window([1, 2])
    for syncs in (True, False):
        run.model.set_requires_gradient_sync(syncs)
        run.loss(5).backward()
    return run.check(run.feed(1), run.plain_update(run.joined([0, 1])))


@two_ranks
def test_a_checkpoint_and_the_gradient_in_mid_window(mode):
    run, resumed = (Run("fsdp", mode, accumulation_steps=3) for _ in range(2))
    for each in (run, resumed):
        each.model.set_requires_gradient_sync(False)
    run.feed(0)
    x = run.joined([0])
    (expected,) = torch.autograd.grad(squared_error(run.plain(x), x), run.plain.head.bias)
    torch.testing.assert_close(whole(run.step.gradient(run.model.head.bias)), expected, rtol=0.03, atol=0)
    run.feed(1)
    resumed.step.load_state_dict(through_a_file(run.step.state_dict(), weights_only=False))
    for each in (resumed, run):
        result = each.feed(2)
    assert_same(whole_weights(resumed.step), whole_weights(run.step))
    assert result.weight == sum(len(batch(index, rank)) for index in range(3) for rank in range(dist.get_world_size()))
    return run.check(result, run.plain_update(run.joined(range(3))))
