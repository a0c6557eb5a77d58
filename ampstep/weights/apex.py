"""The masters under `apex.amp`, which makes them itself and gives them to the optimizer as its parameters."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ampstep.compat import apex
from ampstep.weights.masters import Master
from ampstep.weights.parameters import Slot
from ampstep.weights.saved_master import SavedMaster
from ampstep.weights.step_weights import StepWeights


class ApexMaster(Master):
    """Under apex the master is the truth, so neither an edit nor a load of the weight reaches it."""

    @property
    def follows_weight(self) -> bool:
        return False


class ApexWeights(StepWeights):
    def take_over(self) -> None:
        self.refresh()

    def before_load(self) -> None:
        pass

    def refresh(self, slots: Sequence[Slot] | None = None) -> bool:
        for slot in self._parameters.slots:
            if slot.master is None and slot.parameter is not slot.in_model:
                slot.master = ApexMaster(slot.in_model)
                slot.master.values = slot.parameter
        return False

    def masters_swapped_in(self, *_: Any, **__: Any) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    def _take_saved(self, slot: Slot, saved: SavedMaster | None) -> None:
        if saved is not None and saved.values is not None and slot.master is not None:
            slot.parameter.copy_(saved.values)

    def forget_casts(self) -> None:
        super().forget_casts()
        apex.forget_casts()
