import math

import pytest
import torch
from torch import nn
from torch.optim import SGD

from ampstep import ClipNorm, ClipValue, OptimizerStep
from tests.support import gradient, make_step, parameter, weights

GRADIENTS = [[3.0, -4.0, 0.5], [-12.0], [0.25, 0.125]]


def clipped_by(clip, mode, engine):
    ps = [parameter([0.0] * len(g), mode) for g in GRADIENTS]
    step = make_step(SGD([{"params": ps[:2]}, {"params": ps[2:]}], lr=1), mode=mode, engine=engine, clip=clip)
    result = step([gradient(p, g) for p, g in zip(ps, GRADIENTS, strict=True)])
    assert result.grad_norm == pytest.approx(math.hypot(3, 4, 0.5, 12, 0.25, 0.125))
    return [-weight for weight in weights(step)], result.clipped


def plain():
    ps = [parameter([0.0] * len(g)) for g in GRADIENTS]
    for p, g in zip(ps, GRADIENTS, strict=True):
        p.grad = torch.tensor(g)
    return ps


@pytest.mark.parametrize("norm_type", [1, 2, 3.5, math.inf])
@pytest.mark.parametrize("per_group", [False, True])
@pytest.mark.parametrize("max_norm", [1, 100])
def test_clip_norm_equals_torchs(mode, engine, norm_type, per_group, max_norm):
    ps = plain()
    for group in (ps[:2], ps[2:]) if per_group else (ps,):
        nn.utils.clip_grad_norm_(group, max_norm, norm_type)
    moves, clipped = clipped_by(ClipNorm(max_norm, norm_type, per_group), mode, engine)
    torch.testing.assert_close(moves, [p.grad for p in ps])
    assert clipped == (max_norm == 1)


@pytest.mark.parametrize("limit", [0.3, 11.9, 12])
@pytest.mark.parametrize("as_function", [False, True])
def test_clip_value_equals_torchs(mode, engine, limit, as_function):
    ps = plain()
    nn.utils.clip_grad_value_(ps, limit)
    clip = (lambda parameters: nn.utils.clip_grad_value_(parameters, limit)) if as_function else ClipValue(limit)
    moves, clipped = clipped_by(clip, mode, engine)
    torch.testing.assert_close(moves, [p.grad for p in ps])
    assert clipped == (limit < 12)


def test_a_function_may_replace_or_remove_gradients(mode, engine):
    def clip(parameters):
        parameters[0].grad, parameters[1].grad = torch.ones(3), None

    moves, clipped = clipped_by(clip, mode, engine)
    assert [move.tolist() for move in moves] == [[1, 1, 1], [0], [0.25, 0.125]] and clipped


def test_a_function_that_makes_nan_skips_and_leaves_the_scale(mode, engine):
    p = parameter([1.0], mode)
    step = make_step(SGD([p], lr=1), mode=mode, engine=engine, clip=lambda ps: ps[0].grad.fill_(math.nan))
    scale = step.loss_scale
    assert (step(gradient(p, 1)).reason, p.item(), step.loss_scale) == ("nonfinite_grad", 1, scale)


@pytest.mark.parametrize(
    ("clip", "expected"),
    [(ClipValue(3.5), 3 + 3.5j), (ClipNorm(1, math.inf), 0.6 + 0.8j), (ClipNorm(1, 1), 0.6 + 0.8j)],
)
def test_complex_gradients(clip, expected):
    p = nn.Parameter(torch.zeros(1, dtype=torch.complex64))
    OptimizerStep(SGD([p], lr=1), clip=clip)((3 * p.real + 4 * p.imag).sum())
    assert -p.item() == pytest.approx(expected)


def test_a_sparse_row_is_summed_before_it_is_clamped():
    table = nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False, sparse=True)
    step = OptimizerStep(SGD(table.parameters(), lr=1), table, clip=ClipValue(1.5))
    assert step(table(torch.tensor([0, 0, 1])).sum()).clipped and table.weight.tolist() == [[-1.5], [-1]]
