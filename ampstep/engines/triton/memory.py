# mypy: allow-untyped-decorators
"""Loads, stores and conversions of one block, for the triton kernels.

A block is the elements `at + lanes` of a chunk that has `end` elements. An address is that of the chunk's first
element, so that offsets fit in 32 bits. `WHOLE` promises that the block is aligned and ends within the chunk, which
lets it move in vectors and without masks.
"""

import triton
import triton.language as tl

from ampstep.engines.triton.compilation import FORMATS
from ampstep.storage import formats
from ampstep.tensors import tables

# A kernel can read only those globals that are `constexpr`.
NONE, FP32, FP16, BF16 = map(tl.constexpr, (tables.NONE, tables.FP32, tables.FP16, tables.BF16))
SQUARED8, PAIRED = tl.constexpr(tables.SQUARED8), tl.constexpr(tables.PAIRED_FIRST)
MAGNITUDE, PER_SCALE = tl.constexpr(formats.MAGNITUDE), tl.constexpr(formats.BLOCK)

BLOCK = tl.constexpr(1024)
"""Elements per turn of a loop over whole blocks."""
TAIL = tl.constexpr(512)
"""Elements per turn of the update's loop over what is left. At full length its masks would double the registers."""

random_bits, scale_of = FORMATS["random_bits"], FORMATS["scale_of"]
join_master, split_master = FORMATS["load_master"], FORMATS["store_master"]
decode, encode = FORMATS["load_state"], FORMATS["store_state"]
decode_sum, encode_sum, encode_bf16_sum = FORMATS["load_sum"], FORMATS["store_sum"], FORMATS["store_bf16_sum"]
unit_of = FORMATS["unit_of"]
decode_pair, top_of, scale_of_pair = FORMATS["load_pair"], FORMATS["top_of"], FORMATS["scale_of_pair"]
encode_second, decode_second, encode_first = FORMATS["store_second"], FORMATS["load_second"], FORMATS["store_first"]
root_of, ratio_of, settled = FORMATS["root_of"], FORMATS["ratio_of"], FORMATS["settled"]


