"""The loops in which the merge and update kernels work through one chunk, in vectors of a fixed width.

Left to itself, numba widens the formats' int32 arithmetic to 64 bits, and LLVM makes loops of half the speed. So the
rule and the formats are not compiled here, but called on `Vector`s.
"""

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
    PAIRS,
    Gradient,
    as_bits,
    column_operation,
    in_blocks,
    widened,
)
from ampstep.engines.numba.stretches import Stretch, in_stretches
from ampstep.engines.numba.vectors import F32, I8, I16, I32, I64, OPERATIONS, Array, Vector, where
from ampstep.engines.options import FACTOR, KEEP, L2, LIMIT
from ampstep.engines.plan import GRAD, KEY, SCALES, STATE, TARGET, WEIGHT, Variant
from ampstep.engines.rules.base import MAX_STATE
from ampstep.engines.rules.binding import Compiler
from ampstep.storage.paired_moments import Step
from ampstep.tensors.merging import Merge
from ampstep.tensors.tables import FP16, FP32, NONE, PAIRED_SECOND, SIGNED8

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
            is_coded = max(variant.state_kinds) >= SIGNED8
            kind = _PairedChunk if variant.state_bits == 4 else _CodedChunk if is_coded else _Chunk
            kind(builder, variant, args[0], args[1], cgutils.unpack_tuple(builder, args[4])).emit(args[2], args[3])
            return context.get_dummy_value()

        return types.void(types.int64, types.int64, types.int64, types.int64, numbers), emit

    return intrinsic(update)


