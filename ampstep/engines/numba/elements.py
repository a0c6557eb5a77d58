"""What the numba engine's inner loops share: their width, the formats on `Vector`s, and loading a gradient."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ampstep.engines.numba.vectors import F32, I8, I16, I32, I64, OPERATIONS, Array, Vector
from ampstep.storage import formats, pairs
from ampstep.storage.formats import BLOCK
from ampstep.tensors.tables import BF16, FP16, FP32, PAIRED_FIRST, SIGNED8, SQUARED8, UNSIGNED8

# A loop takes several hardware vectors at once, since each waits long for its square root and its division.
LANES = 32
# A loop prefetches this many elements ahead. The arithmetic keeps the processor too busy to run ahead by itself.
AHEAD = 512

FORMATS = formats.bound(lambda function: function, OPERATIONS)
PAIRS = pairs.bound(lambda function: function, OPERATIONS)
as_bits, as_value = OPERATIONS["as_bits"], OPERATIONS["as_value"]
ELEMENTS = {FP32: F32, FP16: ir.HalfType(), BF16: I16, SIGNED8: I8, UNSIGNED8: I8, SQUARED8: I8, PAIRED_FIRST: I8}


def widened(loaded: Vector) -> Vector:
    """The fp32 values of a vector of fp32, of fp16, or of the bits of bf16."""
    if not loaded.is_float:
        return as_value(loaded << 16)
    return loaded if loaded.value.type.element == F32 else loaded.cast("fpext", F32)


def noise_at(builder: Any, key: Any, index: Any, lanes: int) -> Vector:
    """The rounding noise of the elements from `index` on."""
    order = Vector(builder, ir.VectorType(I32, lanes)(list(range(lanes))))
    keys, first = (Vector.filled(builder, builder.trunc(each, I32), lanes) for each in (key, index))
    noise: Vector = FORMATS["random_bits"](keys, first + order)
    return noise


def column_operation(emit: Callable[..., Any]) -> Any:
    """An operation that takes the four entries of a tensor's column in a table, a first element and a count."""
    return intrinsic(lambda _, row0, row1, row2, row3, first, count: (types.void(*[types.int64] * 6), emit))


def in_blocks(builder: Any, first: Any, count: Any, block: Callable[[Any, Any, int], None]) -> None:
    """Emits `block(start, count, lanes)` for each whole block, and then element by element for what is left."""
    rest, end = builder.add(first, builder.and_(count, I64(-BLOCK))), builder.add(first, count)
    with cgutils.for_range_slice(builder, first, rest, I64(BLOCK)) as (start, _):
        block(start, I64(BLOCK), LANES)
    with builder.if_then(builder.icmp_signed("<", rest, end)):
        block(rest, builder.sub(end, rest), 1)


class Gradient:
    """A gradient or a sum of gradients in memory, in any format."""

    def __init__(self, builder: Any, address: Any, kind: int) -> None:
        self._builder, self._stored = builder, Array(builder, address, ELEMENTS[kind])
        self._scales = Array(builder, address, I16) if kind == SQUARED8 else None
        self.prefetch = self._stored.prefetch

    @staticmethod
    def place_of_scale(builder: Any, start: Any) -> Any:
        """The index, counted from an 8-bit sum's address, of the scale of the block that begins at `start`."""
        return builder.sub(I64(-1), builder.sdiv(start, I64(BLOCK)))

    def scale(self, start: Any, lanes: int) -> Vector | None:
        """The scale of the block that begins at `start`, if the format has scales."""
        if self._scales is None:
            return None
        scale = self._scales.load(self.place_of_scale(self._builder, start), 1)
        return Vector.filled(self._builder, scale.first(), lanes)

    def load(self, index: Any, lanes: int, scale: Vector | None) -> Vector:
        stored = self._stored.load(index, lanes)
        values: Vector = widened(stored) if scale is None else FORMATS["load_sum"](stored, scale)
        return values