@triton.jit
def address_of(entry: tl.tensor, element: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The address of an element of the tensor whose own address stands at `entry` of a table."""
    return tl.load(entry) + element * (4 if KIND == FP32 else 2 if KIND <= BF16 else 1)


@triton.jit
def end_of_whole_blocks(addresses: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Where a chunk's whole blocks end, or 0 if it is misaligned. `addresses` is the `|` of those in its tensors."""
    return tl.where((addresses & 15) == 0, end // BLOCK * BLOCK, 0)


@triton.jit
def _load_as(
    address: tl.tensor, at: tl.tensor, lanes: tl.tensor, end: tl.tensor, DTYPE: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    pointer = address.to(tl.pointer_type(DTYPE)) + at
    if WHOLE:
        stored = tl.load(tl.multiple_of(pointer, 16) + lanes)
    else:
        stored = tl.load(pointer + lanes, mask=lanes < end - at, other=0)
    return stored


@triton.jit
def load(
    address: tl.tensor, at: tl.tensor, lanes: tl.tensor, end: tl.tensor, KIND: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    """The block's values in fp32."""
    if KIND == FP32:
        values = _load_as(address, at, lanes, end, tl.float32, WHOLE)
    elif KIND == FP16:
        values = _load_as(address, at, lanes, end, tl.int16, WHOLE).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        values = (_load_as(address, at, lanes, end, tl.int16, WHOLE).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values


@triton.jit
def store(
    address: tl.tensor, at: tl.tensor, lanes: tl.tensor, end: tl.tensor, values: tl.tensor, WHOLE: tl.constexpr
) -> None:
    pointer = address.to(tl.pointer_type(values.dtype)) + at
    if WHOLE:
        tl.store(tl.multiple_of(pointer, 16) + lanes, values)
    else:
        tl.store(pointer + lanes, values, mask=lanes < end - at)


@triton.jit
def round_to(values: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Rounds to nearest, ties to even. Returns the 16 bits, and the fp32 value that they stand for."""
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
    weight: tl.tensor,
    low: tl.tensor,
    at: tl.tensor,
    lanes: tl.tensor,
    end: tl.tensor,
    BITS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    high_bits = _load_as(weight, at, lanes, end, tl.int16, WHOLE).to(tl.int32)
    low_bits = high_bits
    if BITS == 32:
        low_bits = _load_as(low, at, lanes, end, tl.int16, WHOLE).to(tl.int32)
    elif BITS == 24:
        low_bits = _load_as(low, at, lanes, end, tl.int8, WHOLE).to(tl.int32)
    return join_master(high_bits, low_bits, BITS)


@triton.jit
def store_master(
    weight: tl.tensor,
    low: tl.tensor,
    at: tl.tensor,
    lanes: tl.tensor,
    end: tl.tensor,
    values: tl.tensor,
    noise: tl.tensor,
    BITS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    high_bits, low_bits = split_master(values, noise, BITS)
    store(weight, at, lanes, end, high_bits.to(tl.int16), WHOLE)
    if BITS == 32:
        store(low, at, lanes, end, low_bits.to(tl.int16), WHOLE)
    elif BITS == 24:
        store(low, at, lanes, end, low_bits.to(tl.int8), WHOLE)


@triton.jit
def load_state(
    address: tl.tensor,
    scales: tl.tensor,
    at: tl.tensor,
    lanes: tl.tensor,
    end: tl.tensor,
    KIND: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    if KIND <= BF16:
        values = load(address, at, lanes, end, KIND, WHOLE)
    else:
        codes = _load_as(address, at, lanes, end, tl.int8, WHOLE).to(tl.int32)
        values = decode(codes, _load_scales(scales, at, end, WHOLE), KIND)
    return values


@triton.jit
def _load_scales(scales: tl.tensor, at: tl.tensor, end: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    """The scale of each lane of a block of a moment."""
    rows = tl.arange(0, (BLOCK if WHOLE else TAIL) // PER_SCALE)
    pointer = scales.to(tl.pointer_type(tl.int16)) + at // PER_SCALE + rows
    scale = tl.load(pointer) if WHOLE else tl.load(pointer, mask=rows * PER_SCALE < end - at, other=0)
    return _for_each_lane(scale.to(tl.int32), BLOCK if WHOLE else TAIL)


@triton.jit
def _store_scales(scales: tl.tensor, at: tl.tensor, end: tl.tensor, scale: tl.tensor, WHOLE: tl.constexpr) -> None:
    rows = tl.arange(0, (BLOCK if WHOLE else TAIL) // PER_SCALE)
    pointer = scales.to(tl.pointer_type(tl.int16)) + at // PER_SCALE + rows
    tl.debug_barrier()  # Several threads load a scale that one of them stores.
    if WHOLE:
        tl.store(pointer, scale.to(tl.int16))
    else:
        tl.store(pointer, scale.to(tl.int16), mask=rows * PER_SCALE < end - at)


@triton.jit
def _largest(magnitudes: tl.tensor, at: tl.tensor, lanes: tl.tensor, end: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    """The largest of the bits that share each scale of a moment."""
    if not WHOLE:
        magnitudes = tl.where(lanes < end - at, magnitudes, 0)
    return tl.max(tl.reshape(magnitudes, ((BLOCK if WHOLE else TAIL) // PER_SCALE, PER_SCALE)), 1)


@triton.jit
def load_pair(
    address: tl.tensor, scales: tl.tensor, at: tl.tensor, lanes: tl.tensor, end: tl.tensor, WHOLE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    codes = _load_as(address, at, lanes, end, tl.int8, WHOLE).to(tl.int32)
    first, second = decode_pair(codes, _load_scales(scales, at, end, WHOLE))
    return first, second


@triton.jit
def store_pair(
    address: tl.tensor,
    scales: tl.tensor,
    at: tl.tensor,
    lanes: tl.tensor,
    end: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    noise: tl.tensor,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """Returns the first moment as it has been stored."""
    SIZE: tl.constexpr = BLOCK if WHOLE else TAIL
    top = top_of(_largest(second.to(tl.int32, bitcast=True) & MAGNITUDE, at, lanes, end, WHOLE))
    codes = encode_second(second, _for_each_lane(top, SIZE), noise)
    root = root_of(decode_second(codes, _for_each_lane(top, SIZE)))
    ratio = ratio_of(first, root)
    scale = scale_of_pair(top, _largest(ratio, at, lanes, end, WHOLE))
    high_bits, stored = encode_first(first, ratio, root, _for_each_lane(scale, SIZE))
    store(address, at, lanes, end, (codes | high_bits).to(tl.int8), WHOLE)
    _store_scales(scales, at, end, scale, WHOLE)
    return stored


@triton.jit
def store_state(
    address: tl.tensor,
    scales: tl.tensor,
    at: tl.tensor,
    lanes: tl.tensor,
    end: tl.tensor,
    values: tl.tensor,
    noise: tl.tensor,
    KIND: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = BLOCK if WHOLE else TAIL
    if KIND == FP32:
        store(address, at, lanes, end, values, WHOLE)
    elif KIND == BF16:
        store(address, at, lanes, end, encode(values, noise, noise, KIND).to(tl.int16), WHOLE)
    elif KIND != NONE:
        scale = scale_of(_largest(values.to(tl.int32, bitcast=True) & MAGNITUDE, at, lanes, end, WHOLE))
        store(address, at, lanes, end, encode(values, _for_each_lane(scale, SIZE), noise, KIND).to(tl.int8), WHOLE)
        _store_scales(scales, at, end, scale, WHOLE)


@triton.jit
def units_of(entry: tl.tensor, element: tl.tensor) -> tl.tensor:
    """The address of the scale for an element of the 8-bit sum at `entry` of a table. Later ones lie before it."""
    return tl.load(entry) - 2 - element // PER_SCALE * 2


@triton.jit
def load_gradient(
    address: tl.tensor,
    units: tl.tensor,
    at: tl.tensor,
    lanes: tl.tensor,
    end: tl.tensor,
    KIND: tl.constexpr,
    WHOLE: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """The fp32 values of a block of a gradient, or of a sum in any format. `SIZE` is the number of lanes."""
    if KIND == SQUARED8:
        rows = tl.arange(0, SIZE // PER_SCALE)
        pointer = units.to(tl.pointer_type(tl.int16)) - at // PER_SCALE - rows
        unit = tl.load(pointer) if WHOLE else tl.load(pointer, mask=rows * PER_SCALE < end - at, other=0)
        codes = _load_as(address, at, lanes, end, tl.int8, WHOLE).to(tl.int32)
        values = decode_sum(codes, _for_each_lane(unit.to(tl.int32), SIZE))
    else:
        values = load(address, at, lanes, end, KIND, WHOLE)
    return values


@triton.jit
def store_sum(
    address: tl.tensor,
    units: tl.tensor,
    at: tl.tensor,
    lanes: tl.tensor,
    end: tl.tensor,
    values: tl.tensor,
    noise: tl.tensor,
    KIND: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    if KIND == BF16:
        store(address, at, lanes, end, encode_bf16_sum(values, noise).to(tl.int16), WHOLE)
    else:
        magnitudes = values.to(tl.int32, bitcast=True) & MAGNITUDE
        if not WHOLE:
            magnitudes = tl.where(lanes < end - at, magnitudes, 0)
        unit = unit_of(tl.max(tl.reshape(magnitudes, (BLOCK // PER_SCALE, PER_SCALE)), 1))
        store(address, at, lanes, end, encode_sum(values, _for_each_lane(unit, BLOCK), noise).to(tl.int8), WHOLE)
        rows = tl.arange(0, BLOCK // PER_SCALE)
        pointer = units.to(tl.pointer_type(tl.int16)) - at // PER_SCALE - rows
        tl.debug_barrier()  # Several threads load a scale that one of them stores.
        if WHOLE:
            tl.store(pointer, unit.to(tl.int16))
        else:
            tl.store(pointer, unit.to(tl.int16), mask=rows * PER_SCALE < end - at)


@triton.jit
def _for_each_lane(scale: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(scale[:, None], (SIZE // PER_SCALE, PER_SCALE)), (SIZE,))
