"""A checkpoint's master, and the test of whether the model has the weight that was saved with it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ampstep.compat.torch_internals import local
from ampstep.storage import split
from ampstep.storage.checksum import checksum_of
from ampstep.weights.master import WHOLE, Master, with_edits


@dataclass(eq=False)
class SavedMaster:
    """This rank's part of one master, as a checkpoint has it."""

    values: Tensor | None
    """The whole master in fp32, or the low bits of a split one. A master of 16 bits has neither."""
    dtype: torch.dtype
    """The 16-bit dtype that the weight had."""
    checksum: int | None = None
    """The checksum of a split master's weight. A whole master needs none, since the weight is its rounding."""
    is_checked: bool = True
    """Whether the weight can be recognised. If not, the low bits go to whatever weight the model has."""
    was_found: bool = False
    """The model has had the saved weight."""
    last_seen: int | None = None
    """The checksum of the parameter, just after these values were written to it."""

    @staticmethod
    def of(master: Master) -> "SavedMaster":
        """What a checkpoint is to have for a master whose edits are up to date. It may share the master's memory."""
        waiting, weight = master.saved, local(master.weight).detach()
        if waiting is not None and not waiting.was_found and (waiting.is_checked or waiting.bits == WHOLE):
            return waiting
        if master.before_average is not None and master.is_averaged:
            weight = local(master.before_average)
        if master.swapped_out is not None:
            return SavedMaster(weight, master.dtype)
        if master.values is not None:
            values = local(master.values)
            return SavedMaster(with_edits(values, weight) if master.is_averaged else values, master.dtype)
        is_known = waiting is None or waiting.was_found
        return SavedMaster(master.low, master.dtype, checksum_of(weight) if is_known else None, is_known)

    @property
    def bits(self) -> int:
        return 16 if self.values is None else split.BITS_WITH.get(self.values.dtype, WHOLE)

    def restore(self, parameter: Tensor, master: Master | None) -> bool:
        """Gives the parameter these values if it has the saved weight. Returns whether they are needed no longer.

        After a change of dtype or storage they are kept. The weight may have been the saved one only by chance, as a
        norm layer's ones often are, and loading the model would then undo the conversion.
        """
        # The comparisons run on the host, so that a run which fits its device can also resume.
        weight = local(parameter).detach().cpu()
        if self.last_seen is not None and self.last_seen == checksum_of(weight):
            return False
        if self.values is not None and self.values.shape != weight.shape:
            return True
        is_split, has_dtype = self.bits != WHOLE, master is not None and master.dtype is self.dtype
        has_format = has_dtype and master is not None and is_split == bool(master.bits)
        is_found = self._is_saved_weight(weight)
        if not is_found and self.was_found:
            return True  # The weight has been edited since, and the model is the truth.
        if not is_found and self.is_checked:
            return False
        if self.values is None:
            return True
        if is_split and master is not None and master.values is None:
            if master.low is not None:
                split.copy_low_bits(master.low, self.values)
        else:
            values = self.values if is_found and not is_split else self._where_saved(weight)
            if master is None or master.swapped_out is not None:
                local(parameter).data.copy_(values)
            else:
                master.assign(values)
            if is_found:
                self.values = values
        if is_found and has_format:
            return True
        self.was_found, self.last_seen = is_found, checksum_of(local(parameter))
        return False

    def _is_saved_weight(self, weight: Tensor) -> bool:
        if self.values is None or self.bits != WHOLE:
            return self.checksum is not None and self.checksum == checksum_of(split.nearest_weights(weight))
        if torch.equal(self.values.to(weight.dtype), weight):  # This is the usual case, and a faster test.
            return True
        return bool(is_rounding(weight, self.values, self.dtype).all())

    def _where_saved(self, weight: Tensor) -> Tensor:
        """The saved master, but for the elements of `weight` that cannot have come from it."""
        assert self.values is not None
        if self.bits == WHOLE:
            return torch.where(is_rounding(weight, self.values, self.dtype), self.values, weight)
        rounded = weight.bfloat16()
        return torch.where(weight == rounded, split.joined(rounded, self.values), weight)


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
