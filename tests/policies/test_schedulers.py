from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests import other_optimizers
from tests.support import gradient, make_step, parameter, poisoned, through_a_file


@pytest.mark.filterwarnings("error")
def test_schedulers_advance_once_per_applied_update(mode, engine):
    p, counts = parameter([0.0], mode), []
    optimizer = torch.optim.SGD([p], lr=1)
    halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = make_step(optimizer, mode=mode, engine=engine, accumulation_steps=2, scheduler=[halving, counts.append])
    for bad in (True, False, True, False, False):
        step(poisoned(gradient(p, 1), p) if bad else gradient(p, 1))
        step(gradient(p, 1))
    assert (counts, p.item(), step.engine) == ([1, 2, 3], -1.75, engine)


def test_a_schedule_of_momentum_reaches_the_engine(engine):
    p, plain = parameter([1.0]), parameter([1.0])
    optimizer, reference = torch.optim.AdamW([p]), torch.optim.AdamW([plain])
    schedule, plain_schedule = (torch.optim.lr_scheduler.OneCycleLR(o, 0.1, 10) for o in (optimizer, reference))
    step = make_step(optimizer, mode="fp32", engine=engine, scheduler=schedule)
    for g in range(-4, 5):
        step(gradient(p, g))
        plain.grad = torch.tensor([float(g)])
        reference.step()
        plain_schedule.step()
    torch.testing.assert_close(p, plain)


class Halving:
    """A scheduler that is no LRScheduler."""

    def __init__(self, optimizer):
        self.optimizer, self.calls = optimizer, 0

    def step(self):
        self.calls += 1
        self.optimizer.param_groups[0]["lr"] = 0.5**self.calls
        return 0.5**self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def as_an_attribute(scheduler):
    owner = SimpleNamespace(scheduler=scheduler)
    return lambda updates: owner.scheduler.step()


WAYS_TO_PASS = {
    "itself": lambda scheduler: scheduler,
    "lambda": lambda scheduler: lambda updates: scheduler.step(),
    "default": lambda scheduler: lambda updates, own=scheduler: own.step(),
    "partial": lambda scheduler: partial(lambda own, updates: own.step(), scheduler),
    "attribute": as_an_attribute,
    "list": lambda scheduler: partial(lambda several, updates: [each.step() for each in several], [scheduler]),
}


@pytest.mark.parametrize("way", WAYS_TO_PASS)
def test_a_scheduler_of_another_make_goes_on_after_a_resume(way, caplog):
    def build():
        p = parameter([0.0])
        optimizer = torch.optim.SGD([p], lr=1)
        return p, make_step(optimizer, mode="fp32", scheduler=WAYS_TO_PASS[way](Halving(optimizer)))

    (p, step), (q, resumed) = build(), build()
    for _ in range(3):
        step(gradient(p, 1))
    resumed.load_state_dict(through_a_file(step.state_dict()))
    for _ in range(2):
        resumed(gradient(q, 1))
    assert q.item() == -(1 / 8 + 1 / 16) and caplog.messages == []


def test_a_wrapped_scheduler_never_keeps_a_checkpoint_from_loading():
    p = parameter([0.0])
    optimizer = torch.optim.SGD([p], lr=1)
    scheduler = Halving(optimizer)
    step, without = (make_step(optimizer, mode="fp32", scheduler=each) for each in (lambda _: scheduler.step(), None))
    step.load_state_dict(without.state_dict())
    without.load_state_dict(step.state_dict())
    scheduler.calls = range(3)
    assert "wrapped_schedulers" not in through_a_file(step.state_dict())["run"][1]


def test_a_trainer_whose_method_sets_the_rate_is_not_taken_for_a_scheduler(caplog):
    class Trainer:
        def __init__(self):
            self.p = parameter([0.0])
            self.optimizer = torch.optim.SGD([self.p], momentum=0.1)
            self.optimizer_step = make_step(self.optimizer, mode="fp32", scheduler=self.step_momentum)

        def step_momentum(self, updates):
            self.optimizer.param_groups[0]["momentum"] = 0.5
            return 0.5

        def step(self):
            self.optimizer_step(gradient(self.p, 1))

        def state_dict(self):
            return self.optimizer_step.state_dict()

        def load_state_dict(self, state):
            self.optimizer_step.load_state_dict(state)

    trainer = Trainer()
    trainer.step(), trainer.step()
    assert "wrapped_schedulers" not in trainer.state_dict()["run"][1] and caplog.messages == []


def test_timms_schedulers_are_told_how_to_come():
    if other_optimizers.load("timm.optim") is None:
        pytest.skip("timm is not installed")
    from timm.scheduler import StepLRScheduler

    p = parameter([0.0])
    optimizer = torch.optim.SGD([p], lr=1)
    scheduler = StepLRScheduler(optimizer, 1, 0.5, t_in_epochs=False)
    with pytest.raises(TypeError, match="step_update"):
        make_step(optimizer, mode="fp32", scheduler=scheduler)
    step = make_step(optimizer, mode="fp32", scheduler=lambda updates: scheduler.step_update(updates))
    for _ in range(3):
        step(gradient(p, 1))
    assert p.item() == -1.75


def test_an_optimizer_is_no_scheduler():
    optimizer = torch.optim.SGD([parameter([0.0])])
    with pytest.raises(TypeError, match="scheduler must be"):
        make_step(optimizer, mode="fp32", scheduler=optimizer)


@pytest.mark.parametrize("lr", [1.0, "tensor"])
@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize("sets_it", [False, True])
@pytest.mark.every_case
def test_a_function_that_only_returns_the_rate_is_an_error(sets_it, kind, lr, caplog):
    def schedule(updates):
        group, rate = optimizer.param_groups[0], 0.3 if updates < 3 else 0.2
        if sets_it:
            group["lr"] = group["lr"].fill_(rate) if lr == "tensor" else rate
        return kind(rate)

    p = parameter([0.0])
    optimizer = torch.optim.SGD([p], lr=torch.tensor(1.0) if lr == "tensor" else lr)
    step = make_step(optimizer, mode="fp32", scheduler=schedule)
    would_wait = lr == "tensor" and p.is_cuda
    with nullcontext() if sets_it or would_wait else pytest.raises(ValueError, match="LambdaLR"):
        for _ in range(4):
            step(gradient(p, 1))
    assert step.updates == (4 if sets_it or would_wait else 1) and not caplog.messages
