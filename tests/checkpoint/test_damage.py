"""A state that is damaged, or another run's, raises an error that names the difference, and changes nothing."""

import copy
import math
import re

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import StepLR

from ampstep import EMA, CheckpointError, Hook
from tests.checkpoint.runs import CountSkips, Run
from tests.support import assert_same, mlp

DELETE = object()


def places(value, path=()):
    """Every field, at every depth."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    for key, item in items:
        yield (*path, key), item
        yield from places(item, (*path, key))


def replaced(value, path, new):
    """A copy of `value` with one field changed. All the rest is shared."""
    if not path:
        return new
    duplicate = copy.copy(value) if isinstance(value, dict) else list(value)
    if len(path) == 1 and new is DELETE:
        del duplicate[path[0]]
    else:
        duplicate[path[0]] = replaced(value[path[0]], path[1:], new)
    return tuple(duplicate) if isinstance(value, tuple) else duplicate


def damages(value):
    yield DELETE
    yield 7 if isinstance(value, str) else "text"
    yield [None] if value is None else None
    if isinstance(value, torch.Tensor):
        yield value.new_zeros((*value.shape, 2))
        yield value.to(torch.int16)
        yield value.to("meta")
    elif isinstance(value, dict | list | tuple) and value:
        yield type(value)()
    else:
        yield torch.zeros(2)


def small(mode, seed):
    model = mlp(mode, seed)
    model[1], model[3].bias = nn.Identity(), None
    return Run(mode, model=model, faults={1: "gradient"})


@pytest.mark.parametrize("mode", ["fp32", "fp16-master"])
def test_every_field_in_turn(mode):
    state = small(mode, 0).train(0, 14).save()["step"]
    run = small(mode, 1).train(0, 7)
    before, cases = run.step.state_dict(), 0
    for path, value in places(state):
        for new in damages(value):
            with pytest.raises(CheckpointError, match="Nothing was loaded") as raised:
                run.step.load_state_dict(replaced(state, path, new))
            name = next(key for key in reversed(path) if isinstance(key, str))
            assert path[0] in str(raised.value) and name in str(raised.value), (path, new)
            cases += 1
        if len(path) <= 2:
            assert_same(run.step.state_dict(), before, str(path))
    assert cases > 1000
    assert_same(run.step.state_dict(), before)
    assert_same(run.train(7, 12).observed(), small(mode, 1).train(0, 12).observed())


def test_other_text_is_refused_or_is_the_users_own():
    state = small("fp16-master", 0).train(0, 14).save()["step"]
    run = small("fp16-master", 1).train(0, 7)
    before = run.step.state_dict()
    for path, value in places(state):
        if isinstance(value, str) and path[-4:-1] != ("hook1:CountSkips", "state", "all"):
            with pytest.raises(CheckpointError):
                run.step.load_state_dict(replaced(state, path, "text"))
    assert_same(run.step.state_dict(), before)


@pytest.mark.parametrize("value", [-1, math.nan])
@pytest.mark.parametrize(
    "field",
    [
        *(f"run.{name}" for name in ("updates", "skips", "skips_in_a_row", "pending", "accumulation_steps")),
        *(f"run.scale.{name}" for name in ("value", "good_updates", "overflows")),
        *(f"window.{name}" for name in ("scale", "loss_scale", "weight", "share", "reference")),
    ],
)
def test_numbers_out_of_range(field, value):
    top, *rest = field.split(".")
    state = small("fp16", 0).train(0, 1).save()["step"]
    with pytest.raises(CheckpointError, match=re.escape(field)):
        small("fp16", 1).step.load_state_dict(replaced(state, (top, 1, *rest), value))


def changed_model(index, layer):
    model = mlp()
    model[index] = layer
    return model


OTHER_RUNS = {
    r"3\.weight has shape \(4, 12\) in it, and \(3, 12\)": lambda: Run(model=changed_model(3, nn.Linear(12, 4))),
    r"sizes \[4\], and this one of \[6\]": lambda: Run(model=changed_model(1, nn.Identity())),
    r"3\.0\.weight where the step has 3\.weight": lambda: Run(model=changed_model(3, nn.Sequential(nn.Linear(12, 3)))),
    r"3\.weight is complex in only one": lambda: Run(model=changed_model(3, nn.Linear(12, 3, dtype=torch.complex64))),
    "is SGD, not AdamW": lambda: Run(optimizer=lambda m: SGD(m.parameters())),
    "is Adam, not AdamW": lambda: Run(optimizer=lambda m: Adam(m.parameters())),
    "2 optimizers": lambda: Run(optimizer=lambda m: [AdamW(m[:1].parameters()), AdamW(m[1:].parameters())]),
    "StepLR.*CosineAnnealingLR": lambda: Run(scheduler=lambda optimizer: StepLR(optimizer, 2)),
    "the step has.*CosineAnnealingLR": lambda: Run(scheduler=None),
    "the step has.*AdaptiveClip": lambda: Run(clip=None),
    "the step has.*EMA": lambda: Run(hooks=[CountSkips()]),
}


class OtherMake(SGD):
    """It may keep state by a parameter's place, for all that the step knows."""


