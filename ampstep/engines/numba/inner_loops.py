"""The loops in which the merge and update kernels work through one chunk, in vectors of a fixed width.

Left to itself, numba widens the formats' int32 arithmetic to 64 bits, and LLVM makes loops of half the speed. So the
rule and the formats are not compiled here, but called on `Vector`s.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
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
    column_operation,
    in_blocks,
    widened,
)
from ampstep.engines.numba.vectors import F32, I8, I16, I32, I64, OPERATIONS, Array, Variable, Vector, where
from ampstep.engines.plan import GRAD, KEY, SCALES, STATE, TARGET, WEIGHT, Variant
from ampstep.engines.rules.base import MAX_STATE
from ampstep.engines.rules.binding import Compiler
from ampstep.storage import formats
from ampstep.storage.formats import BLOCK
from ampstep.tensors.merging import Merge
from ampstep.tensors.tables import FP16, FP32, NONE, SIGNED8, SQUARED8

_RULES = Compiler(lambda function: function, OPERATIONS)


def merge_loop(how: Merge, kind: int) -> Any:
    """An operation `(address of the fp32 tensor, of the 16-bit one, two unused numbers, first element, count)`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide, narrow = Array(builder, args[0], F32), Gradient(builder, args[1], kind)

        def block(start: Any, count: Any, lanes: int) -> None:
            scale = narrow.scale(start, lanes)
            with cgutils.for_range_slice(builder, start, builder.add(start, count), I64(lanes)) as (index, _):
                values = narrow.load(index, lanes, scale)
                if how is Merge.ADD:
                    values = wide.load(index, lanes) + values
                elif how is Merge.EDITS:
                    values = _unless_edited(wide.load(index, lanes), values, kind)
                wide.store(index, values)

        in_blocks(builder, args[4], args[5], block)
        return context.get_dummy_value()

    return column_operation(emit)


