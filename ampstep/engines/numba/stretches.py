"""Working through a chunk a few blocks at a time, in stages that pass their results on through the stack.

One long loop would need more registers than a CPU has, and would wait at the end of each block for its scale. Short
loops over several blocks do neither.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ampstep.engines.numba.elements import FORMATS, LANES, as_bits
from ampstep.engines.numba.vectors import F32, I32, I64, Array, Variable, Vector
from ampstep.storage.formats import BLOCK, MAGNITUDE, NOISE_STRIDE

BLOCKS = 4
"""The blocks of a stretch. What its stages pass on stays in the first cache."""


class Stretch:
    """`count` elements from `start`: whole blocks in vectors, or with `lanes` of 1 a part of one block."""

    def __init__(self, builder: Any, start: Any, count: Any, lanes: int) -> None:
        self._builder, self._start, self._count, self.lanes = builder, start, count, lanes

    def room(self, element_type: Any = F32) -> Array:
        """A place for a number of each element, which is indexed by `within`."""
        return Array.on_stack(self._builder, element_type, BLOCKS * BLOCK)

    def filled(self, scalar: Any) -> Vector:
        return Vector.filled(self._builder, scalar, self.lanes)

    @contextmanager
    def elements(self) -> Iterator[tuple[Any, Any]]:
        """A loop that gives an element's index in the tensor, and `within` the stretch."""
        with cgutils.for_range_slice(self._builder, I64(0), self._count, I64(self.lanes)) as (within, _):
            yield self._builder.add(self._start, within), within

    @contextmanager
    def blocks(self) -> Iterator["Block"]:
        with cgutils.for_range_slice(self._builder, I64(0), self._count, I64(BLOCK)) as (offset, _):
            yield Block(self, self._builder, self._start, offset, self._count if self.lanes == 1 else I64(BLOCK))

    def noise(self, key: Any) -> Callable[[], Vector]:
        """A function for one loop over all elements to call at each turn, which gives their rounding noise."""
        builder = self._builder
        order = Vector(builder, ir.VectorType(I32, self.lanes)(list(range(self.lanes))))
        first = self.filled(builder.trunc(self._start, I32))
        keys = Variable(self.filled(builder.trunc(key, I32)) + (first + order) * NOISE_STRIDE)

        def next_noise() -> Vector:
            now = keys.get()
            keys.set(now + _wrapped(self.lanes * NOISE_STRIDE))
            noise: Vector = FORMATS["random_bits"](now, 0)
            return noise

        return next_noise


class Block:
    """One turn of a loop over the blocks of a stretch."""

    def __init__(self, stretch: Stretch, builder: Any, start: Any, offset: Any, count: Any) -> None:
        self._stretch, self._builder, self._offset, self._count = stretch, builder, offset, count
        self.start = builder.add(start, offset)
        self.number, self.place = (builder.ashr(each, I64(BLOCK.bit_length() - 1)) for each in (self.start, offset))
        """The block's index in the tensor, and in the stretch."""

    @contextmanager
    def elements(self) -> Iterator[tuple[Any, Any]]:
        builder = self._builder
        with cgutils.for_range_slice(builder, I64(0), self._count, I64(self._stretch.lanes)) as (turn, _):
            yield builder.add(self.start, turn), builder.add(self._offset, turn)

    def scale_in(self, scales: Array, index: Any = None) -> Vector:
        return self._stretch.filled(scales.load(self.number if index is None else index, 1).first())

    def largest(self) -> "Largest":
        return Largest(self._stretch.filled(I32(0)))


class Largest(Variable):
    """The bits of the largest magnitude that a block has shown it."""

    def see(self, values: Vector) -> None:
        self.set(self.get().call("smax", as_bits(values) & MAGNITUDE if values.is_float else values))

    def found(self) -> Vector:
        """A vector of one lane."""
        return Vector.filled(self._builder, self.get().largest().first(), 1)


def in_stretches(builder: Any, first: Any, count: Any, emit: Callable[[Stretch], None], is_tail: bool) -> None:
    """Emits the stretches of a chunk's whole blocks, or with `is_tail` the one of what is left after those."""
    rest, end = builder.add(first, builder.and_(count, I64(-BLOCK))), builder.add(first, count)
    if is_tail:
        with builder.if_then(builder.icmp_signed("<", rest, end)):
            emit(Stretch(builder, rest, builder.sub(end, rest), 1))
        return
    with cgutils.for_range_slice(builder, first, rest, longest := I64(BLOCKS * BLOCK)) as (start, _):
        left = builder.sub(rest, start)
        emit(Stretch(builder, start, builder.select(builder.icmp_signed("<", left, longest), left, longest), LANES))


def _wrapped(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31
