"""A CUDA graph returns every gradient in the same memory, which its next pass overwrites."""

import pytest
import torch
from torch.optim import LBFGS, SGD

from ampstep import Hook
from tests.support import make_step, parameter, weights


class Graphed:
    """`graphed(g)` is a loss whose gradient is `g`."""

    def __init__(self, p):
        self.p, self.static = p, torch.zeros_like(p, requires_grad=False)

    def __call__(self, g):
        static = self.static.fill_(777)  # The graphs of both passes share their memory.

        class Replay(torch.autograd.Function):
            @staticmethod
            def forward(_, p):
                return p.float().sum() * g

            @staticmethod
            def backward(_, upstream):
                return static.copy_(upstream * g).detach()

        return Replay.apply(self.p)


@pytest.fixture
def p(mode):
    return parameter([0.0, 0.0], mode)


@pytest.mark.parametrize("closed_by", ["call", "flush"])
def test_a_window(mode, engine, p, closed_by):
    steps = 2 if closed_by == "call" else None
    graphed, step = Graphed(p), make_step(SGD([p], lr=1), mode=mode, engine=engine, accumulation_steps=steps)
    for window in (1, 2, 3):
        step(graphed(1))
        step(graphed(3))
        graphed(5)
        step.flush()
        assert weights(step)[0].tolist() == [-2 * window] * 2


def test_a_parameter_that_joins_in_mid_window(mode, engine, p):
    other = parameter([0.0], mode)
    graphed, step = Graphed(p), make_step(SGD([p, other], lr=1), mode=mode, engine=engine, accumulation_steps=4)
    for loss in (other.sum, lambda: graphed(1), lambda: graphed(3), other.sum):
        step(loss())
    assert weights(step)[0].tolist() == [-1, -1]


def test_two_passes_in_a_hook(mode, engine, p):
    class Twice(Hook):
        def on_backward(self, step, loss, backward_called):
            step.backward(loss)
            step.backward(graphed(3))
            return True

    graphed, step = Graphed(p), make_step(SGD([p], lr=1), mode=mode, engine=engine, hooks=[Twice()])
    step(graphed(1))
    assert weights(step)[0].tolist() == [-4, -4]


def test_pieces_of_a_custom_backward(mode, engine, p):
    def in_pieces(scale):
        for g in (1, 3, 4):
            (graphed(g) * scale).backward()
        return 0.0

    graphed, step = Graphed(p), make_step(SGD([p], lr=1), mode=mode, engine=engine)
    step.custom_backward(in_pieces)
    assert weights(step)[0].tolist() == [-8, -8]


def test_a_forward_pass_in_before_update(mode, engine, p):
    class Evaluating(Hook):
        def before_update(self, step):
            graphed(3)

    graphed, step = Graphed(p), make_step(SGD([p], lr=1), mode=mode, engine=engine, hooks=[Evaluating()])
    step(graphed(1))
    assert weights(step)[0].tolist() == [-1, -1]


def test_an_optimizer_that_keeps_a_gradient_while_it_evaluates_again(mode, p):
    class Averaging(LBFGS):
        def step(self, closure):
            first = p.grad
            p.data += 1
            closure()
            p.data -= (first + p.grad) / 2

    graphed, slopes = Graphed(p), iter([1, 3])
    step = make_step(Averaging([p]), mode=mode)
    step(lambda: graphed(next(slopes)))
    assert weights(step)[0].tolist() == [-1, -1]


@pytest.mark.all_engines
def test_memory_that_is_only_lent_is_not_written(mode, engine, p):
    kept = torch.tensor([3.0, 4.0], dtype=p.dtype)
    p.register_hook(lambda _: kept.detach())
    step = make_step(SGD([p], lr=1), mode=mode, engine=engine, max_grad_norm=0.125)
    for _ in range(3):
        assert step(p.sum()).clipped
    assert kept.tolist() == [3, 4]