def update_loop(variant: Variant) -> Any:
    """An operation `(column of the table, its number of columns, first element, count, numbers)` for a kernel.

    The numbers are FACTOR, LIMIT, KEEP and L2 of `options.py`, and the rule's coefficients.
    """

    def update(_: Any, column: Any, tensors: Any, first: Any, count: Any, numbers: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            _Chunk(builder, variant, args[0], args[1], cgutils.unpack_tuple(builder, args[4])).emit(args[2], args[3])
            return context.get_dummy_value()

        return types.void(types.int64, types.int64, types.int64, types.int64, numbers), emit

    return intrinsic(update)


class _Chunk:
    """Emits the update's loops. New 8-bit state waits on the stack, since its scale depends on the whole block."""

    def __init__(self, builder: Any, variant: Variant, column: Any, tensors: Any, numbers: list[Any]) -> None:
        def entry(row: int) -> Any:
            table = builder.inttoptr(column, I64.as_pointer())
            return builder.load(builder.gep(table, [builder.mul(tensors, I64(row))]))

        self._builder, self._variant, self._numbers = builder, variant, numbers
        self._rule, self._key = _RULES.update(variant.formula), builder.trunc(entry(KEY), I32)
        self._gradient = Gradient(builder, entry(GRAD), variant.gradient_kind)
        self._weight = Array(builder, entry(WEIGHT), ELEMENTS.get(variant.weight_kind, I16))
        self._target = Array(builder, entry(TARGET), {0: F32, 24: I8}.get(variant.master_bits, I16))
        self._kinds = {place: kind for place, kind in enumerate(variant.state_kinds) if kind != NONE}
        self._state = {place: Array(builder, entry(STATE + place), ELEMENTS[k]) for place, k in self._kinds.items()}
        coded = [place for place, kind in self._kinds.items() if kind >= SIGNED8]
        self._scales = {place: Array(builder, entry(SCALES + place), I16) for place in coded}
        self._waiting = {place: Array.on_stack(builder, F32, BLOCK) for place in coded}
        self._noise = Array.on_stack(builder, I32, BLOCK)
        self._stretch = BLOCK if coded or variant.gradient_kind == SQUARED8 else LANES
        """Elements per turn of the outer loop. What is left after the last full turn goes element by element."""
        self._lanes, self._has_extras = LANES, True
        """The width of the loop being emitted, and whether it has the extras: clipping by value and L2 decay."""

    def emit(self, first: Any, count: Any) -> None:
        """Emits the update of `count` elements from `first`, which must be the start of a block."""
        builder = self._builder
        whole_blocks, end = builder.add(first, builder.and_(count, I64(-self._stretch))), builder.add(first, count)
        _, limit, _, l2 = (Vector.filled(builder, each, 1) for each in self._numbers[:4])
        # Few runs have the extras, which would cost the others a tenth of the time.
        with builder.if_else(((limit < float("inf")) | (l2 != 0)).first()) as branches:
            for branch, self._has_extras in zip(branches, (True, False), strict=True):
                with branch, cgutils.for_range_slice(builder, first, whole_blocks, I64(self._stretch)) as (start, _):
                    self._block(start, I64(self._stretch))
        self._lanes, self._has_extras = 1, True
        with builder.if_then(builder.icmp_signed("<", whole_blocks, end)):
            self._block(whole_blocks, builder.sub(end, whole_blocks))

    def _block(self, start: Any, count: Any) -> None:
        builder, lanes = self._builder, self._lanes
        number = builder.sdiv(start, I64(BLOCK))
        scales = {place: self._filled(each.load(number, 1).first()) for place, each in self._scales.items()}
        self._gradient_scale = self._gradient.scale(start, lanes)
        largest = {place: Variable(self._filled(I32(0))) for place in scales}
        order = Vector(builder, ir.VectorType(I32, lanes)(list(range(lanes))))
        elements = Variable(self._filled(builder.trunc(start, I32)) + order)
        with self._loop(start, count) as (index, within):
            for array in self._streamed():
                array.prefetch(builder.add(index, I64(AHEAD)))
            noise = FORMATS["random_bits"](self._filled(self._key), elements.get())
            elements.set(elements.get() + lanes)
            self._noise.store(within, noise)
            for place, values in self._update(index, scales, noise).items():
                self._waiting[place].store(within, values)
                largest[place].set(largest[place].get().call("smax", as_bits(values) & formats.MAGNITUDE))
        for place in scales:
            scales[place] = FORMATS["scale_of"](largest[place].get().largest())
            self._scales[place].store(number, Vector.filled(builder, scales[place].first(), 1))
        with self._loop(start, count) as (index, within):
            for place, scale in scales.items():
                values, noise = self._waiting[place].load(within, lanes), self._noise.load(within, lanes)
                self._state[place].store(index, FORMATS["store_state"](values, scale, noise, self._kinds[place]))

    def _streamed(self) -> list[Array | Gradient]:
        """The arrays to prefetch, of which a turn reads at most a cache line. The hardware prefetches wider ones."""
        weight = [] if self._variant.weight_kind == NONE else [self._weight]
        low_bits = [self._target] if self._variant.master_bits > 16 else []
        state = [self._state[place] for place, kind in self._kinds.items() if kind != FP32]
        return [self._gradient, *weight, *low_bits, *state]

    @contextmanager
    def _loop(self, start: Any, count: Any) -> Iterator[tuple[Any, Any]]:
        """Gives an element's index in the tensor and in the block."""
        with cgutils.for_range_slice(self._builder, I64(0), count, I64(self._lanes)) as (within, _):
            yield self._builder.add(start, within), within

    def _filled(self, scalar: Any) -> Vector:
        return Vector.filled(self._builder, scalar, self._lanes)

    def _update(self, index: Any, scales: dict[int, Vector], noise: Vector) -> dict[int, Vector]:
        """Emits the update of one vector, and stores all but the new 8-bit state, which it returns."""
        _, _, keep, _, *coefficients = map(self._filled, self._numbers)
        weight = self._load_weight(index) * keep
        grad = self._load_gradient(index, weight)
        state = [grad] * MAX_STATE
        for place, kind in self._kinds.items():
            stored = self._state[place].load(index, self._lanes)
            state[place] = stored if kind == FP32 else FORMATS["load_state"](stored, scales.get(place), kind)
        weight, *state = self._rule(weight, grad, *state, *coefficients)
        for place, kind in self._kinds.items():
            if place not in scales:
                new = state[place] if kind == FP32 else FORMATS["store_state"](state[place], None, noise, kind)
                self._state[place].store(index, new)
        self._store_weight(index, weight, noise)
        return {place: state[place] for place in scales}

    def _load_gradient(self, index: Any, weight: Vector) -> Vector:
        factor, limit, _, l2 = map(self._filled, self._numbers[:4])
        grad = self._gradient.load(index, self._lanes, self._gradient_scale) * factor
        if not self._has_extras:
            return grad
        grad = where(grad > limit, limit, where(grad < limit * -1.0, limit * -1.0, grad))
        return where(l2 != 0, grad + l2 * weight, grad)  # `0 * weight` would be NaN for a mask's infinity.

    def _load_weight(self, index: Any) -> Vector:
        bits, kind = self._variant.master_bits, self._variant.weight_kind
        target = None if bits == 16 else self._target.load(index, self._lanes)
        weight = None if kind == NONE else self._weight.load(index, self._lanes)
        if bits:
            joined: Vector = FORMATS["load_master"](weight, target, bits)
            return joined
        assert target is not None
        return target if weight is None else _unless_edited(target, widened(weight), kind)

    def _store_weight(self, index: Any, values: Vector, noise: Vector) -> None:
        bits, kind = self._variant.master_bits, self._variant.weight_kind
        weight, target = FORMATS["store_master"](values, noise, bits) if bits else (_rounded(values, kind), values)
        if kind != NONE:
            self._weight.store(index, weight)
        if bits != 16:
            self._target.store(index, target)


def _unless_edited(master: Vector, weight: Vector, kind: int) -> Vector:
    """`master`, or the widened 16-bit weight where that is not its rounding."""
    return where(widened(_rounded(master, kind)) == weight, master, weight)


def _rounded(values: Vector, kind: int) -> Vector:
    """Rounds to 16 bits as torch does, ties to even. NaN is handled apart, since the carry could make it a number."""
    if kind == FP16:
        return values.cast("fptrunc", ir.HalfType())
    bits = as_bits(values)
    return where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
