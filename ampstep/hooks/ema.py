from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ampstep.core import torch_internals
from ampstep.core.interrupts import Uninterrupted
from ampstep.core.parameters import Slot
from ampstep.core.precision import at_least_fp32
from ampstep.core.torch_internals import local
from ampstep.core.validation import nonnegative_number
from ampstep.errors import AmpStepError
from ampstep.hooks.base import Hook

if TYPE_CHECKING:
    from ampstep._build import Parts
    from ampstep.result import StepResult
    from ampstep.step import OptimizerStep


class EMA(Hook):
    """Keeps `average = decay * average + (1 - decay) * weight` in fp32, once per applied update.

    The average starts as the weights after the first update, as in `torch.optim.swa_utils.AveragedModel`. It follows
    the masters where there are any. Buffers are not averaged. Each step needs an `EMA` of its own.
    """

    def __init__(self, decay: float) -> None:
        self._decay = nonnegative_number("decay", decay)
        if self._decay >= 1:
            raise ValueError(f"decay must be below 1, such as 0.999, got {decay}.")
        self._averages: dict[str, Tensor] = {}
        self._attached = False

    def _attach(self, parts: Parts) -> None:
        self._averages = _fitted(self._averages, parts.parameters.slots)
        self._parameters, self._weights = parts.parameters, parts.weights
        self._access, self._attached = parts.access, True

    def _slots(self) -> list[Slot]:
        if not self._attached:
            raise AmpStepError("This EMA belongs to no step yet. Pass it in OptimizerStep(..., hooks=[ema]).")
        return [slot for slot in self._parameters.slots if slot.source.requires_grad or slot.name in self._averages]

    def _started(self) -> list[Slot]:
        """A parameter that was resized starts anew at the next update."""
        known = self._averages
        return [slot for slot in self._slots() if slot.name in known and known[slot.name].shape == slot.source.shape]

    def after_update(self, step: OptimizerStep, result: StepResult) -> None:
        if step._access is not self._access:
            raise AmpStepError("This EMA has since been given to another step. Give each step its own.")
        with Uninterrupted(), torch.no_grad():
            self._weights.reconcile()
            averages, weights = [], []
            for slot in self._slots():
                average, weight = self._averages.get(slot.name), slot.target
                if average is None or average.shape != weight.shape:
                    self._averages[slot.name] = _wide_copy(weight, slot)
                    continue
                if average.device != weight.device:
                    average = self._averages[slot.name] = _wide_copy(average, slot)
                averages.append(local(average))
                weights.append(local(weight).to(average.dtype))
            torch_internals.foreach_lerp_(averages, weights, 1 - self._decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model has the averaged weights, to evaluate or save. The training weights come back exactly."""
        slots = self._started()
        self._access.check_not_busy("ema.applied()")
        with self._weights.averaged({slot: self._averages[slot.name] for slot in slots}):
            yield

    def state_dict(self) -> dict[str, Any]:
        """The averages by name under `"parameters"`. Those not listed in `"started"` are only placeholders."""
        started = {slot.name: self._averages[slot.name] for slot in self._started()}
        placeholders = {slot.name: _wide(slot.target) for slot in self._slots() if slot.name not in started}
        return {"parameters": placeholders | started, "started": list(started)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned."""
        averages = {name: state["parameters"][name] for name in state["started"]}
        self._averages = _fitted(averages, self._parameters.slots) if self._attached else averages


def _fitted(averages: dict[str, Tensor], slots: list[Slot]) -> dict[str, Tensor]:
    by_name = {slot.name: slot for slot in slots}
    for name, average in averages.items():
        if name not in by_name or by_name[name].parameter.shape != average.shape:
            raise ValueError(f"The EMA has an average for {name}, and the step has no such parameter of its shape.")
    return {name: _wide_copy(average, by_name[name]) for name, average in averages.items()}


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().to(at_least_fp32(tensor.dtype))


def _wide_copy(values: Tensor, slot: Slot) -> Tensor:
    copy = torch.empty_like(slot.target, dtype=at_least_fp32(slot.target.dtype))
    local(copy).copy_(local(values).detach())
    return copy
