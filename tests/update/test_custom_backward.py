"""Micro-batches whose backward pass is the user's."""

import math

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD

from ampstep import BackwardError, Hook, OptimizerStep, UnsupportedError
from tests.gradients.apex_double import amp_module
from tests.support import gradient, make_step, mlp, parameter, poisoned, weights


def in_pieces(*losses):
    """A function for `custom_backward` with a backward pass for each of `losses`, which are closures."""

    def backward(scale):
        total = 0.0
        for compute in losses:
            (scale * (loss := compute())).backward()
            total += loss.item()
        return total

    return backward


def test_a_head_that_runs_chunk_by_chunk_trains_as_one_loss_does(mode, engine, caplog):
    model, plain, batches = mlp(mode), mlp(mode).float(), torch.randn(4, 8, 6)
    step = make_step(SGD(model.parameters(), lr=0.5), model, mode=mode, engine=engine, accumulation_steps=2)
    reference = SGD(plain.parameters(), lr=0.5)

    def chunked(scale):
        with step.autocast():
            hidden = model[:3](x)
        cut, total = hidden.detach().requires_grad_(), 0
        for rows, target in zip(cut.chunk(4), x[:, :3].chunk(4), strict=True):
            with step.autocast():
                loss = (model[3](rows).float() - target).square().mean() / 4
            (scale * loss).backward()
            total += loss.detach()
        hidden.backward(cut.grad)
        return total

    expected = 0
    for index, x in enumerate(batches):
        weight = 1 + 2 * (index % 2)
        loss = (plain(x) - x[:, :3]).square().mean() * weight / 4
        loss.backward()
        expected += loss.item()
        if index in (0, 3):
            result = step.custom_backward(chunked, weight=weight)
        else:
            result = step(lambda x=x: (model(x).float() - x[:, :3]).square().mean(), weight=weight)
        if index % 2:
            assert result.loss == pytest.approx(expected, rel=0.02) and result.weight == 4
            reference.step()
            reference.zero_grad()
            expected = 0
    tolerance = {"fp32": 1e-6, "fp16": 2e-3, "bf16": 2e-2}[mode[:4]]
    torch.testing.assert_close(weights(step), list(plain.parameters()), rtol=0, atol=tolerance)
    assert caplog.messages == [] and step.engine == engine


def test_an_injected_auxiliary_gradient(mode, engine):
    class Inject(torch.autograd.Function):
        @staticmethod
        def forward(context, x, auxiliary, scale):
            context.scale = scale
            return x.clone()

        @staticmethod
        def backward(context, grad):
            return grad, torch.tensor(context.scale), None

    def backward(scale):
        loss = Inject.apply(gradient(p, 0), gradient(p, 1), scale)
        (scale * loss).backward()
        return loss

    p = parameter([0.0], mode)
    step = make_step(SGD([p], lr=1), mode=mode, engine=engine, accumulation_steps=2)
    for weight in (8, 2):
        step.custom_backward(backward, weight=weight)
    assert weights(step)[0].item() == pytest.approx(-1)


def test_pieces_are_summed_in_fp32(mode, engine):
    p = parameter([0.0], mode)
    step = make_step(SGD([p], lr=1), mode=mode, engine=engine, loss_scale=1.0)
    step.custom_backward(in_pieces(*(lambda g=g: gradient(p, g) for g in [2048, 1, 1, 1])))
    assert weights(step)[0].item() == -2051


def test_all_that_reaches_grad_counts_and_earlier_micro_batches_are_safe(mode, engine):
    def backward(scale):
        optimizer.zero_grad()
        (scale * gradient(p, 2)).backward()
        p.grad += 4 * scale
        q.grad = own.fill_(8 * scale)
        return 0

    p, q = parameter([0.0], mode), parameter([0.0], mode)
    optimizer, own = SGD([p, q], lr=1), torch.zeros_like(q)
    step = make_step(optimizer, mode=mode, engine=engine, accumulation_steps=4)
    step(gradient(p, 16))
    for _ in range(3):
        step.custom_backward(backward)
        assert (p.grad, q.grad, own.item()) == (None, None, 8 * step.loss_scale)
    assert [each.item() for each in weights(step)] == [-(16 + 3 * 6) / 4, -3 * 8 / 4]


