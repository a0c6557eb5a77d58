"""What goes wrong on one rank is decided once, for all."""

import math

import pytest
import torch
import torch.distributed as dist

from ampstep import (
    AdaptiveClip,
    AmpStepError,
    Hook,
    LossScale,
    NonFiniteError,
    OptimizerStep,
    StalledError,
)
from ampstep.compat.torch_internals import local
from tests.distributed.support import Run, all_wrappers, batch, both_wrappers, vector_step, whole_weights
from tests.support import assert_same


@both_wrappers
@pytest.mark.parametrize("bad_call", [0, 1])
def test_nan_loss_on_one_rank_skips_on_all(wrapper, mode, engine, bad_call):
    run = Run(wrapper, mode, engine=engine, accumulation_steps=2)
    scale, before = run.step.loss_scale, whole_weights(run.step)
    for call in range(2):
        result = run.step(run.loss(call) * (math.nan if (run.share, call) == (1, bad_call) else 1))
    assert (result.reason, run.step.skips, run.step.updates, run.step.loss_scale) == ("nonfinite_loss", 1, 0, scale)
    assert_same(whole_weights(run.step), before)
    assert not run.optimizer.state
    return run.window([2, 3])


@both_wrappers
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_one_bad_element_from_one_rank_skips_on_all(wrapper, mode, engine, value):
    model, step = vector_step(wrapper, 2, mode, engine=engine)
    scale, fp16 = step.loss_scale, mode.startswith("fp16")
    # The element comes from rank 1, and under FSDP ends up in the shard of rank 0 only.
    result = step(model([1, 1], poison=value if dist.get_rank() == 1 else None))
    assert (result.reason, result.nonfinite_parameters) == ("overflow" if fp16 else "nonfinite_grad", ("p",))
    assert step.loss_scale == (scale / 2 if fp16 else 1)
    assert step(model([1, 1])).updated and whole_weights(step)[0].tolist() == [-1, -1]


@all_wrappers
def test_nan_that_a_hook_makes_on_one_rank_skips_on_all(wrapper):
    class Poison(Hook):
        def before_update(self, step):
            if dist.get_rank() == 1:
                local(dict(step.named_parameters())["up.weight"].grad).fill_(math.nan)

    run = Run(wrapper, hooks=[Poison()])
    result = run.feed(0)
    assert (result.reason, result.nonfinite_parameters) == ("nonfinite_grad", ("up.weight",))
    assert_same(whole_weights(run.step), run.start)


@both_wrappers
def test_spike_on_one_rank_skips_on_all(wrapper, engine):
    clip = AdaptiveClip(warmup=3, on_spike="skip")
    model, step = vector_step(wrapper, 2, engine=engine, clip=clip)
    gradients = [1, 1, 1, 1, 1000 if dist.get_rank() == 1 else 1, 1]
    assert [step(model(g)).reason for g in gradients] == [None, None, None, None, "spike", None]
    assert whole_weights(step)[0].tolist() == [-5, -5]
    return clip.threshold


@both_wrappers
def test_weight_0_on_all_ranks(wrapper, mode):
    run = Run(wrapper, mode)
    for index in range(2):
        assert run.step(run.loss(index) * math.nan, weight=0).reason == "zero_weight"
        seen = run.window([index])
    return seen


@both_wrappers
def test_scale_follows_the_overflows_of_any_rank(wrapper, engine):
    model, step = vector_step(wrapper, 2, "fp16-master", engine=engine, loss_scale=LossScale(1024, growth_interval=2))
    scales = []
    for big_on in [None, 0, 1, None, None, None]:
        step(model(1000 if dist.get_rank() == big_on else 1))
        scales.append(step.loss_scale)
    assert scales == [1024, 512, 256, 256, 512, 512] and whole_weights(step)[0].tolist() == [-4, -4]


@both_wrappers
@pytest.mark.parametrize(
    ("options", "error"), [({"on_nonfinite": "raise"}, NonFiniteError), ({"max_consecutive_skips": 1}, StalledError)]
)
def test_errors_are_raised_on_all_ranks(wrapper, options, error):
    run = Run(wrapper, **options)
    with pytest.raises(error):
        run.step(run.loss(0) * (math.nan if run.share else 1))
    return run.window([1])


@both_wrappers
def test_ranks_with_different_scales_are_told(wrapper):
    run = Run(wrapper, "fp16", loss_scale=8.0 * (1 + dist.get_rank()))
    with pytest.raises(AmpStepError, match=r"disagree on the loss scale: \[8.0, 16.0\]"):
        run.feed(0)
    assert_same(whole_weights(run.step), run.start)


def out_of_memory(_):
    raise torch.OutOfMemoryError("planted")


def failing_loss(run, index, layer):
    """Its backward pass raises on reaching the output of `layer`."""

    def plant(module, inputs, output):
        output.register_hook(out_of_memory)

    with getattr(getattr(run.model, "module", run.model), layer).register_forward_hook(plant):
        return run.loss(index)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layer", ["head", "up", "first"])
@pytest.mark.parametrize("overlaps", [True, False])
def test_failure_in_one_ranks_last_backward_drops_the_window_on_all(mode, layer, overlaps):
    class Watching(Hook):
        def on_backward(self, step, loss, backward_called):
            return False

    run = Run("ddp", mode, accumulation_steps=2, hooks=[] if overlaps else [Watching()])
    run.feed(0)
    expected = pytest.raises(torch.OutOfMemoryError) if run.share else pytest.raises(AmpStepError, match="Another rank")
    with expected:
        run.step(failing_loss(run, 1, layer) if run.share else run.loss(1))
    assert (run.step.pending, run.step.updates, run.step.skips) == (0, 0, 0)
    return run.window([2, 3])


@both_wrappers
@pytest.mark.parametrize("layer", ["head", "up", "first"])
@pytest.mark.parametrize("good_calls", [0, 1])
def test_failure_in_backward_on_all_ranks_leaves_nothing_behind(wrapper, layer, good_calls):
    run = Run(wrapper, accumulation_steps=2)
    for index in range(good_calls):
        run.feed(index)
    with pytest.raises(torch.OutOfMemoryError):
        run.step(failing_loss(run, 1, layer))
    return [run.window([2, 3]), run.window([4, 5])]


@both_wrappers
@pytest.mark.parametrize("layer", ["first", "head"])
def test_discard_after_a_failed_forward_pass(wrapper, layer):
    run = Run(wrapper, accumulation_steps=2)
    run.feed(0)
    module = getattr(getattr(run.model, "module", run.model), layer)
    with module.register_forward_pre_hook(lambda *_: out_of_memory(None)), pytest.raises(torch.OutOfMemoryError):
        run.loss(1)
    run.step.discard()
    return [run.window([2, 3]), run.window([4, 5])]


@both_wrappers
def test_discard_between_forward_and_step_keeps_that_loss_usable(wrapper):
    run = Run(wrapper, accumulation_steps=None)
    run.feed(0)
    loss = run.loss(1)
    run.step.discard()
    run.step(loss, weight=len(batch(1, run.share)))
    return run.check(run.step.flush(), run.plain_update(run.joined([1])))


@both_wrappers
def test_users_grad_scaler_stays_the_same_on_all_ranks(wrapper, device):
    scaler = torch.amp.GradScaler(device, init_scale=64.0)
    run = Run(wrapper)
    step = OptimizerStep(run.optimizer, run.model, loss_scale=scaler)
    loss = run.loss(0)
    loss.register_hook(lambda grad: grad * (math.inf if run.share else 1))
    assert step(loss).reason == "overflow" and scaler.get_scale() == 32
