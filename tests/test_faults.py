"""A fault at any stage of a window leaves a run that never saw that window."""

import logging
import math

import pytest
import torch
from torch.optim import SGD

from ampstep import EMA, Hook, LossScale, NonFiniteError, OptimizerStep, StalledError
from tests.checkpoint.runs import Run
from tests.support import assert_same, gradient, make_step, parameter, poisoned, weights

ERRORS = [RuntimeError, torch.OutOfMemoryError, KeyboardInterrupt]
BAD_VALUES = [math.nan, math.inf, -math.inf]


class Tripwire(Hook):
    """Calls `action` once, at the stage that it is armed for. It is a hook, a clip function and a scheduler."""

    stage = None

    def arm(self, stage, action):
        self.stage, self.action = stage, action

    def reach(self, stage, *arguments):
        if stage == self.stage:
            self.stage = None
            self.action(*arguments)

    def on_backward(self, step, loss, backward_called):
        self.reach("on_backward")
        step.backward(loss)
        self.reach("on_backward, after its pass")
        return True

    def before_update(self, step):
        self.reach("before_update", [p for _, p in step.named_parameters()])

    def log_grad_norm(self, step, norms):
        self.reach("log_grad_norm")

    def clip(self, parameters):
        torch.nn.utils.clip_grad_norm_(parameters, 0.5)
        self.reach("clip", parameters)

    def after_update(self, step, result):
        self.reach("after_update")

    def on_skip(self, step, result):
        self.reach("on_skip")


def build(mode, engine, tripwire=None, **options):
    """The scale is static, so that an overflow leaves no trace in it."""
    ema = EMA(0.8)
    options |= {"hooks": [ema, tripwire], "clip": tripwire.clip} if tripwire else {"hooks": [ema]}
    run = Run(mode, engine, loss_scale=64.0 if mode.startswith("fp16") else None, **options)
    run.ema = ema  # The one that `observed` looks at.
    return run


def assert_like_a_clean_run(run, mode, engine, done, skips, hooked):
    assert run.step.pending == 0 and run.step.skips == skips
    assert all(p.grad is None for p in [*run.model.parameters(), *dict(run.step.named_parameters()).values()])
    clean = build(mode, engine, Tripwire() if hooked else None).train(0, done)
    for stop in (done, done + 6):
        found, expected = run.train(done, stop).observed(), clean.train(done, stop).observed()
        found["counters"][1] = 0
        assert_same(found, expected)


def raiser(error):
    def action(*_):
        raise error("planted")

    return action


def feed(run, count):
    for index in range(count):
        result = run.step(run.loss(100 + index), weight=index + 1)
    return result if count else None


@pytest.mark.parametrize("done", [0, 6])
@pytest.mark.parametrize("where", ["loss", "gradient"])
def test_a_value_that_is_not_finite(mode, engine, where, done):
    overflow = "overflow" if mode.startswith("fp16") else "nonfinite_grad"
    for position in range(3):
        for value in BAD_VALUES:
            run = build(mode, engine).train(0, done)
            feed(run, position)
            loss = run.loss(99)
            victim = list(run.model.parameters())[2 * position]
            result = run.step(loss + value if where == "loss" else poisoned(loss, victim, value))
            result = feed(run, 2 - position) if position < 2 else result
            assert result.reason == ("nonfinite_loss" if where == "loss" else overflow)
            assert_like_a_clean_run(run, mode, engine, done, skips=1, hooked=False)


@pytest.mark.parametrize("stage", ["before_update", "clip"])
@pytest.mark.parametrize("value", BAD_VALUES[:2])
def test_user_code_that_spoils_a_gradient(mode, engine, stage, value):
    tripwire = Tripwire()
    run = build(mode, engine, tripwire).train(0, 3)
    tripwire.arm(stage, lambda parameters: parameters[-1].grad[-1].fill_(value))
    assert feed(run, 3).reason == "nonfinite_grad"
    assert_like_a_clean_run(run, mode, engine, 3, skips=1, hooked=True)


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("where", ["forward", "closure", "backward"])
def test_an_exception_in_the_model(mode, engine, where, error):
    def fail_in_backward(module, inputs, output):
        output.register_hook(raiser(error))  # The last layer has its gradients by then, and the first has none.

    for position in range(3):
        run = build(mode, engine).train(0, 3 * (position % 2))
        feed(run, position)
        hook = fail_in_backward if where == "backward" else raiser(error)
        with run.model[2].register_forward_hook(hook), pytest.raises(error, match="planted"):
            run.step((lambda run=run: run.loss(99)) if where == "closure" else run.loss(99))
        if where == "forward":
            assert run.step.pending == position
            run.step.discard()
        assert_like_a_clean_run(run, mode, engine, 3 * (position % 2), skips=0, hooked=False)


@pytest.mark.parametrize("error", ERRORS)
def test_an_exception_in_a_hook_or_the_clip_function(mode, engine, error):
    early = [(stage, position) for stage in ("on_backward", "on_backward, after its pass") for position in range(3)]
    for stage, position in [*early, ("before_update", 2), ("log_grad_norm", 2), ("clip", 2)]:
        tripwire = Tripwire()
        run = build(mode, engine, tripwire).train(0, 3)
        feed(run, position)
        tripwire.arm(stage, raiser(error))
        with pytest.raises(error, match="planted"):
            run.step(run.loss(99))
        assert_like_a_clean_run(run, mode, engine, 3, skips=0, hooked=True)


