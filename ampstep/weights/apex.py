"""The masters under `apex.amp`, which keeps its own."""

from collections.abc import Sequence

from torch import Tensor

from ampstep.compat import apex
from ampstep.weights.model_weights import ModelWeights
from ampstep.weights.parameters import Slot


class ApexWeights(ModelWeights):
    """The masters are apex's own, and are the optimizer's parameters. An edit of a weight does not reach them."""

    def refresh(self, slots: Sequence[Slot] | None = None) -> bool:
        return False

    def master_of(self, slot: Slot) -> Tensor | None:
        return None if slot.parameter is slot.source else slot.parameter

    def weight_of(self, slot: Slot) -> Tensor:
        return slot.source

    def forget_casts(self) -> None:
        super().forget_casts()
        apex.forget_casts()
