"""The fp32 value behind a 16-bit weight, while steps train it. Every step on the weight holds the same `Master`."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING
from weakref import WeakSet

import torch
from torch import Tensor

from ampstep.compat.torch_internals import get_data, is_dtensor, local, set_data, spread_like, version
from ampstep.storage import split
from ampstep.tensors import offload
from ampstep.tensors.layout import Place, buffer_of, is_dense, is_plain, place_of, same_order
from ampstep.tensors.offload import Host
from ampstep.tensors.streams import wait_for_all_streams
from ampstep.weights.kept import ATTRIBUTE, Kept, held, keep
from ampstep.weights.saved_master import WHOLE, with_edits

if TYPE_CHECKING:
    from ampstep.weights.step_weights import StepWeights


class Master:
    """Is either whole, an fp32 tensor in `values`, or split by `Compact` into the bf16 weight and its `low` bits."""

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.dtype, self.kept = weight, weight.dtype, Kept()
        self.bits = self.wanted = WHOLE
        """The bits that the master has, and those that it is to have if its weight allows."""
        self.values: Tensor | None = None
        """The master in fp32. For a split master it is `None`, except while that is swapped in."""
        self.low: Tensor | None = None
        """The bits of a split master beyond those of the weight. A master of 16 bits has none."""
        self.alias: Tensor | None = None
        """For a split master: a second tensor on the weight's memory, on which hooks find the fp32 gradient."""
        self.host: Host | None = None
        """Where its values or low bits are to be allocated, if they are offloaded."""
        self.place: Place | None = None
        """Where in memory the weight was when the master was last fitted to it."""
        self.steps: WeakSet[StepWeights] = WeakSet()
        self.overlaps: WeakSet[Master] | None = None
        """If other parameters lie on the weight's memory: their masters and this one, whose `values` overlap too."""
        self.is_shared = False
        """Another step or parameter may reach this master, so a step must look at it before each update."""
        self.stashed_weight: Tensor | None = None
        """The 16-bit weight, while `values` is the parameter's `.data`."""
        self.before_average: Tensor | None = None
        """A copy of the weight, while `ema.applied()` has written an average over it."""
        self._backup: list[tuple[Tensor, Tensor]] | None = None
        self._versions: tuple[int, int] | None = None

        self._process = os.getpid()

    @staticmethod
    def of(weight: Tensor, step: StepWeights, bits: int | None, host: Host | None) -> Master:
        """The weight's master, which has yet to be fitted. The last step to ask for `bits` sets its format."""
        kept = keep(weight)
        if (master := kept.master()) is None:
            master = Master(weight)
            master.kept, kept.master, held[id(weight)] = kept, weakref.ref(master), kept
            master._unpark()
        master.wanted = master.bits if bits is None else bits
        master.host = host
        master.steps.add(step)
        if master.is_shared or len(master.steps) > 1:
            master.mark_shared()
        if master.stored is not None or kept.unrounded is not None or kept.saved is not None:
            step.has_news = True
        return master

    def _unpark(self) -> None:
        parked, self.kept.parked, weight = self.kept.parked, None, local(self.weight)
        if parked is not None and parked.shape == weight.shape:
            self.bits, self.place = split.BITS_WITH.get(parked.dtype, WHOLE), place_of(weight)._replace(address=-1)
            self.values, self.low = (None, parked) if self.is_split else (self._spread(parked), None)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """No step holds the master any more, so it leaves the device and waits with its weight."""
        # If the record has left `held`, it is garbage too, along with the weight. A forked child cannot use the GPU.
        if is_finalizing() or held.get(id(self.weight)) is not self.kept or os.getpid() != self._process:
            return
        del held[id(self.weight)]
        vars(self.weight)[ATTRIBUTE], self.kept.parked = self.kept, self.stored
        with suppress(RuntimeError):  # The host is out of memory, or the device has failed. The bits stay there.
            self.publish_edit()
            if (stored := self.stored) is not None:
                wait_for_all_streams([stored])
                self.kept.parked = stored.detach().cpu()

    def want_at_least(self, bits: int) -> None:
        self.wanted = WHOLE if WHOLE in (bits, self.wanted) else max(bits, self.wanted)

    def mark_shared(self) -> None:
        self.is_shared = True
        for step in list(self.steps):
            step.has_shared = True

    def tell_steps(self) -> None:
        """A load has left something in the weight's record, which each step must look at before it updates."""
        for step in list(self.steps):
            step.has_news = True

    @staticmethod
    def living() -> list[Master]:
        # This is a snapshot, since another thread may be building a step.
        records = (reference() for reference in held.valuerefs())
        return [master for kept in records if kept is not None and (master := kept.master()) is not None]

    @property
    def stored(self) -> Tensor | None:
        """This rank's fp32 values or low bits. There are none while the weight itself holds every bit."""
        if self.is_swapped_in:
            return None
        return self.low if self.values is None else local(self.values)

    @property
    def is_split(self) -> bool:
        return self.bits != WHOLE

    @property
    def is_swapped_in(self) -> bool:
        return self.stashed_weight is not None

    @property
    def neighbours(self) -> list[Master]:
        """The masters of the other parameters on the weight's memory."""
        return [each for each in self.overlaps or () if each is not self]

    # Fitting the master to a weight that is new, has moved or has been cast.

    @property
    def has_moved(self) -> bool:
        return self.place != place_of(local(self.weight))

    @property
    def is_misplaced(self) -> bool:
        return (stored := self.stored) is not None and not offload.is_placed(stored, self.host)

    def bits_to_have(self) -> int:
        """Only a dense bf16 weight with no neighbours can be split."""
        weight = local(self.weight)
        can_split = weight.dtype is torch.bfloat16 and is_plain(weight) and is_dense(weight) and not self.neighbours
        return self.wanted if can_split else WHOLE

    def fit(self) -> None:
        """Gives the master the weight's device and layout, and the bits that it is to have. It keeps the low bits."""
        weight, must_copy = local(self.weight), self.overlaps is not None
        if self.overlaps is not None:
            self.overlaps.discard(self)
            self.overlaps = None
        if bits := self.bits_to_have():
            self._become_split(bits)
            return
        known = self.known_values()
        fits = known.dtype is torch.float32 and known.device == weight.device and offload.is_placed(known, self.host)
        if must_copy or not (fits and (same_order(known, weight) or not is_dense(weight))):
            known = offload.empty_like(weight, torch.float32, self.host).copy_(known.detach())
        self.become_whole(known)

    def known_values(self) -> Tensor:
        """This rank's part of the master, or of the weight if the master is new or has another shape."""
        weight = local(self.weight).data
        if self.values is not None and local(self.values).shape == weight.shape:
            return local(self.values)
        if self.low is None or weight.dtype is not torch.bfloat16 or self.low.shape != weight.shape:
            return weight
        values = split.joined(weight, self.low)
        weight.copy_(values)  # A split master rounds ties in its own way, which a whole one would take for edits.
        return values

    def become_whole(self, values: Tensor) -> None:
        if self.values is None or local(self.values) is not values:
            self.values, self._versions = self._spread(values), None
        self.bits, self.low, self.alias = WHOLE, None, None
        self.place, self.dtype = place_of(local(self.weight)), self.weight.dtype

    def _become_split(self, bits: int) -> None:
        weight, old_low, old_values = local(self.weight).data, self.low, self.values
        if bits == 16:
            self.low = None
        elif old_low is None or (bits, old_low.device) != (self.bits, weight.device) or not same_order(old_low, weight):
            self.low = offload.empty_like(weight, split.LOW_DTYPES[bits], self.host).zero_()
            if old_low is not None and old_low.shape == weight.shape:
                split.copy_low_bits(self.low, old_low)
        else:
            self.low = offload.placed(old_low, self.host)
        self.bits, self.values, self._versions, self.alias = bits, None, None, self._new_alias()
        self.place, self.dtype = place_of(weight), weight.dtype
        if old_values is not None and local(old_values).shape == weight.shape:
            self.assign(with_edits(local(old_values).to(weight.device), weight))

    def _new_alias(self) -> Tensor:
        alias = self._spread(local(self.weight).detach())
        if hasattr(alias, "grad_dtype"):
            alias.grad_dtype = None
        return alias

    def _spread(self, shard: Tensor) -> Tensor:
        return spread_like(shard, self.weight) if is_dtensor(self.weight) else shard

    # Writing. It goes through `.data`, since it may follow a backward pass that has kept its graph.

    def assign(self, values: Tensor) -> None:
        """Sets this rank's part of the master, and rounds the weight from it. The master must not be swapped in."""
        weight = local(self.weight).data
        if self.values is None:
            split.SplitMasters([weight], [] if self.low is None else [self.low]).store_whole([values])
        else:
            weight.copy_(local(self.values).data.copy_(values))

    def take_low_bits(self, values: Tensor) -> None:
        """As `assign`, for values that the weight is a rounding of. It stays as it is, whichever way its ties went."""
        weight = local(self.weight).data
        if self.values is not None:
            local(self.values).data.copy_(with_edits(values.to(weight.device), weight))
        elif self.low is not None:
            split.store_remainder(weight, self.low, values)

    def clear(self) -> None:
        """Frees the master, because its weight has been cast. It can be fitted again."""
        self.bits, self.values, self.low, self.alias, self.place, self._versions = WHOLE, None, None, None, None, None

    def drop_low_bits(self) -> None:
        if self.values is not None and not self.is_swapped_in:
            local(self.values).data.copy_(local(self.weight).data)
        elif self.low is not None:
            self.low.zero_()

    # Edits. User code may edit the weight, and also a master that it has been given.

    def hand_out(self) -> None:
        """User code is about to get the master. From now on, its edits are noticed by their version counters."""
        if self.alias is not None and self.values is None and place_of(local(self.alias)) != self.place:
            set_data(self.alias, self._new_alias())  # Someone has assigned to its `.data`. It may have a `.grad`.
        if not self.is_split:
            self._remember_versions()

    def note_own_write(self) -> None:
        if self._versions is not None:
            self._remember_versions()

    def _remember_versions(self) -> None:
        self._versions = None if self.values is None else (version(self.values), version(self.weight))

    @property
    def was_edited(self) -> bool:
        """Whether user code has written to the master. If it has written to the weight too, the weight wins."""
        if self._versions is None or self.values is None or self.is_swapped_in:
            return False
        return version(self.values) != self._versions[0] and version(self.weight) == self._versions[1]

    def publish_edit(self) -> None:
        if self.was_edited and not self.is_averaged and self.stored is not None:
            self.assign(self.stored)
            self.note_own_write()

    @property
    def follows_weight(self) -> bool:
        """Whether a difference between the weight and the rounded master counts as an edit of the weight."""
        masters = (self,) if self.overlaps is None else self.overlaps
        return not self.is_split and not any(each.is_swapped_in or each.is_averaged for each in masters)

    # Swapping the master in as the parameter's `.data`.

    def swap_in(self) -> None:
        assert self.values is not None
        self.weight.grad, self.stashed_weight = None, get_data(self.weight)
        set_data(self.weight, self.values)

    def swap_out(self) -> None:
        """The parameter gets its 16-bit tensor back, still with the values that it had before."""
        assert self.stashed_weight is not None
        self.weight.grad = None
        set_data(self.weight, self.stashed_weight)
        self.stashed_weight = None

    @property
    def was_replaced(self) -> bool:
        """Whether code has assigned to `.data` while the master was swapped in, as SAM does."""
        if not self.is_swapped_in or self.values is None:
            return False
        shown, values = local(self.weight), local(self.values)
        return shown.data_ptr() != values.data_ptr() or buffer_of(shown) != buffer_of(values)

    # An average in place of the weight.

    @property
    def is_averaged(self) -> bool:
        """Whether the weight holds an average that must not reach the master. After `back_up`, it may."""
        return self.before_average is not None and self._backup is None

    def back_up(self) -> None:
        """Copies the master, so that another step may train the averaged weight. `end_average` restores the copy."""
        if self.is_averaged:
            self._backup = [(local(each), local(each).clone()) for each in (self.values, self.low) if each is not None]

    def end_average(self) -> None:
        for tensor, copy in self._backup or ():
            tensor.data.copy_(copy)
        self.before_average = self._backup = None