def test_weight_0_adds_nothing(mode, engine):
    p, q = parameter([0.0], mode), parameter([1.0], mode)
    step = make_step(SGD([p, q], lr=1, weight_decay=0.5), mode=mode, engine=engine, accumulation_steps=2)
    step(gradient(p, 3))
    result = step.custom_backward(in_pieces(*[lambda: gradient(p + q, math.nan)] * 2), weight=0)
    assert (result.loss, p.item(), q.item()) == (0, -3, 1)


def test_an_overflow_is_a_skip_and_an_exception_drops_the_window(mode, engine):
    p = parameter([0.0], mode)
    step = make_step(SGD([p], lr=1), mode=mode, engine=engine, accumulation_steps=2)
    step(gradient(p, 1))
    assert step.custom_backward(in_pieces(lambda: poisoned(gradient(p, 1), p), lambda: gradient(p, 1))).skipped
    for function, error in [
        (in_pieces(*[lambda: gradient(p, 8)] * 2, lambda: 1 / 0), ZeroDivisionError),
        (print, TypeError),
    ]:
        step(gradient(p, 1))
        with pytest.raises(error):
            step.custom_backward(function)
        assert (step.pending, p.grad, p._backward_hooks or None) == (0, None, None)
    step.custom_backward(in_pieces(lambda: gradient(p, 2)))
    assert step.flush().updated and p.item() == -2


def test_the_function_has_gradients_and_no_autocast(device):
    p, seen = parameter([0.0]), []
    step = make_step(SGD([p]), mode="fp16")
    with torch.no_grad(), step.autocast():
        step.custom_backward(
            lambda scale: seen.extend([scale, torch.is_grad_enabled(), torch.is_autocast_enabled(device)]) or 0
        )
    assert seen == [16, True, False] and type(seen[0]) is float


@pytest.mark.parametrize("takes_over", [False, True])
def test_on_backward_is_told_that_the_pass_is_over(takes_over):
    class Watching(Hook):
        def on_backward(self, step, loss, backward_called):
            seen.append((loss.item(), backward_called, step.gradient(p).item()))
            if takes_over:
                step.backward(gradient(p, 1))
            return takes_over

    p, seen = parameter([2.0]), []
    step = OptimizerStep(SGD([p], lr=1), hooks=[Watching()])
    if takes_over:
        with pytest.raises(BackwardError, match="backward_called"):
            step.custom_backward(in_pieces(lambda: gradient(p, 3)))
    else:
        step.custom_backward(in_pieces(lambda: gradient(p, 3)))
    assert seen == [(6, True, 3)] and p.item() == (2 if takes_over else -1)


def test_an_optimizer_that_re_evaluates_calls_it_again(mode):
    p = parameter([0.0], mode)
    step = make_step(LBFGS([p]), mode=mode)
    step.custom_backward(in_pieces(lambda: (p.float() - 1).square().sum(), lambda: (p.float() - 3).square().sum()))
    assert p.item() == pytest.approx(2, abs=0.02)


def test_apex_and_a_loss_in_place_of_a_function_are_refused():
    with amp_module() as amp:
        model = nn.Linear(1, 1)
        model, optimizer = amp.initialize(model, SGD(model.parameters()), opt_level="O2", verbosity=0)
        step = OptimizerStep(optimizer, model)
        with pytest.raises(UnsupportedError, match="custom_backward cannot work with apex"):
            step.custom_backward(float)
        with pytest.raises(TypeError, match="function of the scale"):
            step.custom_backward(torch.ones(()))
