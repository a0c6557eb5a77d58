"""Prepared models, optimizers and schedulers, straight into the step."""

import contextlib
import warnings

import pytest
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

accelerate = pytest.importorskip("accelerate")

from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper

from ampstep import OptimizerStep, UnsupportedError
from tests.support import assert_same, gradient, make_step, mlp, mlp_loss, parameter, through_a_file, weights

pytestmark = pytest.mark.cpu_only


def prepared(steps=4, **options):
    accelerator, p = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=steps, **options), parameter([0.0])
    return accelerator, p, accelerator.prepare(SGD([p], lr=1))


def test_every_update_that_is_reported_happens(engine, caplog):
    accelerator, p, optimizer = prepared()
    with pytest.raises(ValueError, match="Pass accumulation_steps=4"):
        OptimizerStep(optimizer)
    step, seen = OptimizerStep(optimizer, engine=engine, accumulation_steps=2), []
    for g in (1, 1, 1, 0):
        with accelerator.accumulate():
            seen.append((step(gradient(p, g)).updated, p.item()))
    assert seen == [(False, 0), (True, -1), (False, -1), (True, -1.5)] and not caplog.messages


def test_a_flush_in_the_middle_of_accelerates_window(engine, caplog):
    accelerator, p, optimizer = prepared()
    step = OptimizerStep(optimizer, engine=engine, accumulation_steps=4)
    for g in (1, 3):
        with accelerator.accumulate():
            step(gradient(p, g))
    assert step.flush().updated and p.item() == -2 and caplog.messages == []


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("scheduler_on", ["the prepared optimizer", "the plain one"])
def test_it_trains_and_resumes_as_without_accelerate(mode, inside, scheduler_on):
    def make(accelerator):
        model = mlp(mode)
        optimizer = plain = AdamW(model.parameters(), lr=0.01)
        if accelerator:
            model, optimizer = accelerator.prepare(model, optimizer)
        scheduler = StepLR(optimizer if scheduler_on == "the prepared optimizer" else plain, 1, 0.5)
        scheduler = accelerator.prepare(scheduler) if accelerator else scheduler
        return model, make_step(optimizer, model, mode=mode, accumulation_steps=2, scheduler=scheduler)

    def train(model, step, indices):
        for index in indices:
            with accelerator.accumulate(model) if inside else contextlib.nullcontext():
                step(mlp_loss(step, model, index))
        return step.state_dict()

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
    (model, step), (plain_model, plain_step) = make(accelerator), make(None)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lr_scheduler.step")
        assert_same(train(model, step, range(5)), train(plain_model, plain_step, range(5)))
    assert step.engine == plain_step.engine != "torch"
    for source, (other_model, other) in ((step, make(None)), (plain_step, make(accelerator))):
        other_model.load_state_dict(model.state_dict())
        other.load_state_dict(through_a_file(source.state_dict()))
        assert_same(other.state_dict(), source.state_dict())


def test_its_own_bf16_works():
    def run(accelerator):
        model = mlp()
        model, optimizer = (accelerator.prepare if accelerator else lambda *each: each)(model, SGD(model.parameters()))
        step = OptimizerStep(optimizer, model, precision="auto" if accelerator else "bf16")
        for index in range(3):
            step(mlp_loss(step, model, index))
        return weights(step)

    assert_same(run(accelerate.Accelerator(cpu=True, mixed_precision="bf16")), run(None))


def test_refusals():
    _, p, optimizer = prepared()
    with pytest.raises(ValueError, match="ReduceLROnPlateau"):
        OptimizerStep(optimizer, scheduler=accelerate.scheduler.AcceleratedScheduler(ReduceLROnPlateau(optimizer), []))
    with pytest.raises(UnsupportedError, match="DeepSpeed cannot work"):
        OptimizerStep(DeepSpeedOptimizerWrapper(SGD([p])))