class _Chunk:
    """Emits the update's loops. Without 8-bit state, one loop does it all and waits only for memory."""

    def __init__(self, builder: Any, variant: Variant, column: Any, tensors: Any, numbers: list[Any]) -> None:
        def entry(row: int) -> Any:
            table = builder.inttoptr(column, I64.as_pointer())
            return builder.load(builder.gep(table, [builder.mul(tensors, I64(row))]))

        self._builder, self._variant, self._numbers = builder, variant, numbers
        self._rule, self._key = _RULES.update(variant.formula), entry(KEY)
        self._gradient = Gradient(builder, entry(GRAD), variant.gradient_kind)
        self._weight = Array(builder, entry(WEIGHT), ELEMENTS.get(variant.weight_kind, I16))
        self._target = Array(builder, entry(TARGET), {0: F32, 24: I8}.get(variant.master_bits, I16))
        self._kinds = {place: k for place, k in enumerate(variant.state_kinds) if k not in (NONE, PAIRED_SECOND)}
        self._state = {place: Array(builder, entry(STATE + place), ELEMENTS[k]) for place, k in self._kinds.items()}
        coded = [place for place, kind in self._kinds.items() if kind >= SIGNED8]
        self._scales = {place: Array(builder, entry(SCALES + place), I16) for place in coded}
        self._lanes, self._has_extras = LANES, True
        """The width of the loop being emitted, and whether it has the extras: clipping by value and L2 decay."""

    def emit(self, first: Any, count: Any) -> None:
        """Emits the update of `count` elements from `first`, which must be the start of a block."""
        builder = self._builder
        _, limit, _, l2 = (Vector.filled(builder, each, 1) for each in self._numbers[:4])
        # Few runs have the extras, which would cost the others a tenth of the time.
        with builder.if_else(((limit < float("inf")) | (l2 != 0)).first()) as branches:
            for branch, self._has_extras in zip(branches, (True, False), strict=True):
                with branch:
                    in_stretches(builder, first, count, self._stretch, is_tail=False)
        self._lanes, self._has_extras = 1, True
        in_stretches(builder, first, count, self._stretch, is_tail=True)

    def _stretch(self, stretch: Stretch) -> None:
        next_noise = stretch.noise(self._key)
        with stretch.blocks() as block:
            scale = self._gradient.scale(block.start, self._lanes)
            with block.elements() as (index, _):
                self._prefetch(index, self._gradient, *self._narrow_weight(), *self._narrow_state())
                weight, noise = self._load_weight(index), next_noise()
                grad = self._with_extras(self._load_gradient(index, scale), weight)
                weight, new = self._run_rule(
                    weight, grad, {place: self._load_state(index, place) for place in self._kinds}
                )
                for place, values in new.items():
                    self._store_state(index, place, values, None, noise)
                self._store_weight(index, weight, noise)

    def _first_stage(self, stretch: Stretch) -> tuple[Array, Array]:
        """Loads the gradients and the masters, for an update that goes in stages."""
        grads, weights = stretch.room(), stretch.room()
        with stretch.blocks() as block:
            scale = self._gradient.scale(block.start, self._lanes)
            with block.elements() as (index, within):
                self._prefetch(index, self._gradient, *self._narrow_weight())
                weights.store(within, weight := self._load_weight(index))
                grads.store(within, self._with_extras(self._load_gradient(index, scale), weight))
        return grads, weights

    def _prefetch(self, index: Any, *arrays: Array | Gradient) -> None:
        """Of each array a turn reads at most a cache line. The hardware prefetches wider ones by itself."""
        for array in arrays:
            array.prefetch(self._builder.add(index, I64(AHEAD)))

    def _narrow_weight(self) -> list[Array]:
        return [self._weight] * (self._variant.weight_kind != NONE) + [self._target] * (self._variant.master_bits > 16)

    def _narrow_state(self) -> list[Array]:
        return [self._state[place] for place, kind in self._kinds.items() if kind != FP32]

    def _filled(self, scalar: Any) -> Vector:
        return Vector.filled(self._builder, scalar, self._lanes)

    def _run_rule(self, weight: Vector, grad: Vector, state: dict[int, Vector]) -> tuple[Vector, dict[int, Vector]]:
        every = (state.get(place, grad) for place in range(MAX_STATE))
        weight, *new = self._rule(weight, grad, *every, *map(self._filled, self._numbers[4:]))
        return weight, {place: new[place] for place in state}

    def _load_state(self, index: Any, place: int, scale: Vector | None = None) -> Vector:
        stored, kind = self._state[place].load(index, self._lanes), self._kinds[place]
        values: Vector = stored if kind == FP32 else FORMATS["load_state"](stored, scale, kind)
        return values

    def _store_state(self, index: Any, place: int, values: Vector, scale: Vector | None, noise: Vector) -> None:
        kind = self._kinds[place]
        self._state[place].store(index, values if kind == FP32 else FORMATS["store_state"](values, scale, noise, kind))

    def _load_gradient(self, index: Any, scale: Vector | None) -> Vector:
        return self._gradient.load(index, self._lanes, scale) * self._filled(self._numbers[FACTOR])

    def _with_extras(self, grad: Vector, weight: Vector) -> Vector:
        if not self._has_extras:
            return grad
        limit, l2 = self._filled(self._numbers[LIMIT]), self._filled(self._numbers[L2])
        grad = where(grad > limit, limit, where(grad < limit * -1.0, limit * -1.0, grad))
        return where(l2 != 0, grad + l2 * weight, grad)  # `0 * weight` would be NaN for a mask's infinity.

    def _load_weight(self, index: Any) -> Vector:
        """The master after decoupled decay."""
        bits, kind = self._variant.master_bits, self._variant.weight_kind
        target: Any = None if bits == 16 else self._target.load(index, self._lanes)
        weight = None if kind == NONE else self._weight.load(index, self._lanes)
        master: Vector
        if bits:
            master = FORMATS["load_master"](weight, target, bits)
        else:
            master = target if weight is None else _unless_edited(target, widened(weight), kind)
        return master * self._filled(self._numbers[KEEP])

    def _store_weight(self, index: Any, values: Vector, noise: Vector) -> None:
        bits, kind = self._variant.master_bits, self._variant.weight_kind
        weight, target = FORMATS["store_master"](values, noise, bits) if bits else (_rounded(values, kind), values)
        if kind != NONE:
            self._weight.store(index, weight)
        if bits != 16:
            self._target.store(index, target)


