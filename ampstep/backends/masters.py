"""fp32 masters for 16-bit parameters.

The optimizer keeps the user's parameters in its groups and as the keys of its state. A master stands in as a
parameter's `.data` only while the optimizer works.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adagrad, Optimizer

from ampstep.core import precision, torch_internals
from ampstep.core.gradients import dtypes_of
from ampstep.core.layout import is_dense, same_order
from ampstep.core.log import Log
from ampstep.core.optimizers import state_holders
from ampstep.core.parameters import ParameterSet, Slot
from ampstep.core.precision import HALF_DTYPES
from ampstep.core.torch_internals import local, version
from ampstep.core.weak_hook import WeakHook, remove_with
from ampstep.engines.base import Merge
from ampstep.engines.selection import Engines


class Masters:
    def __init__(self, parameters: ParameterSet, engines: Engines, mode: str, log: Log) -> None:
        self._parameters, self._engines, self._mode, self._log = parameters, engines, mode, log
        self._lent: dict[Slot, Tensor] = {}
        self._watched: dict[Slot, tuple[int, int]] = {}
        self._handed_out = False
        self.ever_needed = False
        """False in a run without 16-bit parameters, which then pays nothing for masters."""
        self._incoming: dict[str, Any] = {}
        self.weights_are_foreign = False
        """The model may hold other weights than the run's for now, so differences are not edits."""
        self._holders = [holder for optimizer in parameters.optimizers for holder in state_holders(optimizer)]
        if precision.compute_dtype(mode) is not None:
            for holder in self._holders:
                remove_with(self, holder.register_load_state_dict_pre_hook(WeakHook(self._before_load)))
                remove_with(self, holder.register_load_state_dict_post_hook(WeakHook(self._after_load), prepend=True))
        self.refresh_all()

    def slots(self) -> list[Slot]:
        return [slot for slot in self._parameters.slots if slot.master is not None] if self.ever_needed else []

    def refresh_all(self) -> None:
        self.refresh([s for s in self._parameters.slots if s.parameter.requires_grad or s.master is not None])

    def refresh(self, slots: Sequence[Slot]) -> bool:
        """Gives each 16-bit parameter among `slots` a master of its shape and layout, and fp32 optimizer state."""
        if self._mode == "apex" or self._lent:
            return False
        replaced = False
        self.ever_needed = self.ever_needed or not HALF_DTYPES.isdisjoint(dtypes_of(self._parameters.tensors))
        for slot in slots if self.ever_needed else ():
            if slot.source.dtype in HALF_DTYPES:
                precision.check_dtype(self._mode, slot.name, slot.source.dtype)
            weight, master = slot.parameter, slot.master
            if weight.dtype not in HALF_DTYPES:
                slot.master = None
            elif master is None or master.shape != weight.shape:
                slot.master = weight.detach().float()
            elif master.device != weight.device or (is_dense(local(weight)) and not same_order(master, weight)):
                slot.master = torch.empty_like(weight, dtype=torch.float32).copy_(master)
            if slot.master is not master:
                self._watched.pop(slot, None)  # The new tensor's version says nothing about edits.
                replaced = True
            if slot.master is not None:
                self._widen_state(slot)
        return replaced

    def _widen_state(self, slot: Slot) -> None:
        for holder in self._holders:
            state = holder.state.get(slot.parameter, {})
            for key, value in state.items():
                if not (isinstance(value, Tensor) and value.dtype is slot.parameter.dtype):
                    continue
                state[key] = value.float()
                if float(state.get("step", 1)) != 0:
                    self._log.warn_once(
                        "rounded state",
                        f"The optimizer's state for {slot.name} was {value.dtype}, and is fp32 from now on. If it came "
                        "from optimizer.load_state_dict(), torch has rounded it: load it after building the step, or "
                        "before casting the model.",
                    )
                elif isinstance(holder, Adagrad):  # Its constructor made the sums, and rounded their first value.
                    state[key].fill_(holder.defaults["initial_accumulator_value"])

    def reconcile(self) -> None:
        """Carries edits of the weights over to the masters, and edits of the masters over to the weights."""
        if self._lent:
            return
        self.publish_edits()
        self.refresh_all()
        if not self.weights_are_foreign:
            self._adopt_edits(self.slots())

    def _adopt_edits(self, slots: Sequence[Slot]) -> None:
        with torch.no_grad():
            self._engines.merge(Merge.EDITS, [local(s.target) for s in slots], [local(s.parameter) for s in slots])
        self.note_own_writes()

    def watch(self) -> None:
        """User code is about to get hold of the masters, and may edit them."""
        self._handed_out = True
        self._watched = {slot: (version(slot.target), version(slot.parameter)) for slot in self.slots()}

    def note_own_writes(self) -> None:
        if self._handed_out:
            self.watch()

    def publish_edits(self) -> None:
        """If both a master and its weight were edited, the model is the truth."""
        if self._watched and not self._lent:
            edited = [
                slot
                for slot, (master, weight) in self._watched.items()
                if slot.master is not None and version(slot.master) != master and version(slot.parameter) == weight
            ]
            if edited:
                self._copy_back(edited)

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Inside, each parameter's `.data` is its master. What is done to it there reaches the weight at the end."""
        if self._lent:
            yield
            return
        self.publish_edits()
        self.refresh_all()
        self._adopt_edits(self.slots())
        try:
            self.lend()
            yield
        finally:
            self.take_back()

    def lend(self) -> None:
        for slot in self.slots():
            slot.parameter.grad = None
            self._lent[slot] = torch_internals.get_data(slot.parameter)
            torch_internals.set_data(slot.parameter, slot.target)

    def take_back(self) -> None:
        slots = list(self._lent)
        for slot in slots:
            slot.parameter.grad = None
            # SAM and others assign to `.data` rather than write into it.
            if local(slot.parameter).data_ptr() != local(slot.target).data_ptr():
                slot.target.copy_(slot.parameter.detach())
            torch_internals.set_data(slot.parameter, self._lent.pop(slot))
        self._copy_back(slots)

    def _copy_back(self, slots: Sequence[Slot]) -> None:
        if slots:
            with torch.no_grad():
                torch_internals.foreach_copy_([local(s.parameter) for s in slots], [local(s.target) for s in slots])
            torch.clear_autocast_cache()
            self.note_own_writes()

    # Optimizer.load_state_dict rounds state to each parameter's dtype. These two put the fp32 values back.

    def _before_load(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        self._incoming = state_dict

    def _after_load(self, optimizer: Optimizer) -> None:
        saved, self._incoming = self._incoming, {}
        keys = (key for group in saved["param_groups"] for key in group["params"])
        for key, parameter in zip(keys, (p for group in optimizer.param_groups for p in group["params"]), strict=False):
            if parameter.dtype in HALF_DTYPES and parameter in optimizer.state:
                _unround(optimizer.state[parameter], saved["state"].get(key, {}), parameter.dtype)


def _unround(loaded: Any, saved: Any, dtype: torch.dtype) -> None:
    for key in saved if isinstance(saved, dict) else range(len(saved)):
        if isinstance(saved, dict) and key not in loaded:
            continue
        value = loaded[key]
        if isinstance(value, Tensor) and value.dtype is dtype and isinstance(saved[key], Tensor):
            loaded[key] = saved[key].to(value.device, torch.float32, copy=True)
        elif isinstance(value, dict | list):
            _unround(value, saved[key], dtype)
