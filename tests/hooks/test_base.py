"""The five methods of `Hook`, `step.backward` and `step.gradient`."""

import math

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

from ampstep import AmpStepError, BackwardError, Hook
from tests.support import assert_same, gradient, make_step, parameter, poisoned, snapshot, weights

METHODS = ["on_backward", "before_update", "log_grad_norm", "after_update", "on_skip"]


def hook(**methods):
    return type("Custom", (Hook,), {name: staticmethod(method) for name, method in methods.items()})()


def sgd_step(values, mode, engine, *hooks, **options):
    model = nn.ParameterDict({"p": parameter(values, mode)})
    return model["p"], make_step(SGD(model.parameters(), lr=1), model, mode=mode, engine=engine, hooks=hooks, **options)


def target(step):
    return next(step.named_parameters())[1]


def taking_over(step, loss, backward_called):
    step.backward(loss)
    return True


def test_order(mode, engine):
    calls = []

    def recorder(label):
        return hook(**{name: lambda *_, name=name: calls.append(f"{name} {label}") for name in METHODS})

    options = {"clip": lambda _: calls.append("clip"), "scheduler": lambda _: calls.append("scheduler")}
    p, step = sgd_step([0.0], mode, engine, recorder(1), recorder(2), accumulation_steps=2, **options)
    step(gradient(p, 1))
    step(gradient(p, 1))
    step(poisoned(gradient(p, 1), p))
    step.flush()
    backward, before, log, after, skip = ([f"{name} 1", f"{name} 2"] for name in METHODS)
    assert calls == [*backward, *backward, *before, *log, "clip", "scheduler", *after, *backward, *skip]


def test_what_each_method_is_given(mode, engine):
    seen = {}
    watching = hook(
        on_backward=lambda step, loss, called: seen.update(loss=loss.item(), called=called),
        before_update=lambda step: seen.update(grad=target(step).grad.clone()),
        log_grad_norm=lambda step, norms: seen.update(norms=norms),
        after_update=lambda step, result: seen.update(result=result, weight=p.tolist(), updates=step.updates),
        on_skip=lambda step, result: seen.update(skipped=result, skips=step.skips),
    )
    p, step = sgd_step([1.0, 1.0], mode, engine, watching, accumulation_steps=2, max_grad_norm=2.5)
    step(gradient(p, [12, 4]), weight=1)
    result = step(gradient(p, [0, 4]), weight=3)
    assert_same(seen.pop("grad"), torch.tensor([3.0, 4.0]))
    assert seen.pop("norms") == pytest.approx({"grad_2.0_norm/p": 5, "grad_2.0_norm_total": 5})
    assert seen.pop("weight") == pytest.approx([-0.5, -1], abs=1e-5)
    assert seen == {"loss": 4, "called": False, "result": result, "updates": 1}
    step(gradient(p, math.nan))
    assert step.flush() is seen["skipped"] and seen["skips"] == 1


@pytest.mark.parametrize("edit", ["in place", "data", "replace", "add", "remove"])
def test_edits_before_the_update_count(mode, engine, edit):
    def before_update(step):
        (_, first), (_, second) = step.named_parameters()
        if edit == "in place":
            first.grad.mul_(2)
        elif edit == "data":
            first.grad.data.mul_(2)
        elif edit == "replace":
            first.grad = first.grad * 2
        else:
            second.grad = first.grad * 2
            first.grad = None if edit == "remove" else first.grad * 0

    a, b = parameter([0.0], mode), parameter([0.0], mode)
    step = make_step(SGD([a, b], lr=1), mode=mode, engine=engine, hooks=[hook(before_update=before_update)])
    assert step(gradient(a, 3)).grad_norm == 6
    assert (a.item(), b.item()) == ((0, -6) if edit in ("add", "remove") else (-6, 0))
    assert all(tensor.grad is None for tensor in (a, b, target(step)))


def test_edits_are_checked_again_and_the_scale_is_not_blamed(mode, engine):
    p, step = sgd_step([1.0], mode, engine, hook(before_update=lambda step: target(step).grad.fill_(math.nan)))
    scale = step.loss_scale
    assert step(gradient(p, 1)).reason == "nonfinite_grad" and p.item() == 1 and step.loss_scale == scale


def test_a_weight_clamped_after_the_update_stays_so(mode, engine):
    def after_update(step, result):
        with torch.no_grad():
            target(step).clamp_(-1, 1)

    p, step = sgd_step([0.0], mode, engine, hook(after_update=after_update))
    assert step(gradient(p, 3)) and p.item() == -1
    assert step(gradient(p, -0.5)) and p.item() == -0.5


