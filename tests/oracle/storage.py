"""What compact storage may make of a value, from docs/formats.md, in numpy."""

import functools

import numpy as np

from tests.oracle.intervals import Interval, interval

SQUARES = ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum")
SIGNIFICANT_BITS = {24: 16, 16: 8, 8: 4}


def _step(x, bits):
    return np.ldexp(1.0, np.maximum(np.frexp(x)[1], -125) - SIGNIFICANT_BITS[bits])


def fits(x, bits):
    return bits in (0, 32) or np.all(x % _step(x, bits) == 0)


def stored(value, bits):
    """Either of the neighbours."""
    if bits in (0, 32):
        return value
    low, high = interval(value).low, interval(value).high
    down, up = _step(low, bits), _step(high, bits)
    return Interval(np.floor(low / down) * down, np.ceil(high / up) * up)


def stored_state(value, key, bits):
    """Far below the largest, a square is raised and all else has coarser steps."""
    bounds = stored(value, bits)
    if bits != 8:
        return bounds
    largest = np.max(abs(bounds).high, initial=0.0)
    if key in SQUARES:
        return Interval(bounds.low, np.maximum(bounds.high, largest * 2.0**-31))
    subnormal_step = max(np.ldexp(1.0, np.frexp(largest)[1] - 18), 2.0**-128)
    slack = np.where(abs(bounds).low < 8 * subnormal_step, subnormal_step, 0)
    return Interval(bounds.low - slack, bounds.high + slack)


def step_of_sum(size, bits):
    """The most that one rounding can move a sum of gradients whose magnitudes are at most `size`."""
    if bits == 16:
        return size * 2.0**-7 + 2.0**-126
    unit = max(np.max(size, initial=0.0) / 127**2 * (1 + 2.0**-7), 2.0**-126)
    return 2 * np.sqrt(size * unit) + unit


def nearest_bf16_with_ties_away(x):
    return np.trunc(x / _step(x, 16) + np.copysign(0.5, x)) * _step(x, 16)


def with_low_bits_of(master, old_weight, new_weight):
    """The master after an edit of its weight."""
    master, old_weight, new_weight = (
        np.asarray(x, np.float32).view(np.int32) for x in (master, old_weight, new_weight)
    )
    return np.asarray(new_weight + (master - old_weight)).view(np.float32).astype(np.float64)


def decoded(codes, scales):
    """From a tensor of 8-bit codes, and its scales."""
    codes = codes.cpu().numpy()
    return _decoded(codes.tobytes(), codes.dtype, codes.shape, codes.strides, scales.cpu().numpy().tobytes())


@functools.lru_cache(maxsize=64)
def _decoded(codes, dtype, shape, strides, scales):
    codes = np.frombuffer(codes, dtype).reshape(shape).astype(np.int64)
    in_memory = sum(index * stride for index, stride in zip(np.indices(shape, sparse=True), strides, strict=True))
    scale = np.frombuffer(scales, np.int16).astype(np.int64)[in_memory // 128]
    if dtype == np.int8:
        exponent, mantissa = np.divmod(codes & 127, 8)
        size = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) + np.maximum(scale // 8, 16) - 145)
        return np.asarray(size * np.where(codes < 0, -1, 1))
    exponent, mantissa = np.divmod(scale - 255 + codes, 8)
    return np.asarray(np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 130) * (codes > 0))
