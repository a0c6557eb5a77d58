"""The salt, a number that makes the rounding noise of one step differ from that of the steps before it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from ampstep.compat.torch_internals import local
from ampstep.storage.checksum import checksum_terms
from ampstep.tensors.tables import Table
from ampstep.tensors.transfers import joined, read

if TYPE_CHECKING:
    from ampstep.weights.parameters import ParameterSet, Slot

SALTS = range(2**32)

_ATTRIBUTE = "_ampstep_last_salt"
# The ranks agree by taking maxima. With a single hash, a rank whose shard never changes could win every time.
_HASHES = 64


class Salt:
    """Holds the salt, which is settled at a compact step's first update unless a checkpoint brings it."""

    def __init__(self, parameters: ParameterSet) -> None:
        self._parameters = parameters
        self.is_needed = bool(parameters.storages)
        self.value: int | None = None
        self.previous: int = max(vars(optimizer).get(_ATTRIBUTE, 0) for optimizer in parameters.optimizers)
        """The salt of the last step on these optimizers. It tells steps apart when no weight or count has changed."""

    @property
    def is_due(self) -> bool:
        return self.value is None and self.is_needed

    def seed_after(self, updates: int) -> int:
        """The seed of the next update's rounding noise."""
        return (self.value or 0) + updates

    def seed_for_sums(self, updates: int) -> int:
        """The seed for a window's sums. The first window comes before the salt, and takes that of the step before."""
        return (self.previous if self.value is None else self.value) + updates

    def settle(self, slots: Sequence[Slot], largest: Callable[[Sequence[float]], list[float]] | None) -> None:
        """Derives the salt from the first update's slots. It waits for the device once; `largest` is a collective."""
        terms = checksum_terms(slots) + self._step_count_terms(slots)
        checksum = sum(read(*terms)) if terms else 0
        # Each hash has 24 bits, so that ranks without fp64 can exchange it too.
        hashes = (_hashed([self.previous, checksum], _HASHES) >> 8).tolist()
        agreed = hashes if largest is None else largest(hashes)
        self.restore(int(_hashed(agreed, 1)[0]), self.previous)

    def restore(self, value: int | None, previous: int) -> None:
        self.value, self.previous = value, previous
        for optimizer in self._parameters.storages:
            vars(optimizer)[_ATTRIBUTE] = previous if value is None else value

    def _step_count_terms(self, slots: Sequence[Slot]) -> list[Tensor]:
        found = (self._parameters.state_of(slot).get("step") for slot in slots if slot.storage is not None)
        counts = [local(count).detach().reshape(-1) for count in found if isinstance(count, Tensor)]
        return [joined(counts).long().sum().view(1)] if counts else []


def _hashed(numbers: Sequence[float], count: int) -> Table:
    text = " ".join(str(int(number)) for number in numbers)
    return np.frombuffer(hashlib.shake_128(text.encode()).digest(4 * count), "<u4").astype(np.int64)