@pytest.mark.parametrize("error", ERRORS)
def test_an_exception_in_on_skip_leaves_the_skip_counted(mode, engine, error):
    tripwire = Tripwire()
    run = build(mode, engine, tripwire, faults={101: "loss"}).train(0, 3)
    tripwire.arm("on_skip", raiser(error))
    with pytest.raises(error, match="planted"):
        feed(run, 3)
    assert_like_a_clean_run(run, mode, engine, 3, skips=1, hooked=True)


@pytest.mark.parametrize("error", ERRORS)
def test_an_exception_in_after_update_leaves_the_update_whole(mode, engine, error):
    tripwire = Tripwire()
    run = build(mode, engine, tripwire).train(0, 5)
    tripwire.arm("after_update", raiser(error))
    with pytest.raises(error, match="planted"):
        run.train(5, 6)
    assert_like_a_clean_run(run, mode, engine, 6, skips=0, hooked=True)


@pytest.mark.parametrize("error", ERRORS)
def test_an_exception_in_the_scheduler_leaves_the_update_whole(mode, engine, error):
    p, tripwire = parameter([0.0], mode), Tripwire()
    step = make_step(SGD([p], lr=1), mode=mode, engine=engine, scheduler=lambda _: tripwire.reach("scheduler"))
    tripwire.arm("scheduler", raiser(error))
    with pytest.raises(error, match="planted"):
        step(gradient(p, 1))
    assert (p.item(), weights(step)[0].item(), step.updates, step.pending, p.grad) == (-1, -1, 1, 0, None)
    assert step(gradient(p, 2)) and p.item() == -3


def test_out_of_memory_in_the_third_backward_of_four(mode, engine):
    p, q = parameter([0.0], mode), parameter([0.0], mode)
    step = make_step(SGD([p, q], lr=1), mode=mode, engine=engine, accumulation_steps=4)
    for _ in range(2):
        step(gradient(p, 100) + gradient(q, 100))
    late = p.float().clone()
    late.register_hook(raiser(torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        step(gradient(late, 100) + gradient(q, 100))
    assert [bool(step(gradient(p, 1) + gradient(q, 2))) for _ in range(4)] == [False, False, False, True]
    assert (p.item(), q.item(), step.skips) == (-1, -2, 0)


def test_an_exception_inside_the_update_says_that_it_may_be_partial(mode, caplog):
    p, q = parameter([0.0], mode), parameter([0.0], mode)
    second = SGD([q], lr=1)
    step = make_step([SGD([p], lr=1), second], mode=mode)
    with second.register_step_pre_hook(raiser(torch.OutOfMemoryError)), pytest.raises(torch.OutOfMemoryError) as raised:
        step(gradient(p, 1) + gradient(q, 1))
    assert "partial" in raised.value.__notes__[0]
    assert any(record.levelno == logging.ERROR and "partial" in record.message for record in caplog.records)
    assert (p.item(), q.item(), step.updates) == (-1, 0, 0) and p.dtype is parameter([], mode).dtype
    assert step(gradient(p, 1) + gradient(q, 1)) and (p.item(), q.item()) == (-2, -1)


def test_raising_on_a_nan_loses_only_that_window(mode, engine):
    run = build(mode, engine, faults={100: "loss"}, on_nonfinite="raise").train(0, 3)
    with pytest.raises(NonFiniteError):
        feed(run, 3)
    assert_like_a_clean_run(run, mode, engine, 3, skips=1, hooked=False)


@pytest.mark.parametrize("where", ["loss", "gradient"])
def test_nan_after_nan_ends_in_an_error(mode, engine, where):
    p = parameter([1.0], mode)
    step = OptimizerStep(SGD([p], lr=1), precision=mode, engine=engine)
    with pytest.raises(StalledError, match="100 windows"):
        for _ in range(10_000):
            step(gradient(p, math.nan) if where == "loss" else poisoned(gradient(p, 1), p, math.nan))
    assert (step.skips, step.updates, p.item()) == (100, 0, 1)


@pytest.mark.parametrize(
    ("mode", "where", "scale"),
    [("fp16-master", "gradient", 1), ("fp16", "loss", 2**16), ("bf16", "gradient", 1)],
)
@pytest.mark.full
def test_a_run_recovers_from_10000_nans(mode, where, scale):
    p = parameter([1.0], mode)
    settings = LossScale(growth_interval=2) if mode.startswith("fp16") else None
    step = OptimizerStep(SGD([p], lr=1), precision=mode, loss_scale=settings, max_consecutive_skips=None)
    loss = gradient(p, math.nan) if where == "loss" else poisoned(gradient(p, 1), p, math.nan)
    for _ in range(10_000):
        step(loss, retain_graph=True)
    assert (step.skips, step.loss_scale, p.item()) == (10_000, scale, 1)
    assert all(step(gradient(p, 0.25)) for _ in range(2)) and p.item() == 0.5
    assert step.loss_scale == (2 * scale if settings else 1)