@pytest.mark.parametrize(
    "make",
    [OtherMake, lambda parameters: AdamW([{"params": parameters[:2]}, {"params": parameters[2:]}])],
    ids=["another make", "other groups"],
)
def test_another_order_that_may_matter(make):
    state = Run(optimizer=lambda m: make(list(m.parameters())[::-1])).step.state_dict()
    with pytest.raises(CheckpointError, match=r"3\.bias where the step has 0\.weight"):
        Run(optimizer=lambda m: make(list(m.parameters()))).step.load_state_dict(state)


@pytest.mark.parametrize("difference", OTHER_RUNS)
def test_the_state_of_another_run(difference):
    run = Run().train(0, 7)
    with pytest.raises(CheckpointError, match=difference):
        run.step.load_state_dict(OTHER_RUNS[difference]().step.state_dict())
    assert_same(run.train(7, 12).observed(), Run().train(0, 12).observed())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda run: run.step.state_dict() | {"version": 5}, "version is 5.*Upgrade ampstep"),
        (lambda run: {"version": 5}, "version is 5.*Upgrade ampstep"),
        (lambda run: run.optimizer.state_dict(), "optimizer.load_state_dict"),
        (lambda run: torch.amp.GradScaler("cpu").state_dict(), "GradScaler"),
        (lambda run: run.model.state_dict(), "version is missing"),
        (lambda run: "step.pt", "a str, not a dict"),
        (lambda run: None, "None, not a dict"),
    ],
)
def test_what_is_no_state_of_this_release(make, message):
    run = Run()
    with pytest.raises(CheckpointError, match=message):
        run.step.load_state_dict(make(run))


def test_a_hook_that_refuses_its_state_undoes_those_before_it():
    class Picky(Hook):
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            raise KeyError("mood")

    def build(seed):
        return Run(seed=seed, hooks=[EMA(0.5), Picky()])

    run = build(0).train(0, 7)
    before = run.step.state_dict()
    with pytest.raises(CheckpointError, match="hook1:Picky refused.*mood"):
        run.step.load_state_dict(build(1).train(0, 13).step.state_dict())
    assert_same(run.step.state_dict(), before)


def test_a_load_that_fails_after_its_checks_says_so_and_can_be_repeated(monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    run = Run(hooks=[]).train(0, 7)
    saved, resumed = run.save(), Run(seed=1, hooks=[])
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError) as raised:
        patch.setattr("ampstep.checkpoint.tensors.placed_like", out_of_memory)
        resumed.load(saved)
    assert "partly loaded" in raised.value.__notes__[0]
    assert_same(resumed.load(saved).train(7, 12).observed(), run.train(7, 12).observed())
