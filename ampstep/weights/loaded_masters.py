"""A checkpoint's masters, for as long as the model may yet be loaded."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from ampstep.compat.torch_internals import local
from ampstep.weights import split_masters
from ampstep.weights.parameters import Slot
from ampstep.weights.split_masters import Ties

SavedMaster = tuple[Tensor, torch.dtype]
"""A checkpoint's master or only its low bits, and the 16-bit dtype that the model of that run had."""


class LoadedMasters:
    """Copies on the CPU of the masters that the slots cannot hold for now."""

    # What an earlier release's pickle lacks.
    ties: Mapping[Slot, Ties] = {}
    """Of whole masters that were split."""
    low_bits: Mapping[Slot, Tensor] = {}
    """Of split masters that are whole here. They need the weights."""
    bare: Sequence[Slot] = ()
    """Those that the checkpoint has no low bits for. Their masters are whatever the model is loaded with."""
    into_masters = False
    """The model has been loaded inside the `fp32_weights()` that is open."""

    def __init__(self) -> None:
        self.converting: dict[Slot, SavedMaster] = {}
        """From a run in another precision. The model can load them only rounded."""
        self.displaced: dict[Slot, SavedMaster] = {}
        """Inside `fp32_weights()`, where the slots show what the model holds."""

    def take(self, slot: Slot, saved: SavedMaster, master: Tensor | None, weight_dtype: torch.dtype) -> bool:
        """Gives the slot, whose whole `master` this is, a checkpoint's. False if that must wait for the model."""
        values, dtype = saved
        if slot.split_bits and dtype is torch.bfloat16:
            if not values.is_floating_point():
                if slot.low is not None:
                    split_masters.copy_low_bits(slot.low, values)
            elif ties := split_masters.take_low_bits(slot, values):
                self.ties = {**self.ties, slot: ties}
        elif not values.is_floating_point():
            self.low_bits = {**self.low_bits, slot: values.to("cpu", copy=True)}
            return False
        elif master is not None and dtype is weight_dtype:
            local(master).copy_(values)
        else:
            self.converting[slot] = values.to("cpu", copy=True), dtype
            return False
        return True

    @property
    def waiting(self) -> list[Slot]:
        return [*self.converting, *self.low_bits]

    def bring_to_model(self, lent: Mapping[Slot, Tensor]) -> None:
        """Gives the weights that the model has now what is waiting for them. `lent`: those that are set aside."""
        for slot, ties in self.ties.items():
            ties.settle(slot)
        for slot in self.waiting:
            # Through .data: the last call comes after a backward pass that may have kept its graph.
            weight = local(slot.parameter).data
            if slot.split_bits:
                with split_masters.whole([slot]):
                    self._restore(slot, local(slot.target).copy_(weight), weight.dtype)
                    split_masters.store([slot])
            else:
                target = weight if slot in lent else local(slot.target).data
                self._restore(slot, target, lent.get(slot, weight).dtype)
                weight.copy_(target)

    def _restore(self, slot: Slot, values: Tensor, weight_dtype: torch.dtype) -> None:
        if slot in self.converting:
            restore_precision(values, self.converting[slot], weight_dtype)
        else:
            _join(values, self.low_bits[slot], slot.parameter.dtype)

    def displace(self, weights: Iterable[tuple[Slot, Tensor]], only_if_different: bool) -> None:
        for slot, weight in weights:
            master = local(slot.target).detach()
            if slot in self.displaced or slot in self.converting or slot in self.low_bits or slot.master_bits:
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


def _join(values: Tensor, low_bits: Tensor, dtype_in_model: torch.dtype) -> None:
    """Gives the elements that are bf16 values their low bits."""
    weights = values.bfloat16()
    joined = split_masters.joined(weights, low_bits)
    takes = (values == weights) & (values != joined)
    if (values.dtype, dtype_in_model) == (torch.float32, torch.bfloat16):
        # A halfway master that was joined to an earlier weight may happen to round to the one that was loaded since,
        # and then only the rest of the tensor shows the load.
        takes |= takes.any() & _is_halfway(values) & _is_halfway(joined)
    values.copy_(torch.where(takes, joined, values))


def _is_halfway(values: Tensor) -> Tensor:
    return values.view(torch.int32) & 0xFFFF == 0x8000