def test_backward_is_scaled_and_weighted_and_adds_up(mode, engine):
    seen = []

    def on_backward(step, loss, backward_called):
        seen.append(step.gradient(p))
        step.backward(loss, retain_graph=True)
        step.backward([loss, gradient(p, 1)])
        seen.append(step.gradient(p))
        return True

    later = hook(on_backward=lambda step, loss, called: seen.append(called))
    p, step = sgd_step([0.0], mode, engine, hook(on_backward=on_backward), later, accumulation_steps=2)
    step(gradient(p, 4), weight=1)
    assert step.gradient(p).item() == 9
    step(gradient(p, 2), weight=3)
    assert p.item() == -(9 + 3 * 5) / 4 and step.gradient(p) is None
    # The micro-batch under way already counts in the mean.
    assert [each if each is None else float(each) for each in seen] == pytest.approx([None, 9, 1, 9 / 4, 6, 1])
    assert seen[1].dtype is torch.float32


def test_weights_that_a_hook_has_put_back_are_not_stale_in_an_enclosing_autocast(mode):
    def on_backward(step, loss, backward_called):
        model.weight.data.add_(1)
        with step.autocast():
            step.backward(model(x))
        model.weight.data.sub_(1)
        return True

    model, x = nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    model.weight = parameter([[1.0]], mode)
    step = make_step(SGD(model.parameters()), mode=mode, hooks=[hook(on_backward=on_backward)], accumulation_steps=2)
    with step.autocast():
        step(model(x))
        assert model(x).item() == 1
    step.discard()


def test_backward_adds_nothing_at_weight_zero(mode, engine):
    p, step = sgd_step([0.0], mode, engine, hook(on_backward=taking_over), accumulation_steps=2)
    step(gradient(p, math.nan), weight=0)
    assert step(gradient(p, 2)) and p.item() == -2


def test_gradient_is_a_copy_and_refuses_strangers(mode):
    p, step = sgd_step([0.0], mode, "torch", accumulation_steps=2)
    step(gradient(p, 2))
    step.gradient(p).zero_()
    with pytest.raises(ValueError, match="not a parameter of this step"):
        step.gradient(parameter([0.0]))
    assert step.flush() and p.item() == -2


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ([taking_over, lambda *_: True], "an earlier hook had"),
        ([lambda *_: True], "without calling step.backward"),
        ([lambda step, loss, _: step.backward(loss)], "must return True"),
    ],
)
def test_contradictions_are_refused(mode, methods, message):
    p, step = sgd_step([0.0], mode, "torch", *(hook(on_backward=method) for method in methods))
    with pytest.raises(BackwardError, match=message):
        step(gradient(p, 1))
    assert (p.item(), p.grad, step.pending) == (0, None, 0)


def test_backward_works_only_in_on_backward():
    p, step = sgd_step([0.0], "fp32", "torch", hook(before_update=lambda step: step.backward(gradient(p, 1))))
    for call in (step.backward, step):
        with pytest.raises(BackwardError, match="only inside Hook.on_backward"):
            call(gradient(p, 1))


def test_a_hook_cannot_re_enter_the_step():
    p, step = sgd_step([0.0], "fp32", "torch", hook(before_update=lambda step: step.flush()))
    with pytest.raises(AmpStepError, match="middle of a micro-batch"):
        step(gradient(p, 1))
    assert p.item() == 0


@pytest.mark.parametrize("method", METHODS[:3])
def test_an_exception_before_the_update_discards_the_window(mode, engine, method):
    divisor, p = [1], parameter([0.0], mode)
    optimizer = AdamW([p])
    failing = hook(**{method: lambda *_: 0 / divisor[0]})
    step = make_step(optimizer, mode=mode, engine=engine, hooks=[failing], accumulation_steps=2)
    before = snapshot(step, optimizer)
    step(gradient(p, 100))
    divisor[0] = 0
    with pytest.raises(ZeroDivisionError):
        step(gradient(p, 100))
    assert_same(snapshot(step, optimizer), before)
    divisor[0] = 1
    step(gradient(p, 1))
    assert step(gradient(p, 3)).grad_norm == 2


def test_a_hook_that_overrides_nothing_changes_nothing(mode, engine):
    runs = [sgd_step([1.0], mode, engine, *hooks) for hooks in ([], [Hook()])]
    for p, step in runs:
        assert step(gradient(p, 0.3)) and step.engine == engine
    assert_same(*(weights(step) for _, step in runs))