class _CodedChunk(_Chunk):
    """Emits the update with 8-bit state, which is limited by arithmetic and so goes in stages."""

    def _stretch(self, stretch: Stretch) -> None:
        lanes, (grads, weights), noises = self._lanes, self._first_stage(stretch), stretch.room(I32)
        state = {place: stretch.room() for place in self._kinds}
        with stretch.blocks() as block:
            scales = {place: block.scale_in(each) for place, each in self._scales.items()}
            with block.elements() as (index, within):
                self._prefetch(index, *self._narrow_state())
                for place, room in state.items():
                    room.store(within, self._load_state(index, place, scales.get(place)))
        with stretch.blocks() as block:
            largest = {place: block.largest() for place in self._scales}
            with block.elements() as (index, within):
                old = {place: room.load(within, lanes) for place, room in state.items()}
                weight, new = self._run_rule(weights.load(within, lanes), grads.load(within, lanes), old)
                weights.store(within, weight)
                for place, values in new.items():
                    state[place].store(within, values)
                for place, each in largest.items():
                    each.see(new[place])
            for place, each in largest.items():
                self._scales[place].store(block.number, FORMATS["scale_of"](each.found()))
        next_noise = stretch.noise(self._key)
        with stretch.elements() as (index, within):
            noises.store(within, noise := next_noise())
            self._store_weight(index, weights.load(within, lanes), noise)
        with stretch.blocks() as block:
            scales = {place: block.scale_in(each) for place, each in self._scales.items()}
            with block.elements() as (index, within):
                for place, room in state.items():
                    self._store_state(
                        index, place, room.load(within, lanes), scales.get(place), noises.load(within, lanes)
                    )


class _PairedChunk(_Chunk):
    """Emits the update with both moments in one byte, in stages. Each block has two scales to find in turn."""

    def _stretch(self, stretch: Stretch) -> None:
        lanes, codes, scales = self._lanes, self._state[0], self._scales[0]
        (grads, weights), (firsts, seconds, roots) = self._first_stage(stretch), (stretch.room() for _ in range(3))
        noises, low_codes, ratios, tops = (stretch.room(I32) for _ in range(4))
        with stretch.blocks() as block:
            scale, largest = block.scale_in(scales), block.largest()
            with block.elements() as (index, within):
                self._prefetch(index, codes)
                grad, old = grads.load(within, lanes), PAIRS["load_pair"](codes.load(index, lanes), scale)
                _, new = self._run_rule(grad, grad, dict(enumerate(old)))
                firsts.store(within, new[0])
                seconds.store(within, new[1])
                largest.see(new[1])
            tops.store(block.place, PAIRS["top_of"](largest.found()))
        next_noise = stretch.noise(self._key)
        with stretch.blocks() as block:
            top = block.scale_in(tops, block.place)
            with block.elements() as (index, within):
                noises.store(within, noise := next_noise())
                low_codes.store(within, PAIRS["store_second"](seconds.load(within, lanes), top, noise))
        with stretch.blocks() as block:
            top, largest = block.scale_in(tops, block.place), block.largest()
            with block.elements() as (index, within):
                roots.store(within, root := PAIRS["root_of"](PAIRS["load_second"](low_codes.load(within, lanes), top)))
                ratios.store(within, ratio := PAIRS["ratio_of"](firsts.load(within, lanes), root))
                largest.see(ratio)
            scales.store(block.number, PAIRS["scale_of_pair"](tops.load(block.place, 1), largest.found()))
        with stretch.blocks() as block:
            scale = block.scale_in(scales)
            with block.elements() as (index, within):
                first, second, ratio, root = (each.load(within, lanes) for each in (firsts, seconds, ratios, roots))
                high_bits, stored = PAIRS["store_first"](first, ratio, root, scale)
                codes.store(index, low_codes.load(within, lanes) | high_bits)
                numbers = map(self._filled, self._numbers[-len(Step._fields) :])
                weights.store(within, PAIRS["settled"](weights.load(within, lanes), first, stored, second, *numbers, 0))
        with stretch.elements() as (index, within):
            self._store_weight(index, weights.load(within, lanes), noises.load(within, lanes))


def _unless_edited(master: Vector, weight: Vector, kind: int) -> Vector:
    """`master`, or the widened 16-bit weight where that is not its rounding."""
    return where(widened(_rounded(master, kind)) == weight, master, weight)


def _rounded(values: Vector, kind: int) -> Vector:
    """Rounds to 16 bits as torch does, ties to even. NaN is handled apart, since the carry could make it a number."""
    if kind == FP16:
        return values.cast("fptrunc", ir.HalfType())
    bits = as_bits(values)
    return where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
