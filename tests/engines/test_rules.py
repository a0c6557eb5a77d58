"""Each rule's plain functions, on float64 tensors, against the optimizer that it stands for."""

import pytest
import torch
from torch.optim import RMSprop

from ampstep import OptimizerStep
from ampstep.engines.rules.base import MAX_COEFFICIENTS, MAX_OPTIONS, MAX_STATE
from tests.engines.formulas import FORMULAS, optimizer_for
from tests.support import gradient, parameter

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("formula", FORMULAS, ids=lambda formula: formula.name)
def test_a_rule_is_its_optimizer_and_fits_the_kernels(formula):
    rule, weight = formula.rule, torch.randn(9, dtype=torch.float64)
    reference = torch.nn.Parameter(weight.clone())
    optimizer = optimizer_for(formula, [reference], lr=0.1, weight_decay=0)
    options = [torch.tensor(float(each), dtype=torch.float64) for each in rule.options(optimizer.param_groups[0])]
    state = [torch.zeros_like(weight) for _ in rule.state]
    for step in torch.arange(1, 5, dtype=torch.float64):
        reference.grad = torch.randn_like(weight) / step**3
        coefficients = rule.coefficients(step, *options)
        weight, *state = rule.update(weight, reference.grad, *state, *coefficients, *formula.switches)
        optimizer.step()
    torch.testing.assert_close(weight, reference.detach(), rtol=1e-12, atol=1e-12)
    expected = {key: value for key, value in optimizer.state[reference].items() if value is not None}
    assert (expected.pop("step", None) is not None) == rule.counts_steps
    torch.testing.assert_close({key: state[rule.state.index(key)] for key in formula.state}, expected)
    assert len(state) <= MAX_STATE and len(options) <= MAX_OPTIONS and len(coefficients) <= MAX_COEFFICIENTS


@pytest.mark.parametrize("engine", ["numba", "triton"])
def test_centred_rmsprop_stays_finite_when_rounding_makes_its_variance_negative(engine):
    pytest.importorskip(engine)
    p, g = parameter(torch.zeros(64)), torch.rand(64) + 1
    step = OptimizerStep(RMSprop([p], alpha=0.3, eps=0.1, centered=True), engine=engine)
    for _ in range(20):
        step(gradient(p, g))
    assert p.isfinite().all() and (p < 0).all()
