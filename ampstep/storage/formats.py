"""The compact formats, each a load and a store for one element. Every engine compiles these same functions.

Values are fp32, and all else is int32: what is read from memory is widened to that, and what is written is cut down to
its low bits. Every engine and device gives the same bits.

A store adds `noise`, 20 random bits, below the last bit that it keeps, and then drops the rest. So a value rounds up
with the chance of the fraction that is dropped, and one that fits stays as it is.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from ampstep.tensors.elementwise import Number, where, with_globals
from ampstep.tensors.tables import BF16, SIGNED8

Constant: TypeAlias = int
"""A number that is known when a kernel is compiled."""

BLOCK = 128
"""The number of elements, next to each other in memory, that share one scale in an 8-bit format."""
NEAREST = 0x80000
"""The noise that rounds to nearest."""

NOISE_STRIDE = -0x61C8864F
"""What each element adds to the key of its noise."""
MAGNITUDE, SIGN = 0x7FFFFFFF, -0x80000000
WHOLE, WHOLE_BITS = 12582912.0, 0x4B400000
"""Adding this number rounds to a whole one, which then stands in the low bits. That converts to and from integers."""
LARGEST_ROOT = 0x42FE0000
"""The bits of 127.0."""
PER_LARGEST_SQUARE = float.fromhex("0x1.040c2p-14")
"""1 / 127² in fp32."""


def as_bits(value: Number) -> Number:
    return value.view(torch.int32)


def as_value(bits: Number) -> Number:
    return bits.view(torch.float32)


def at_least(number: Number, bound: Number) -> Number:
    return number.clamp(min=bound)


def at_most(number: Number, bound: Number) -> Number:
    return number.clamp(max=bound)


def reciprocal(value: Number) -> Number:
    return value.reciprocal()


def sqrt(value: Number) -> Number:
    return value.sqrt()


def random_bits(key: Number, element: Number) -> Number:
    """The noise for an element. It is uniform, and new at each update, because `key` is."""
    mixed = key + element * NOISE_STRIDE
    mixed = (mixed ^ ((mixed >> 16) & 0xFFFF)) * 0x7FEB352D
    return (mixed >> 12) & 0xFFFFF


def _with_room(value: Number) -> Number:
    """A value's bits, with room for a carry. A GPU's NaN is all ones, which a carry would turn into -0."""
    return at_most(as_bits(value), 0x7FC00000)


def load_master(weight: Number, low: Number, master_bits: Constant) -> Number:
    """Joins a bf16 weight and its signed low bits into the fp32 master: `(weight << 16) + low`."""
    bits = weight << 16
    if master_bits != 16:
        joined = bits + (low << (32 - master_bits))
        # A weight that was edited keeps its old low bits. They must not make a NaN of 0, nor move an infinity.
        bits = where((joined & MAGNITUDE) < 0x7F7F8000, joined, bits)
    return as_value(bits)


def store_master(value: Number, noise: Number, master_bits: Constant) -> tuple[Number, Number]:
    """Splits a master into its bf16 weight and low bits. With low bits the weight is the nearest, ties away from 0.

    With ties to even, an even weight would have 65,537 masters, one more than 16 low bits can tell apart.
    """
    bits = _with_room(value)
    if master_bits == 16:
        weight = (bits + (noise >> 4)) >> 16
    else:
        if master_bits == 24:
            bits = bits + (noise >> 12)
        weight = (bits + 0x8000) >> 16
    return weight, bits >> (32 - master_bits)


def scale_of(largest: Number) -> Number:
    """A block's scale, from the bits of its largest magnitude: rounded up to 3 bits of mantissa, but not to inf."""
    return where(largest < 0x7F700000, largest + 0xFFFFF, at_most(largest, 0x7FC00000)) >> 20


def _below_signed_codes(scale: Number) -> Number:
    """The bits of half the smallest normal value, 15 powers of two below the block's largest."""
    return (at_least(scale | 7, 135) - 127) << 20


