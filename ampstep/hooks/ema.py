from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ampstep import torch_internals
from ampstep.errors import AmpStepError
from ampstep.hooks.base import Hook
from ampstep.interrupts import Uninterrupted
from ampstep.parameters import Slot
from ampstep.torch_internals import local
from ampstep.validation import nonnegative_number

if TYPE_CHECKING:
    from ampstep.parts import Parts
    from ampstep.result import StepResult
    from ampstep.step import OptimizerStep


class EMA(Hook):
    """Keeps `average = decay * average + (1 - decay) * weight` in fp32, once per applied update.

    The average starts as the weights after the first update, as in `torch.optim.swa_utils.AveragedModel`. It follows
    the masters where there are any. Buffers are not averaged.
    """

    def __init__(self, decay: float) -> None:
        self._decay = nonnegative_number("decay", decay)
        if self._decay >= 1:
            raise ValueError(f"decay must be below 1, such as 0.999, got {decay}.")
        self._averages: dict[str, Tensor] = {}
        self._attached = False

    def _attach(self, parts: Parts) -> None:
        self._parameters, self._masters, self._ranks = parts.parameters, parts.backend.masters, parts.ranks
        self._access, self._attached = parts.access, True
        self._adopt(self._averages)

    def _slots(self) -> list[Slot]:
        if not self._attached:
            raise AmpStepError("This EMA belongs to no step yet. Pass it in OptimizerStep(..., hooks=[ema]).")
        return [slot for slot in self._parameters.slots if slot.source.requires_grad or slot.name in self._averages]

    def after_update(self, step: OptimizerStep, result: StepResult) -> None:
        with Uninterrupted(), torch.no_grad():
            self._masters.reconcile()
            averages, weights = [], []
            for slot in self._slots():
                average = self._averages.get(slot.name)
                if average is None:
                    self._averages[slot.name] = _wide_copy(slot.target, slot)
                else:
                    averages.append(local(average))
                    weights.append(local(slot.target).to(average.dtype))
            torch_internals.foreach_lerp_(averages, weights, 1 - self._decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model has the averaged weights, to evaluate or save. The training weights come back exactly."""
        slots = [slot for slot in self._slots() if slot.name in self._averages]
        self._access.check_not_busy("ema.applied()")
        self._masters.publish_edits()
        kept = [slot.source.detach().clone() for slot in slots]
        foreign, self._masters.weights_are_foreign = self._masters.weights_are_foreign, True
        try:
            with self._access.blocked("ema.applied()"):
                self._set(slots, [self._averages[slot.name] for slot in slots])
                yield
        finally:
            with Uninterrupted():
                self._set(slots, kept)
                self._masters.weights_are_foreign = foreign

    def _set(self, slots: list[Slot], values: list[Tensor]) -> None:
        self._ranks.before_weights_change()
        with torch.no_grad():
            for slot, value in zip(slots, values, strict=True):
                slot.source.copy_(value)
        self._masters.note_own_writes()
        torch.clear_autocast_cache()

    def state_dict(self) -> dict[str, Any]:
        """The averages by name under `"parameters"`. Those not listed in `"started"` are only placeholders."""
        placeholders = {slot.name: _wide(slot.target) for slot in self._slots() if slot.name not in self._averages}
        return {"parameters": placeholders | self._averages, "started": list(self._averages)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned."""
        averages = {name: state["parameters"][name] for name in state["started"]}
        if self._attached:
            self._adopt(averages)
        else:
            self._averages = averages

    def _adopt(self, averages: dict[str, Tensor]) -> None:
        slots = {slot.name: slot for slot in self._parameters.slots}
        for name, average in averages.items():
            if name not in slots or slots[name].parameter.shape != average.shape:
                raise ValueError(f"The EMA has an average for {name}, and the step has no such parameter of its shape.")
        self._averages = {name: _wide_copy(average, slots[name]) for name, average in averages.items()}


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


def _wide_copy(values: Tensor, slot: Slot) -> Tensor:
    copy = torch.empty_like(slot.target, dtype=torch.promote_types(slot.target.dtype, torch.float32))
    local(copy).copy_(local(values).detach())
    return copy
