"""The masters under `apex.amp`, which makes them itself and gives them to the optimizer as its parameters."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ampstep.compat import apex
from ampstep.weights.master import Master
from ampstep.weights.model_weights import ModelWeights
from ampstep.weights.parameters import Slot
from ampstep.weights.saved_master import SavedMaster


class ApexMaster(Master):
    """Under apex the master is the truth, so neither an edit nor a load of the weight reaches it."""

    @property
    def follows_weight(self) -> bool:
        return False

    def drop_low_bits(self) -> None:
        pass


class ApexWeights(ModelWeights):
    def refresh(self, slots: Sequence[Slot] | None = None) -> bool:
        for slot in self._parameters.slots:
            if slot.master is None and slot.parameter is not slot.source:
                slot.master = ApexMaster(slot.source)
                slot.master.values = slot.parameter
        return False

    def masters_swapped_in(self, *_: Any, **__: Any) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    def _take_saved(self, saved: Mapping[Slot, SavedMaster | None]) -> None:
        for slot, each in saved.items():
            if each is not None and each.values is not None and slot.master is not None:
                slot.master.is_resuming = True
                slot.parameter.copy_(each.values)

    def forget_casts(self) -> None:
        super().forget_casts()
        apex.forget_casts()
