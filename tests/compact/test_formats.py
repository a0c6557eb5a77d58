"""The formats bit by bit, and their rounding by statistics. Expected values are worked out in float64."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.optim import SGD, Adagrad, AdamW

from ampstep.storage import formats
from ampstep.storage.keys import keys_for
from ampstep.tensors.tables import BF16, SIGNED8, UNSIGNED8
from tests.compact.support import STEP, Run
from tests.oracle import storage as reference
from tests.support import assert_same

EVERY_WEIGHT = torch.arange(-(2**15), 2**15, dtype=torch.int32, device="cpu")
EDGES = torch.tensor([0, 1, 0x7F, 0x80, 0xFF, 0x100, 0x7FFF, 0x8000, 0x8001, 0xFF00, 0xFFFF], device="cpu").int()
NO_NOISE, MOST_NOISE = (torch.tensor(each, dtype=torch.int32, device="cpu") for each in (0, 2**20 - 1))


def patterns():
    """Every sign, exponent and high mantissa, with the low bits at which a rounding turns."""
    return ((EVERY_WEIGHT[:, None] << 16) | EDGES).flatten().view(torch.float32)


def rounds_to_a_finite_weight(values):
    return values.abs() < 3.3895e38


def test_32_bits_lose_nothing_and_the_weight_is_the_nearest(device):
    values = patterns()
    run = Run([torch.zeros(values.shape)], (32, 32))
    run.set_masters(values)
    weights, (masters,) = run.parameters[0].detach().cpu(), run.masters()
    finite = values.bfloat16().isfinite()
    assert torch.equal(masters.cpu().view(torch.int32)[finite], values.view(torch.int32)[finite])
    expected = reference.nearest_bf16_with_ties_away(values[finite].double().numpy())
    assert np.array_equal(weights[finite].double().numpy(), expected)
    for found in (weights, masters.cpu()):
        assert_same(found[~finite].float(), values[~finite].bfloat16().float())


@pytest.mark.parametrize("bits", [24, 16])
def test_a_master_goes_to_one_of_its_two_neighbours(bits):
    values = patterns()
    values = values[rounds_to_a_finite_weight(values)]
    bounds = reference.stored(values.abs().double().numpy(), bits)
    for noise, expected in ((NO_NOISE, bounds.low), (MOST_NOISE, bounds.high)):
        weight, low = formats.store_master(values, noise, bits)
        found = formats.load_master(weight.short().int(), low.to(torch.int8).int(), bits)
        assert np.array_equal(found.abs().double().numpy(), expected) and torch.equal(found.signbit(), values.signbit())


@pytest.mark.parametrize("bits", [32, 24])
def test_any_weight_beside_any_low_bits_is_within_half_a_step_of_itself(bits):
    most = 2 ** (bits - 17)
    lows = torch.tensor([-most, -most + 1, -1, 0, 1, most - 1], dtype=torch.int32, device="cpu")
    weights = (EVERY_WEIGHT << 16).view(torch.float32)[:, None].expand(-1, len(lows))
    masters, finite = formats.load_master(EVERY_WEIGHT[:, None], lows, bits), weights.isfinite()
    assert_same(masters[~finite], weights[~finite])
    found = reference.nearest_bf16_with_ties_away(masters[finite].double().numpy())
    assert np.array_equal(found, weights[finite].double().numpy())


@pytest.mark.parametrize(("kind", "dtype"), [(SIGNED8, torch.int8), (UNSIGNED8, torch.uint8)])
def test_every_code_under_every_scale_has_the_documented_value_and_is_stored_as_itself(kind, dtype):
    scales = torch.arange(255, 0x7F8, 8 if kind == SIGNED8 else 1, device="cpu").repeat_interleave(2).short()
    codes = torch.arange(256, device="cpu").to(dtype).repeat(len(scales) // 2)
    each = scales.repeat_interleave(128).int()
    values = formats.load_state(codes.int(), each, kind)
    assert np.array_equal(values.double().numpy(), reference.decoded(codes, scales))
    for noise in (NO_NOISE, MOST_NOISE):
        assert torch.equal(formats.store_state(values, each, noise, kind).to(dtype), codes)


@pytest.mark.parametrize("kind", [BF16, SIGNED8, UNSIGNED8])
def test_a_moment_goes_to_one_of_its_two_neighbours(kind):
    values = patterns()
    values = values[(values.abs() < 3e38) & (values.abs() > 2.0**-125) & ((values > 0) | (kind != UNSIGNED8))]
    scales = formats.scale_of(values.abs().view(torch.int32))
    bounds = reference.stored(values.abs().double().numpy(), 16 if kind == BF16 else 8)
    for noise, expected in ((NO_NOISE, bounds.low), (MOST_NOISE, bounds.high)):
        code = formats.store_state(values, scales, noise, kind).to(torch.int16 if kind == BF16 else torch.int8)
        assert np.array_equal(
            formats.load_state(code.int(), scales, kind).double().numpy(), np.copysign(expected, values)
        )


@pytest.mark.parametrize("size", [0.3, 2.0**-13 * 1.3, 2.0**-15 * 1.3, 2.0**-21 * 1.3])
def test_over_all_noise_a_signed_code_is_right_on_average_however_far_below_the_largest(size):
    noise, value = torch.arange(2**20, dtype=torch.int32, device="cpu"), torch.tensor([-size], device="cpu")
    scale = formats.scale_of(torch.ones(1, device="cpu").view(torch.int32))
    found = formats.load_state(formats.store_state(value, scale, noise, SIGNED8), scale, SIGNED8)
    assert found.double().mean().item() == pytest.approx(value.item(), rel=1e-5) and len(found.unique()) == 2


def test_a_gpus_nan_stays_a_nan_and_the_largest_moment_stays_finite():
    nan, largest = (torch.tensor([bits], dtype=torch.int32, device="cpu") for bits in (0x7FFFFFFF, 0x7F7FFFFF))
    for bits in (32, 24, 16):
        weight, _ = formats.store_master(nan.view(torch.float32), MOST_NOISE, bits)
        assert weight.short().view(torch.bfloat16).isnan()
    scale = formats.scale_of(largest)
    for kind in (SIGNED8, UNSIGNED8):
        code = formats.store_state(largest.view(torch.float32), scale, MOST_NOISE, kind)
        assert formats.load_state(code, scale, kind).item() == 1.875 * 2.0**127


def test_the_noise_is_uniform_and_unrelated_between_elements_parameters_and_updates():
    keys = torch.from_numpy(np.stack([keys_for(update, range(8)) for update in range(64)])).int()
    noise = formats.random_bits(keys[:, :, None], torch.arange(1024, dtype=torch.int32, device="cpu")).double() / 2**20
    counts, expected = noise.histc(256, 0, 1), noise.numel() / 256
    assert ((counts - expected) ** 2 / expected).sum() < 255 + 5 * math.sqrt(2 * 255)
    centred = (noise - 0.5) * math.sqrt(12)
    for dimension, lag in [(0, 1), (0, 2), (1, 1), *((2, lag) for lag in (1, 2, 3, 8, 128))]:
        assert abs((centred * centred.roll(lag, dimension)).mean()) < 0.03, (dimension, lag)


@pytest.mark.all_engines
@pytest.mark.parametrize("bits", [24, 16])
def test_updates_far_below_a_step_of_the_master_add_up(engine, bits):
    size, updates, change = 2**13, 8, STEP[bits] / 16
    run = Run([torch.tensor([1.0, -1.0]).repeat(size // 2)], (bits, 32), partial(SGD, lr=change), engine=engine)
    for _ in range(updates):
        run.feed(-run.parameters[0].detach().sign())
    steps = (run.masters()[0].abs().double() - 1) / STEP[bits]
    # Each element's number of steps is binomial, so the variance shows that the updates' draws are independent.
    assert steps.mean().item() == pytest.approx(updates / 16, abs=0.04)
    assert steps.var().item() == pytest.approx(updates / 16 * 15 / 16, rel=0.1)


@pytest.mark.all_engines
@pytest.mark.parametrize("bits", [16, 8])
def test_moments_decay_by_far_less_than_a_step(engine, bits):
    beta = 1 - STEP[bits] / 32
    run = Run([torch.zeros(2**13)], (32, bits), partial(AdamW, betas=(beta, beta)), engine=engine)
    for size in (1, *[0] * 8):
        run.feed(size)
    for key in ("exp_avg", "exp_avg_sq"):
        assert 1 - run.moments(key)[0].double().mean().item() / (1 - beta) == pytest.approx(1 - beta**8, rel=0.1)


@pytest.mark.parametrize("bits", [16, 8])
def test_a_sum_of_squares_grows_by_far_less_than_a_step(engine, bits):
    run = Run([torch.zeros(2**13)], (32, bits), partial(Adagrad, initial_accumulator_value=2.0), engine=engine)
    for _ in range(8):
        run.feed(math.sqrt(STEP[bits] / 8))
    assert run.moments("sum")[0].double().mean().item() - 2 == pytest.approx(STEP[bits], rel=0.1)
