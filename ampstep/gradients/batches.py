"""Summing large gradients in a bounded number of batches, so that a full set of them is never alive twice."""

from collections.abc import Sequence

from ampstep.weights.parameters import Slot

LARGE = 2**14
"""A gradient with this many elements is summed during the backward pass. A smaller one is not worth a hook's time."""
# Large gradients are summed in about this many batches at most, so that launches do not grow with their number.
_BATCHES = 64


class Batches:
    """Groups `slots`, in whatever order they come, into batches that each hold a fixed share of their elements."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._limit = sum(slot.source.numel() for slot in slots) // _BATCHES
        self._size = 0
        self._waiting: list[Slot] = []

    def add(self, slot: Slot) -> list[Slot]:
        """Returns the batch if `slot` has filled it, and otherwise an empty list."""
        self._waiting.append(slot)
        self._size += slot.source.numel()
        if self._size < self._limit:
            return []
        batch, self._waiting, self._size = self._waiting, [], 0
        return batch
