"""The loops that add to compact sums and that measure gradients, in vectors, as those of `inner_loops.py`."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ampstep.engines.numba.elements import (
    AHEAD,
    ELEMENTS,
    FORMATS,
    LANES,
    Gradient,
    as_bits,
    as_value,
    column_operation,
    in_blocks,
)
from ampstep.engines.numba.stretches import Stretch, in_stretches
from ampstep.engines.numba.vectors import F32, I16, I32, I64, Array, Variable, Vector
from ampstep.storage import formats
from ampstep.storage.sums import SumVariant
from ampstep.tensors.tables import BF16, FP32, NONE


def add_loop(variant: SumVariant) -> Any:
    """An operation `(address of the sum, of the gradient, key, bits of the factor, first element, count)`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chunk = _Chunk(builder, variant, *args[:4])
        for is_tail in (False, True):
            in_stretches(builder, args[4], args[5], chunk.stretch, is_tail)
        return context.get_dummy_value()

    return column_operation(emit)


def measure_loop(kind: int, peaks: bool) -> Any:
    """An operation `(address of a gradient, first element, count) -> (sum of squares, bits of the largest)`."""
    result = types.Tuple((types.float32, types.int32))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        gradient = Gradient(builder, args[0], kind)
        squares = {lanes: Variable(Vector.filled(builder, F32(0), lanes)) for lanes in (LANES, 1)}
        largest = {lanes: Variable(Vector.filled(builder, I32(0), lanes)) for lanes in (LANES, 1)}

        def block(start: Any, count: Any, lanes: int) -> None:
            scale = gradient.scale(start, lanes)
            with cgutils.for_range_slice(builder, start, builder.add(start, count), I64(lanes)) as (index, _):
                if kind != FP32:  # The hardware keeps ahead of a loop that reads that much.
                    gradient.prefetch(builder.add(index, I64(4 * AHEAD)))
                values = gradient.load(index, lanes, scale)
                squares[lanes].set(squares[lanes].get() + values * values)
                if peaks:
                    largest[lanes].set(largest[lanes].get().call("smax", as_bits(values) & formats.MAGNITUDE))

        in_blocks(builder, args[1], args[2], block)
        total = squares[1].get().first()
        for lane in range(LANES):
            total = builder.fadd(total, builder.extract_element(squares[LANES].get().value, I32(lane)))
        peak = Vector.filled(builder, largest[LANES].get().largest().first(), 1).call("smax", largest[1].get())
        return context.make_tuple(builder, result, [total, peak.first()])

    def measure(_: Any, address: Any, first: Any, count: Any) -> Any:
        return result(*[types.int64] * 3), emit

    return intrinsic(measure)


class _Chunk:
    """Emits the addition. New 8-bit values wait on the stack, since their scale depends on the whole block."""

    def __init__(self, builder: Any, variant: SumVariant, total: Any, gradient: Any, key: Any, factor: Any) -> None:
        self._builder, self._variant = builder, variant
        self._key, self._factor = key, builder.trunc(factor, I32)
        self._old, self._new = (
            Gradient(builder, total, variant.sum_kind),
            Array(builder, total, ELEMENTS[variant.sum_kind]),
        )
        self._scales = Array(builder, total, I16)
        self._gradient = None if variant.gradient_kind == NONE else Gradient(builder, gradient, variant.gradient_kind)

    def stretch(self, stretch: Stretch) -> None:
        builder, lanes, sums, noises = self._builder, stretch.lanes, stretch.room(), stretch.room(I32)
        next_noise = stretch.noise(self._key)
        if self._variant.sum_kind == BF16:
            with stretch.elements() as (index, _):
                self._new.store(index, FORMATS["store_bf16_sum"](self._sum(index, lanes, None), next_noise()))
            return
        with stretch.blocks() as block:
            old_scale, largest = (
                None if self._variant.is_first else self._old.scale(block.start, lanes),
                block.largest(),
            )
            with block.elements() as (index, within):
                sums.store(within, values := self._sum(index, lanes, old_scale))
                largest.see(values)
            self._scales.store(Gradient.place_of_scale(builder, block.start), FORMATS["unit_of"](largest.found()))
        with stretch.elements() as (_, within):
            noises.store(within, next_noise())
        with stretch.blocks() as block:
            scale = self._old.scale(block.start, lanes)
            with block.elements() as (index, within):
                self._new.store(
                    index, FORMATS["store_sum"](sums.load(within, lanes), scale, noises.load(within, lanes))
                )

    def _sum(self, index: Any, lanes: int, old_scale: Vector | None) -> Vector:
        terms = []
        if not self._variant.is_first:
            self._old.prefetch(self._builder.add(index, I64(AHEAD)))
            factor = as_value(Vector.filled(self._builder, self._factor, lanes))
            terms.append(self._old.load(index, lanes, old_scale) * factor)
        if self._gradient is not None:
            self._gradient.prefetch(self._builder.add(index, I64(AHEAD)))
            terms.append(self._gradient.load(index, lanes, None))
        return sum(terms[1:], terms[0])
