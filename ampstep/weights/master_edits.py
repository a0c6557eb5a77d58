"""Noticing that user code has edited a master."""

from collections.abc import Iterable

from torch import Tensor

from ampstep.compat.torch_internals import version
from ampstep.weights.parameters import Slot


class MasterWatcher:
    """Remembers the version counters of masters that user code may hold, and of their weights."""

    def __init__(self) -> None:
        self.active = False
        self._seen: dict[Slot, tuple[Tensor, int, int]] = {}

    def watch(self, slots: Iterable[Slot]) -> None:
        """From now on. What was written before does not count as an edit."""
        self.active = True
        self._seen = {slot: (slot.target, version(slot.target), version(slot.parameter)) for slot in slots}

    def edited(self) -> list[Slot]:
        """If both a master and its weight were edited, the model is the truth."""
        return [
            slot
            for slot, (master, its_version, weights_version) in self._seen.items()
            if slot.master is master and version(master) != its_version and version(slot.parameter) == weights_version
        ]
