"""The 16-bit and 8-bit sums of gradients, against arithmetic in float64, and every engine's bits against torch's."""

import math

import numpy as np
import pytest
import torch

from ampstep.engines.choice import EngineChoice
from ampstep.storage import sums
from ampstep.storage.keys import keys_for_sums
from ampstep.storage.sums import Addition, SumVariant, decoded, empty_sum, parts_of
from ampstep.tensors.tables import BF16, FP32, KINDS, NONE, SQUARED8
from tests.compact.support import Run
from tests.support import assert_same

FLOAT_MAX = torch.finfo(torch.float32).max


def stored(values, kind=SQUARED8, seed=0):
    total = empty_sum(values, kind)
    sums.add(Addition(SumVariant(kind, FP32, True), [total], [values], keys_for_sums(seed, [0], [1])))
    return total


def spread(size, seed=0):
    """Magnitudes over five powers of ten in each block, as real gradients have."""
    torch.manual_seed(seed)
    return torch.randn(size) * 10 ** (-5 * torch.rand(size))


@pytest.mark.parametrize("scale", [1e-30, 1.0, 65536.0, 1e30])
def test_a_value_goes_to_one_of_the_two_squares_around_it(scale):
    values = spread(1024) * scale
    total = stored(values)
    codes, units = (each.cpu() for each in parts_of(total))
    units = units.view(torch.bfloat16).flip(0).double().repeat_interleave(128)
    assert_same(decoded(total).cpu().double(), codes.double() * codes.double().abs() * units)
    roots = (values.cpu().double().abs() / units).sqrt()
    assert ((codes.abs() == roots.floor()) | (codes.abs() == roots.ceil())).all()
    assert (codes * values.cpu() >= 0).all() and (roots.view(-1, 128).amax(1) > 126.4).all()


@pytest.mark.parametrize("kind", [BF16, SQUARED8])
def test_the_mean_of_many_stores_is_the_value(kind):
    values, copies = spread(128), 4096
    found = decoded(stored(values.repeat(copies), kind)).double().view(copies, 128)
    # The store picks one of two neighbours, whose distance is at most this.
    unit = values.abs().max().double() / 127**2 * 1.01
    gaps = values.abs() * 2.0**-7 if kind == BF16 else 2 * (values.abs() * unit).sqrt() + unit
    errors = (found.mean(0) - values) / (gaps / 2 / math.sqrt(copies))
    assert errors.abs().max() < 4 and errors.mean().abs() < 0.3


@pytest.mark.parametrize("kind", [BF16, SQUARED8])
def test_zeros_stay_and_what_is_not_finite_is_never_rounded_away(kind):
    values = spread(128 * 6)
    values[::3], values[128:256] = 0, 0
    odd_nan = torch.tensor(-1, dtype=torch.int32).view(torch.float32)
    values[256 + 1], values[384 + 1], values[512 + 1] = math.inf, -math.inf, odd_nan
    for seed in range(8):
        found = decoded(stored(values, kind, seed)).float()
        assert not found[:256][values[:256] == 0].any()
        assert found.isfinite().view(6, 128).all(1).tolist() == [True, True, False, False, False, True]


def test_the_largest_and_the_smallest_finite_values_stay_finite_in_8_bits():
    values = torch.tensor([FLOAT_MAX, -FLOAT_MAX, 1e38] + [0] * 125 + [1e-44, 3e-38, -1e-36])
    found = decoded(stored(values))
    torch.testing.assert_close(found[:3], values[:3], rtol=0.04, atol=0)
    torch.testing.assert_close(found[128:], values[128:], rtol=0.25, atol=4e-38)


def test_a_sum_that_gets_zeros_settles_and_does_not_wander():
    """That happens to the rows of an embedding that a micro-batch does not use."""
    values = spread(4096)
    total, seen = stored(values), []
    for number in range(2, 40):
        sums.add(Addition(SumVariant(SQUARED8, FP32, False), [total], [values * 0], keys_for_sums(0, [0], [number])))
        seen.append(decoded(total))
    assert (seen[-1] != seen[-20]).sum() <= 4  # The root has an error, which moves one value in 100,000.


@pytest.mark.all_engines
@pytest.mark.parametrize("kind", [BF16, SQUARED8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_kernels_give_the_bits_of_plain_torch(engine, kind, dtype):
    choice: EngineChoice = Run([torch.ones(1)], None, engine=engine).step._inner.engines.choice
    if choice.fused is None or not choice.fused.is_compact:
        pytest.skip("this engine is plain torch here")
    shapes = [(2**13 + 1024 + 131,), (5, 7, 3, 3), (1,), (0,)]
    gradients = [spread(math.prod(shape), 1).view(shape).to(dtype) for shape in shapes]
    gradients[1] = gradients[1].contiguous(memory_format=torch.channels_last)
    ours, theirs = ([empty_sum(each, kind) for each in gradients] for _ in range(2))
    for number, (gradient_kind, factor) in enumerate([(KINDS[dtype], 1), (KINDS[dtype], 1), (NONE, 0.3)]):
        keys, variant = keys_for_sums(5, range(4), [number] * 4), SumVariant(kind, gradient_kind, number == 0)
        addition = Addition(variant, ours, gradients if gradient_kind else [], keys, factor)
        assert choice.fused.add(addition)
        sums.add(addition._replace(sums=theirs))
        assert_same(list(map(decoded, ours)), list(map(decoded, theirs)))
    np.testing.assert_allclose(decoded(ours[1]).float().cpu(), 0.6 * gradients[1].float().cpu(), atol=0.1)
