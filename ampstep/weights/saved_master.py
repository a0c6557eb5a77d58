"""A checkpoint's master, and the test of whether the model has the weight that was saved with it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ampstep.compat.torch_internals import local
from ampstep.storage import split
from ampstep.storage.checksum import checksum_of

if TYPE_CHECKING:
    from ampstep.weights.masters import Master

WHOLE = 0
"""The `bits` of a master that is an fp32 tensor of its own."""


@dataclass(eq=False)
class SavedMaster:
    """This rank's part of one master, as a checkpoint has it."""

    values: Tensor | None
    """The whole master in fp32, or the low bits of a split one. A master of 16 bits has neither."""
    dtype: torch.dtype
    """The 16-bit dtype that the weight had."""
    checksum: int | None = None
    """The checksum of a split master's weight. A whole master needs none, since the weight is its rounding."""
    is_recognisable: bool = True
    """Whether the saved weight can be told from others. If not, the low bits go to any weight."""
    was_found: bool = False
    """The model has had the saved weight."""
    last_seen: int | None = None
    """The checksum of the parameter, just after these values were written to it."""

    @staticmethod
    def of(master: Master) -> SavedMaster:
        """What a checkpoint is to have for a master whose edits are up to date. It may share the master's memory."""
        waiting, weight = master.kept.saved, local(master.weight).detach()
        is_waiting = waiting is not None and not waiting.was_found
        if waiting is not None and is_waiting and (waiting.is_recognisable or waiting.bits == WHOLE):
            return waiting  # The model has not been loaded yet, so the master that was loaded is passed on.
        if master.before_average is not None and master.is_averaged:
            weight = local(master.before_average)
        if master.is_swapped_in:
            return SavedMaster(weight, master.dtype)  # The user may have assigned other values to its `.data`.
        if master.values is not None:
            values = local(master.values)
            return SavedMaster(with_edits(values, weight) if master.is_averaged else values, master.dtype)
        if is_waiting:
            return SavedMaster(master.low, master.dtype, is_recognisable=False)  # It may yet get another weight.
        return SavedMaster(master.low, master.dtype, checksum_of(weight))

    @property
    def bits(self) -> int:
        return 16 if self.values is None else split.BITS_WITH.get(self.values.dtype, WHOLE)

    def restore(self, parameter: Tensor, master: Master | None) -> SavedMaster | None:
        """Restores the master if the parameter has the saved weight. Returns `self` if it must be tried again later."""
        # The comparisons run on the host, so that a run which fits its device can also resume.
        weight = local(parameter).detach().cpu()
        if self.last_seen is not None and self.last_seen == checksum_of(weight):
            return self  # Nothing has changed since the last call.
        if self.values is not None and self.values.shape != weight.shape:
            return None  # The parameter has been resized.
        is_found = self.recognises(weight)
        if not is_found and self.was_found:
            return None  # The weight has been edited since it was restored, and the edit wins.
        if not is_found and self.is_recognisable:
            return self  # The model has not been loaded yet.
        if self.values is None:
            return None  # A master of 16 bits has nothing to restore.
        was_split = self.bits != WHOLE or self.checksum is not None
        is_same_dtype = is_found and master is not None and master.dtype is self.dtype
        is_same_form = is_same_dtype and master is not None and master.is_split == was_split
        before = checksum_of(weight) if is_same_dtype and not is_same_form else None
        self._write(parameter, master, weight, is_found)
        if is_same_form or before == (after := checksum_of(local(parameter))):
            return None
        # A weight can match by chance, as LayerNorm's do at 1.0. After a change of dtype or storage, loading the model
        # would then overwrite what has just been written, so it must be possible to write that again.
        self.was_found, self.last_seen = is_found, after
        return self

    def _write(self, parameter: Tensor, master: Master | None, weight: Tensor, is_found: bool) -> None:
        assert self.values is not None
        if self.bits != WHOLE and master is not None and master.values is None:
            if master.low is not None:
                split.copy_low_bits(master.low, self.values)
            return
        values = self.values if is_found and self.bits == WHOLE else self.joined_with(weight)
        if master is None or master.is_swapped_in:
            local(parameter).data.copy_(values)
        else:
            master.assign(values)
        if is_found:
            self.values = values  # Low bits would not fit the weight again, since its ties may just have moved.

    def put_back_ties(self, weight: Tensor) -> None:
        """Making a split master whole moves the weights at ties. This undoes it, so that they pass their checksum."""
        was_split = self.was_found and self.checksum is not None and weight.dtype is self.dtype
        if was_split and self.bits == WHOLE and self.values is not None and self.last_seen == checksum_of(weight):
            weight.copy_(split.nearest_weights(self.values))

    def recognises(self, weight: Tensor) -> bool:
        if self.values is not None and self.values.shape != weight.shape:
            return False
        if self.values is None or self.bits != WHOLE:
            return self.checksum is not None and self.checksum == checksum_of(split.nearest_weights(weight))
        if torch.equal(self.values.to(weight.dtype), weight):  # This is the usual case, and a faster test.
            return True
        return bool(is_rounding(weight, self.values, self.dtype).all())

    def joined_with(self, weight: Tensor) -> Tensor:
        """The saved master, but for the elements of `weight` that cannot have come from it."""
        if self.values is None:
            return weight.float()
        if self.bits == WHOLE:
            return torch.where(is_rounding(weight, self.values, self.dtype), self.values, weight)
        rounded = weight.bfloat16()
        return torch.where(weight == rounded, split.joined(rounded, self.values), weight)


def with_edits(values: Tensor, weight: Tensor) -> Tensor:
    """A master's `values`, but with the weight's value wherever that is not their rounding."""
    return torch.where(values.to(weight.dtype) == weight, values, weight)


def is_rounding(weight: Tensor, master: Tensor, dtype: torch.dtype) -> Tensor:
    """For each element of `weight`, whether a model of any precision could have loaded it for that whole master.

    `dtype` is the 16-bit dtype of the run that saved the master.
    """
    roundings = [master, master.to(dtype)]
    if dtype is torch.bfloat16:
        roundings.append(split.nearest_weights(master))
    found = weight.isnan() & master.isnan()
    for rounding in roundings:
        found |= weight == rounding.to(weight.dtype)
    return found
