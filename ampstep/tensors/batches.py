"""Dividing a list of tensors into batches of bounded size, which is how all work keeps its temporaries small."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

LARGE = 2**14
"""A gradient with this many elements is summed during the backward pass. A smaller one is not worth a hook's time."""
SHARES = 64
"""Batches whose launches are not to grow with the model each hold this many times less than all of it."""


class Piece(NamedTuple):
    """A stretch of one tensor of a list, in the order of memory."""

    tensor: int
    start: int
    size: int


def batches(
    sizes: Iterable[int], capacity: int, *, cuts: bool = False, multiple: int = 1, overfills: bool = False
) -> Iterator[list[Piece]]:
    """Covers tensors of these sizes with batches of at most `capacity` elements. Each takes a `multiple` of room.

    A longer tensor is a batch by itself, or with `cuts` each stretch of it is one. With `overfills`, a batch takes
    tensors until it is full, so that there are no more batches than the elements call for.
    """
    waiting: list[Piece] = []
    free = capacity
    for index, size in enumerate(sizes):
        if size > capacity:
            length = capacity if cuts else size
            yield from ([Piece(index, start, min(length, size - start))] for start in range(0, size, length))
            continue
        if waiting and (free <= 0 if overfills else size > free):
            yield waiting
            waiting, free = [], capacity
        waiting.append(Piece(index, 0, size))
        free -= -(-size // multiple) * multiple
    if waiting:
        yield waiting
