# mypy: allow-untyped-decorators
"""Loads, stores and conversions of one block, for the triton kernels."""

import triton
import triton.language as tl

from ampstep.engines import tables
from ampstep.engines.storage import formats
from ampstep.engines.triton.compilation import FORMATS

# A kernel can read only those globals that are `constexpr`.
NONE, FP32, FP16, BF16 = map(tl.constexpr, (tables.NONE, tables.FP32, tables.FP16, tables.BF16))
MAGNITUDE = tl.constexpr(formats.MAGNITUDE)

BLOCK = tl.constexpr(1024)
"""Elements per turn of a loop."""
PER_SCALE, SCALES_PER_TURN = tl.constexpr(formats.BLOCK), tl.constexpr(BLOCK.value // formats.BLOCK)

random_bits, scale_of = FORMATS["random_bits"], FORMATS["scale_of"]
join_master, split_master = FORMATS["load_master"], FORMATS["store_master"]
decode, encode = FORMATS["load_state"], FORMATS["store_state"]


@triton.jit
def _load_as(
    address: tl.tensor, first: tl.tensor, count: tl.tensor, DTYPE: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    """The block at element `first`. `WHOLE` promises that it is full and aligned; else `count` are left."""
    pointer = address.to(tl.pointer_type(DTYPE)) + first
    lanes = tl.arange(0, BLOCK)
    if WHOLE:
        stored = tl.load(tl.multiple_of(pointer, 16) + lanes)
    else:
        stored = tl.load(pointer + lanes, mask=lanes < count, other=0)
    return stored


@triton.jit
def load(address: tl.tensor, first: tl.tensor, count: tl.tensor, KIND: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    """As fp32."""
    if KIND == FP32:
        values = _load_as(address, first, count, tl.float32, WHOLE)
    elif KIND == FP16:
        values = _load_as(address, first, count, tl.int16, WHOLE).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        values = (_load_as(address, first, count, tl.int16, WHOLE).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values


@triton.jit
def store(address: tl.tensor, first: tl.tensor, count: tl.tensor, values: tl.tensor, WHOLE: tl.constexpr) -> None:
    pointer = address.to(tl.pointer_type(values.dtype)) + first
    lanes = tl.arange(0, BLOCK)
    if WHOLE:
        tl.store(tl.multiple_of(pointer, 16) + lanes, values)
    else:
        tl.store(pointer + lanes, values, mask=lanes < count)


@triton.jit
def round_to(values: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """To nearest, ties to even: the 16 bits, and the fp32 value that they stand for."""
    if KIND == FP16:
        narrow = values.to(tl.float16)
        rounded = narrow.to(tl.float32)
    else:
        bits = values.to(tl.int32, bitcast=True)
        # The carry would turn some NaNs into zeros or infinities.
        bits = tl.where(values == values, bits, 0x7FC00000)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        narrow = bits.to(tl.int16)
        rounded = (bits << 16).to(tl.float32, bitcast=True)
    return narrow, rounded


@triton.jit
def load_master(
    weight: tl.tensor, low: tl.tensor, first: tl.tensor, count: tl.tensor, BITS: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    high_bits = _load_as(weight, first, count, tl.int16, WHOLE).to(tl.int32)
    low_bits = high_bits
    if BITS == 32:
        low_bits = _load_as(low, first, count, tl.int16, WHOLE).to(tl.int32)
    elif BITS == 24:
        low_bits = _load_as(low, first, count, tl.int8, WHOLE).to(tl.int32)
    return join_master(high_bits, low_bits, BITS)


@triton.jit
def store_master(
    weight: tl.tensor,
    low: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    values: tl.tensor,
    noise: tl.tensor,
    BITS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    high_bits, low_bits = split_master(values, noise, BITS)
    store(weight, first, count, high_bits.to(tl.int16), WHOLE)
    if BITS == 32:
        store(low, first, count, low_bits.to(tl.int16), WHOLE)
    elif BITS == 24:
        store(low, first, count, low_bits.to(tl.int8), WHOLE)


@triton.jit
def load_state(
    address: tl.tensor, scales: tl.tensor, first: tl.tensor, count: tl.tensor, KIND: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    if KIND <= BF16:
        values = load(address, first, count, KIND, WHOLE)
    else:
        rows = tl.arange(0, SCALES_PER_TURN)
        pointer = scales.to(tl.pointer_type(tl.int16)) + first // PER_SCALE
        scale = tl.load(pointer + rows, mask=rows * PER_SCALE < count, other=0).to(tl.int32)
        values = decode(_load_as(address, first, count, tl.int8, WHOLE).to(tl.int32), _for_each_lane(scale), KIND)
    return values


@triton.jit
def store_state(
    address: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    values: tl.tensor,
    noise: tl.tensor,
    KIND: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    if KIND == FP32:
        store(address, first, count, values, WHOLE)
    elif KIND == BF16:
        store(address, first, count, encode(values, noise, noise, KIND).to(tl.int16), WHOLE)
    elif KIND != NONE:
        magnitudes = tl.where(tl.arange(0, BLOCK) < count, values.to(tl.int32, bitcast=True) & MAGNITUDE, 0)
        scale = scale_of(tl.max(tl.reshape(magnitudes, (SCALES_PER_TURN, PER_SCALE)), 1))
        store(address, first, count, encode(values, _for_each_lane(scale), noise, KIND).to(tl.int8), WHOLE)
        rows = tl.arange(0, SCALES_PER_TURN)
        pointer = scales.to(tl.pointer_type(tl.int16)) + first // PER_SCALE
        tl.debug_barrier()  # Several threads load a scale that one of them stores.
        tl.store(pointer + rows, scale.to(tl.int16), mask=rows * PER_SCALE < count)


@triton.jit
def _for_each_lane(scale: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(scale[:, None], (SCALES_PER_TURN, PER_SCALE)), (BLOCK,))
