"""All ranks take the same engine. Two engines differ in their last bits, so replicas would part."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist
from torch.optim import AdamW

from ampstep import ClipNorm, Compact, UnsupportedError
from tests import ptx_standin
from tests.cuda_standin.activity import watching
from tests.distributed.support import Collectives, Run, as_lists, both_wrappers, logged, whole_weights
from tests.support import assert_same, default_engine, whole

pytestmark = both_wrappers
with_planted_faults = pytest.mark.skipif(not ptx_standin.is_installed(), reason="needs -p tests.ptx_standin")


def clipped(parameters):
    torch.nn.utils.clip_grad_norm_(parameters, 0.1)


def windows(run, *firsts):
    """Each is checked against plain torch. What this returns must be the same on all ranks, bit for bit."""
    return [run.window([first, first + 1], clipped) for first in firsts]


@pytest.mark.parametrize("slowest", ["torch", "torch-fused"])
def test_one_rank_is_told_to_take_a_slower_one(wrapper, slowest, mode):
    is_told = dist.get_rank() == 1
    with pytest.MonkeyPatch.context() as patch, logged() as messages:
        patch.setitem(os.environ, "AMPSTEP_ENGINE", slowest if is_told else "auto")
        run = Run(wrapper, mode, accumulation_steps=2, max_grad_norm=0.1)
        outcome = windows(run, 0, 2)
    assert run.step.engine == slowest
    assert len(messages) == (not is_told and slowest != default_engine())
    assert all(f"another rank has only {slowest}" in each for each in messages)
    return outcome


@with_planted_faults
@pytest.mark.parametrize("kernel", ["merge", "measure", "decide", "apply"])
def test_a_kernel_fails_on_one_rank(wrapper, kernel):
    from tests.ptx_standin import faults

    with pytest.MonkeyPatch.context() as patch, logged() as messages:
        if dist.get_rank() == 1:
            faults.failing_launch(patch, kernel)
        run = Run(wrapper, "bf16-master", accumulation_steps=2, max_grad_norm=0.1)
        outcome = windows(run, 0, 2)
    (message,) = messages
    assert run.step.engine == "torch-fused" and ("on another rank" in message) == (dist.get_rank() == 0)
    return outcome


@with_planted_faults
@pytest.mark.parametrize("kernel", ["merge", "apply"])
def test_a_kernel_that_is_needed_later_and_fails_is_an_error_with_the_way_out(wrapper, kernel):
    """Accumulation needs `merge`, and AMSGrad another build of `apply`."""
    from tests.ptx_standin import faults

    run = Run(wrapper, "bf16-master", make_optimizer=AdamW, max_grad_norm=0.1)
    assert run.feed(0).updated and run.feed(1).updated and run.step.engine == "triton"
    before = whole_weights(run.step)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UnsupportedError, match="AMPSTEP_ENGINE=torch-fused"):
        faults.failing_launch(patch, kernel)
        if kernel == "merge":
            run.step.accumulation_steps = 2
        else:
            run.optimizer.param_groups[0]["amsgrad"] = True
            run.optimizer.state.clear()
        run.feed(2)
    assert_same(whole_weights(run.step), before)


@pytest.mark.parametrize("other", ["named", "auto"])
def test_a_rank_that_names_a_faster_engine_than_another_has_is_refused_on_all(wrapper, other):
    faster, is_slow = default_engine(), dist.get_rank() == 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "AMPSTEP_ENGINE", "torch")
        run = Run(wrapper, engine=faster if not is_slow else "torch" if other == "named" else "auto")
    with pytest.raises(UnsupportedError, match=f"disagree on engine: one was given engine='{faster}', .* has torch"):
        run.feed(0)
    assert_same(whole_weights(run.step), run.start)


def test_auto_follows_a_rank_that_names_a_slower_engine(wrapper):
    run = Run(wrapper, engine="torch" if dist.get_rank() else "auto", accumulation_steps=2, max_grad_norm=0.1)
    outcome = windows(run, 0, 2)
    assert run.step.engine == "torch"
    return outcome


@pytest.mark.parametrize("storage", [None, Compact(24, 8)], ids=str)
def test_all_call_the_optimizers_own_step_while_one_rank_has_a_hook_on_it(wrapper, storage):
    run = Run(wrapper, "bf16-master", make_optimizer=AdamW, max_grad_norm=0.1, storage=storage)
    engines, calls = [], []
    for is_hooked in (False, False, True, True, False):
        with contextlib.ExitStack() as stack:
            if is_hooked and dist.get_rank() == 0:
                stack.enter_context(run.optimizer.register_step_post_hook(lambda *_: calls.append(1)))
            assert run.feed(len(engines)).updated
        engines.append(run.step.engine == "torch")
    assert engines[2:4] == [True, True] and engines[0] == engines[4] and len(calls) == 2 * (dist.get_rank() == 0)
    return engines, as_lists(whole_weights(run.step)), as_lists(map(whole, run.model.parameters()))


@pytest.mark.compiled_only
@pytest.mark.parametrize("storage", [None, Compact(24, 8)], ids=str)
@pytest.mark.parametrize("clip", [ClipNorm(0.1), ClipNorm(0.1, 1, per_group=True)], ids=["2", "1 per group"])
def test_an_ordinary_update_on_triton_is_decided_on_the_device(wrapper, clip, storage):
    def run_on(engine):
        run = Run(wrapper, "bf16-master", make_optimizer=AdamW, clip=clip, storage=storage, engine=engine)
        for index in range(3):
            loss = run.loss(index)
            with watching() as activity, Collectives() as collectives:
                assert run.step(loss).updated
        return run.step, [each.what for each in activity.entries if each.waits], len(collectives.seen)

    (ours, waits, collectives), (plain, _, plain_collectives) = run_on("auto"), run_on("torch")
    assert (ours.engine, waits, collectives) == ("triton", ["event"], plain_collectives)
    torch.testing.assert_close(
        whole_weights(ours), whole_weights(plain), rtol=0, atol=1e-5 if storage is None else 0.01
    )
    return as_lists(whole_weights(ours))
