"""The kernels' own fp16 and bf16 conversions against torch's, for every value and at every rounding tie."""

import pytest
import torch
from torch.optim import SGD

from ampstep import OptimizerStep
from tests.support import MASTER_MODES, assert_same, parameter, weight_dtype, weights

pytestmark = [pytest.mark.all_engines, pytest.mark.parametrize("mode", MASTER_MODES)]


def every_value(mode):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(weight_dtype(mode))


def around_every_tie(mode):
    """The fp32 values halfway between neighbouring 16-bit ones, the one at infinity too, and those next to them."""
    values = every_value(mode).double()
    values = values[values.isfinite() & (values >= 0)].unique()
    values = torch.cat([values, 2 * values[-1:] - values[-2:-1]])
    ties = ((values[1:] + values[:-1]) / 2).float().view(torch.int32)
    near = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)
    return torch.cat([near, -near])


def loss_with_gradient(p, g):
    """Its value is 0, whatever `p` and `g` hold."""
    alias = p.view_as(p)
    alias.register_hook(lambda _: g.clone())
    return alias[:0].float().sum()


def assert_same_bits(actual, expected):
    integers = torch.int16 if expected.element_size() == 2 else torch.int32
    assert torch.equal(actual.isnan(), expected.isnan())
    assert torch.equal(*(tensor[~expected.isnan()].view(integers) for tensor in (actual, expected)))


def test_every_weight_is_widened(mode, engine):
    p = parameter(torch.full((2**16,), 1.0), mode)
    step = OptimizerStep(SGD([p]), engine=engine)
    p.data.copy_(every_value(mode))
    assert_same_bits(weights(step)[0], every_value(mode).float())


def test_every_weight_survives_an_update_of_zero(mode, engine):
    p = parameter(torch.full((2**16,), 1.0), mode)
    step = OptimizerStep(SGD([p]), engine=engine, loss_scale=1.0)
    p.data.copy_(every_value(mode))
    assert step(loss_with_gradient(p, torch.zeros_like(p))).updated
    assert_same_bits(p.detach(), every_value(mode))


def test_every_finite_gradient_is_widened(mode, engine):
    g = every_value(mode).nan_to_num(0, 0, 0)
    p = parameter(torch.zeros(2**16), mode)
    step = OptimizerStep(SGD([p], lr=1.0), engine=engine, loss_scale=1.0)
    assert step(loss_with_gradient(p, g)).grad_norm == pytest.approx(g.double().norm().item(), rel=1e-5)
    assert_same(weights(step)[0], -g.float())


def test_masters_are_rounded_to_nearest_even(mode, engine):
    # The NaNs are those that the carry of an integer rounding would turn into a zero or an infinity.
    extremes = torch.tensor([0x7FFFFFFF, -1, 0x7F800001, 0x7F7FFFFF, 1], dtype=torch.int32).view(torch.float32)
    masters = torch.cat([around_every_tie(mode), extremes])
    p = parameter(torch.zeros(len(masters)), mode)
    step = OptimizerStep(SGD([p]), engine=engine, loss_scale=1.0)
    with step.fp32_weights():
        p.data.copy_(masters)
    # A kernel that rounded otherwise would take the weight for edited, and overwrite the master.
    assert step(loss_with_gradient(p, torch.zeros_like(p))).updated
    assert_same_bits(p.detach(), masters.to(p.dtype))
    assert_same_bits(weights(step)[0], masters)
