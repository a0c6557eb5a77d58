from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ampstep.core import torch_internals
from ampstep.core.inference import outside_inference_mode
from ampstep.core.interrupts import Uninterrupted
from ampstep.core.parameters import ParameterSet, Slot
from ampstep.core.precision import at_least_fp32
from ampstep.core.torch_internals import local
from ampstep.core.validation import nonnegative_number
from ampstep.errors import AmpStepError
from ampstep.hooks.attached import Attachable, HookContext
from ampstep.hooks.base import Hook

if TYPE_CHECKING:
    from ampstep.result import StepResult
    from ampstep.step import OptimizerStep


class EMA(Hook, Attachable):
    """Keeps `average = decay * average + (1 - decay) * weight` in fp32, once per applied update.

    The average starts as the weights after the first update, as in `torch.optim.swa_utils.AveragedModel`. It follows
    the masters where there are any. Buffers are not averaged. Each step needs an `EMA` of its own.
    """

    _context: HookContext | None = None

    def __init__(self, decay: float) -> None:
        self._decay = nonnegative_number("decay", decay)
        if self._decay >= 1:
            raise ValueError(f"decay must be below 1, such as 0.999, got {decay}.")
        self._averages: dict[str, Tensor] = {}

    def __check__(self, parameters: ParameterSet) -> None:
        _slots_for(self._averages, parameters.slots)

    def __attach__(self, context: HookContext) -> None:
        self._averages, self._context = _fitted(self._averages, context.parameters.slots), context

    def _step_context(self) -> HookContext:
        if self._context is None:
            raise AmpStepError("This EMA belongs to no step yet. Pass it in OptimizerStep(..., hooks=[ema]).")
        return self._context

    def _slots(self) -> list[Slot]:
        slots = [slot for slot in self._step_context().parameters.slots if not slot.is_placeholder]
        return [slot for slot in slots if slot.source.requires_grad or slot.name in self._averages]

    def _started(self) -> list[Slot]:
        """A parameter that was resized starts anew at the next update."""
        known = self._averages
        return [slot for slot in self._slots() if slot.name in known and known[slot.name].shape == slot.source.shape]

    def after_update(self, step: OptimizerStep, result: StepResult) -> None:
        self._step_context().check_owner(step, "EMA")
        with Uninterrupted(), torch.no_grad():
            self._step_context().weights.reconcile()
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
        context, slots = self._step_context(), self._started()
        context.state.check_not_busy("ema.applied()")
        with context.weights.averaged({slot: self._averages[slot.name] for slot in slots}):
            yield

    def state_dict(self) -> dict[str, Any]:
        """The averages by name under `"parameters"`. Those not listed in `"started"` are only placeholders."""
        started = {slot.name: self._averages[slot.name] for slot in self._started()}
        placeholders = {slot.name: _wide(slot.target) for slot in self._slots() if slot.name not in started}
        return {"parameters": placeholders | started, "started": list(started)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned."""
        averages = {name: state["parameters"][name] for name in state["started"]}
        self._averages = averages if self._context is None else _fitted(averages, self._context.parameters.slots)


def _slots_for(averages: dict[str, Tensor], slots: list[Slot]) -> dict[str, Slot]:
    by_name = {slot.name: slot for slot in slots}
    for name, average in averages.items():
        if name not in by_name or by_name[name].parameter.shape != average.shape:
            raise ValueError(f"The EMA has an average for {name}, and the step has no such parameter of its shape.")
    return by_name


def _fitted(averages: dict[str, Tensor], slots: list[Slot]) -> dict[str, Tensor]:
    by_name = _slots_for(averages, slots)
    return {name: _wide_copy(average, by_name[name]) for name, average in averages.items()}


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().to(at_least_fp32(tensor.dtype))


@outside_inference_mode
def _wide_copy(values: Tensor, slot: Slot) -> Tensor:
    copy = torch.empty_like(slot.target, dtype=at_least_fp32(slot.target.dtype))
    local(copy).copy_(local(values).detach())
    return copy