def load_state(code: Number, scale: Number, kind: Constant) -> Number:
    """Decodes a moment. An 8-bit code is a float with 3 bits of mantissa, counted down from the scale. Code 0 is 0.

    SIGNED8 has 4 bits of exponent, and subnormals. UNSIGNED8, which is for squares, has 5 and none.
    """
    if kind == BF16:
        bits = code << 16
    elif kind == SIGNED8:
        base = _below_signed_codes(scale)
        normal = base + ((code & 127) << 20)
        subnormal = as_value(normal) + as_value(normal) - as_value(base + 0x800000)
        bits = at_most(normal, as_bits(subnormal)) | (code & SIGN)
    else:
        steps = (code & 255) << 20
        bits = where(steps == 0, 0, steps + ((scale - 255) << 20))
    return as_value(bits)


def store_state(value: Number, scale: Number, noise: Number, kind: Constant) -> Number:
    """Encodes a moment. A square that is too small gets the smallest code, since 0 would make an update huge."""
    if kind == BF16:
        code = (_with_room(value) + (noise >> 4)) >> 16
    else:
        magnitude = at_most(as_bits(value) & MAGNITUDE, scale << 20)
        if kind == SIGNED8:
            base = _below_signed_codes(scale)
            subnormal = as_bits(as_value(magnitude) + as_value(base + 0x800000)) - 0x800000
            code = ((at_least(magnitude, subnormal) - base + noise) >> 20) | ((as_bits(value) >> 24) & -128)
        else:
            code = at_least(((magnitude + noise) >> 20) - (scale - 255), at_most(magnitude, 1))
    return code


def store_bf16_sum(value: Number, noise: Number) -> Number:
    """Encodes a 16-bit sum of gradients. Its NaN may have any bits, which a carry could turn into a number."""
    return where(value == value, (as_bits(value) + (noise >> 4)) >> 16, 0x7FC0)


def unit_of(largest: Number) -> Number:
    """The scale of a block of an 8-bit sum, from the bits of its largest magnitude. It is the value of code 1, in bf16.

    An infinity or a NaN makes it NaN, and so every value of the block.
    """
    rounded_up = (as_bits(as_value(largest) * PER_LARGEST_SQUARE) + 0xFFFF) >> 16
    # Within these bounds the unit's reciprocal is finite, and so is the value of code 127.
    return where(largest < 0x7F800000, at_most(at_least(rounded_up, 0x0080), 0x7882), 0x7FC0)


def load_sum(code: Number, unit: Number) -> Number:
    """Decodes an 8-bit sum of gradients: `code · |code| · unit`, which is exact in fp32."""
    root = as_value(code + WHOLE_BITS) - WHOLE
    return root * as_value(as_bits(root) & MAGNITUDE) * as_value(unit << 16)


def store_sum(value: Number, unit: Number, noise: Number) -> Number:
    """Encodes an 8-bit sum of gradients. The code's square, not the code, is rounded without bias.

    With `u` uniform from 0 to 1, a ratio `r` to the unit must get a code above `k` if `r > k² + u · (2k + 1)`. That is
    so if `√(r - u · (1 - u)) - u > k`, which needs no `k` on the left. Here `offset` is `u - ½`.
    """
    offset = as_value((noise << 3) | 0x3F800000) - 1.5
    ratio = as_value(as_bits(value) & MAGNITUDE) * reciprocal(as_value(unit << 16))
    root = sqrt(as_value(at_least(as_bits(ratio + (offset * offset - 0.25)), 0))) - offset
    signed = at_most(as_bits(root), LARGEST_ROOT) ^ (as_bits(value) & SIGN)
    return as_bits(as_value(signed) + WHOLE)


def with_plain_nans(values: torch.Tensor) -> torch.Tensor:
    """Gives each NaN the bits that arithmetic would. A NaN from outside an update could be stored as a number."""
    return values.nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=-torch.inf)


def bound(jit: Callable[[Any], Any], names: Mapping[str, Any]) -> dict[str, Any]:
    """This module's functions by name, compiled by `jit`. `names` has the engine's `where`, `as_bits` and the like."""
    found: dict[str, Any] = {}
    helpers = _with_room, _below_signed_codes
    for_sums = store_bf16_sum, unit_of, load_sum, store_sum
    for function in (*helpers, random_bits, load_master, store_master, scale_of, load_state, store_state, *for_sums):
        found[function.__name__] = jit(with_globals(function, {**names, **found}))
    return found
