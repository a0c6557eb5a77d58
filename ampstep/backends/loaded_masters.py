"""A checkpoint's masters, for as long as the model may yet be loaded."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ampstep.core.parameters import Slot
from ampstep.core.torch_internals import local

SavedMaster = tuple[Tensor, torch.dtype]
"""A checkpoint's master, and the 16-bit dtype that the model of that run had."""


class LoadedMasters:
    """Copies on the CPU of the masters that the slots cannot hold for now."""

    def __init__(self) -> None:
        self.converting: dict[Slot, SavedMaster] = {}
        """From a run in another precision. The model can load them only rounded."""
        self.displaced: dict[Slot, SavedMaster] = {}
        """Inside `fp32_weights()`, where the slots show what the model holds."""

    def displace(self, weights: Iterable[tuple[Slot, Tensor]], only_if_different: bool) -> None:
        for slot, weight in weights:
            master = local(slot.target).detach()
            if slot in self.displaced or slot in self.converting:
                continue
            if not (only_if_different and torch.equal(master.to(weight.dtype), local(weight))):
                self.displaced[slot] = master.to("cpu", copy=True), weight.dtype

    def undisplaced(self, slot: Slot, current: Tensor, weight: Tensor) -> Tensor:
        """`current`, but with the checkpoint's values where it only shows a `weight` that is not their rounding."""
        saved, weight = self.displaced[slot][0].to(current.device), local(weight)
        return torch.where((current == weight) & (saved.to(weight.dtype) != weight), saved, current)


def restore_precision(values: Tensor, saved: SavedMaster, weight_dtype: torch.dtype) -> None:
    """Gives each element that is a rounding of the saved master that master's value. Others were edited."""
    exact = saved[0].to(values.device)
    rounded = exact.to(saved[1])
    is_rounding = (values == rounded) | (values == rounded.to(weight_dtype)) | (values == exact.to(weight_dtype))
    values.copy_(torch.where(is_rounding, exact, values))
