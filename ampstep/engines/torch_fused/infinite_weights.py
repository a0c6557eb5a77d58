"""Finding the weights that hold an infinity, as a mask or a forbidden transition does.

torch's fused AdamW for CUDA decays by `w - lr · decay · w`, which makes NaN of those. They are decayed apart.
"""

import math
from collections.abc import Sequence

import torch

from ampstep.compat.torch_internals import local
from ampstep.tensors import multi_tensor
from ampstep.tensors.tables import KINDS
from ampstep.tensors.transfers import Download
from ampstep.weights.parameters import Slot


class InfiniteWeights:
    """Checks each weight before its first update and after a load. The answer arrives with the update's own read."""

    def __init__(self) -> None:
        self._seen: set[Slot] = set()
        self._found: set[Slot] = set()
        self._under_way: list[tuple[list[Slot], Download]] = []

    def look_at(self, slots: Sequence[Slot]) -> None:
        if self._seen.issuperset(slots):
            return
        new = [slot for slot in slots if slot not in self._seen]
        self._seen.update(new)
        weights = {slot: local(slot.parameter).detach() for slot in new}
        weights = {
            slot: weight
            for slot, weight in weights.items()
            if weight.is_cuda and weight.numel() and weight.dtype in KINDS and type(weight) is torch.Tensor
        }
        if len({weight.device for weight in weights.values()}) == 1:
            peaks = torch.stack(list(multi_tensor.norms(list(weights.values()), math.inf, torch.float32)))
            self._under_way.append((list(weights), Download(peaks)))

    def found(self) -> set[Slot]:
        while self._under_way:
            slots, peaks = self._under_way.pop()
            self._found.update(
                slot for slot, peak in zip(slots, peaks.collect(), strict=True) if not math.isfinite(peak)
            )
        return self._found
