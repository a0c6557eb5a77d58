"""Both of Adam's moments in one byte. As with `formats.py`, every engine compiles these same functions.

The byte has a sign, 2 bits of the first moment and 5 of the second. The second is rounded without bias. The first is
stored as a ratio to the root of the second, so that a whole block has one size, and is rounded to nearest. That error
would move the weight in all later updates, so `settled` moves it by the opposite at once.

A block's 16-bit scale has the exponent of its largest second moment, `top`, and below that the `unit` of its ratios.
Every value that comes out fits bf16, and is stored again as the same value.
"""

from collections.abc import Callable, Mapping
from typing import Any

from ampstep.storage.formats import (
    MAGNITUDE,
    SIGN,
    WHOLE,
    Constant,
    as_bits,
    as_value,
    at_least,
    at_most,
    reciprocal,
    sqrt,
)
from ampstep.tensors.elementwise import Number, where, with_globals

LARGEST_RATIO = 0x42800000
"""The bits of 64.0. With the usual betas, Adam keeps the ratio below 8."""
PER_RANGE = float.fromhex("0x1.2d2d2ep-2")
"""1 / 3.4, the unit over the largest ratio. With it, a block that idles gets a smaller unit at each update."""
LEAST_UNIT = 400
"""The unit's code 0: the bits of 2⁻²⁷, cut to two bits of mantissa."""
PACE = 0.9453125
"""The second moment's noise raises the mean of 1 / √v by about 6%, which this takes back."""


def divide(x: Number, y: Number) -> Number:
    return x / y


def top_of(largest: Number) -> Number:
    """From the bits of a block's largest second moment. The largest code stands for 1.5 times this power of two."""
    return at_least((at_most(largest, 0x7F400000) + 0x3FFFFF) >> 23, 21)


def store_second(value: Number, top: Number, noise: Number) -> Number:
    """The top 11 powers of two have two codes each, and the next 9 one. A value below those gets the smallest."""
    bits = at_most(as_bits(value) & MAGNITUDE, 0x7F400000)
    fine = ((bits + (noise << 2)) >> 22) - (top + top - 30)
    coarse = ((bits + (noise << 3)) >> 23) - (top - 20)
    return at_least(where(bits < (top - 10) << 23, coarse, fine), at_most(bits, 1))


def load_second(code: Number, top: Number) -> Number:
    steps = (code & 31) << 22
    bits = steps + at_most(steps, 0x2800000) + ((top + top - 40) << 22)
    return as_value(where(steps == 0, 0, bits))


def root_of(second: Number) -> Number:
    """Within 7% of the root of a stored second moment, with two bits of mantissa."""
    return as_value((as_bits(second) >> 1) + 0x1FC00000)


def ratio_of(first: Number, root: Number) -> Number:
    """The bits of the ratio's magnitude."""
    return at_most(as_bits(divide(first, root)) & MAGNITUDE, LARGEST_RATIO)


def scale_of_pair(top: Number, largest_ratio: Number) -> Number:
    unit = (as_bits(as_value(largest_ratio) * PER_RANGE) + 0x1FFFFF) >> 21
    return (top << 7) | (at_least(unit, LEAST_UNIT) - LEAST_UNIT)


def unit_in(scale: Number) -> Number:
    return as_value(((scale & 127) + LEAST_UNIT) << 21)


def store_first(first: Number, ratio: Number, root: Number, scale: Number) -> tuple[Number, Number]:
    """The top three bits of the code, and the first moment that they stand for."""
    rounded, sign = as_value(ratio) * reciprocal(unit_in(scale)) + WHOLE, as_bits(first) & SIGN
    stored = as_bits((rounded - WHOLE) * unit_in(scale) * root) | sign
    return (as_bits(rounded) << 5) | (sign >> 24), as_value(stored)


def load_pair(code: Number, scale: Number) -> tuple[Number, Number]:
    second = load_second(code, scale >> 7)
    count = as_value((code & 96) | 0x48C00000) - 393216.0  # The last bit of this number is worth 1/32.
    return as_value(as_bits(count * unit_in(scale) * root_of(second)) | (code & SIGN)), second


def settled(
    weight: Number,
    first: Number,
    stored_first: Number,
    second: Number,
    step_size: Number,
    unbias: Number,
    eps: Number,
    later_steps: Number,
    longest: Number,
    has_moved: Constant,
) -> Number:
    """Adam's update with the first moment's error paid. With `has_moved`, the weight has had the plain update."""
    denominator = sqrt(second) * unbias + eps
    if has_moved:
        weight = weight + step_size * divide(first, denominator)
    move = divide(step_size * PACE * first + later_steps * PACE * (first - stored_first), denominator)
    return weight - where(move > longest, longest, where(move < longest * -1.0, longest * -1.0, move))


def bound(jit: Callable[[Any], Any], names: Mapping[str, Any]) -> dict[str, Any]:
    """This module's functions by name, compiled by `jit` with an engine's operations."""
    found: dict[str, Any] = {}
    second, first = (top_of, store_second, load_second), (root_of, ratio_of, scale_of_pair, unit_in, store_first)
    for function in (*second, *first, load_pair, settled):
        found[function.__name__] = jit(with_globals(function, {**names, **found}))
    return found
