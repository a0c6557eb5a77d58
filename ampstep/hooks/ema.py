from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ampstep._validation import flag, nonnegative_number, whole_number
from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.signals import Uninterrupted
from ampstep.compat.torch_internals import local
from ampstep.errors import AmpStepError
from ampstep.hooks.attached import Attachable, HookContext, edits_no_weights
from ampstep.hooks.base import Hook
from ampstep.storage.packs import packs_of
from ampstep.storage.split import alike
from ampstep.tensors import multi_tensor
from ampstep.tensors.layout import same_order
from ampstep.tensors.precision import at_least_fp32
from ampstep.weights.buffers import named_buffers, preserved
from ampstep.weights.parameters import ParameterSet, Slot

if TYPE_CHECKING:
    from ampstep.result import StepResult
    from ampstep.step import OptimizerStep

Decay = float | Callable[[int], float]


class EMA(Hook, Attachable):
    """Keeps `average = decay * average + (1 - decay) * weight` in fp32. Each step needs an `EMA` of its own.

    The average starts as the weights of the first update that it sees, as in `torch.optim.swa_utils.AveragedModel`.
    It follows the masters where there are any.

    Args:
        decay: A number, or a function of the number of updates so far.
        every: It sees the updates number `every`, `2 * every` and so on, and applies `decay` once at each.
        device: Where the averages are kept, such as `"cpu"`. By default with the weights.
        buffers: Also average the model's floating-point buffers, and copy its others.
    """

    # These defaults also serve an EMA that an earlier release has pickled without them.
    _context: HookContext | None = None
    _every, _device, _averages_buffers = 1, None, False
    _built_with: Decay | None = None

    def __init__(
        self, decay: Decay, *, every: int = 1, device: torch.device | str | None = None, buffers: bool = False
    ) -> None:
        self._decay = self._built_with = decay if callable(decay) else _checked(decay)
        self._every, self._averages_buffers = whole_number("every", every), flag("buffers", buffers)
        try:
            self._device = None if device is None else torch.empty(0, device=device).device
        except (AssertionError, RuntimeError, TypeError) as error:
            raise ValueError(
                f"device must be None or a device of this machine, such as 'cpu', got {device!r}."
            ) from error
        self._averages: dict[str, Tensor] = {}
        self._buffers: dict[str, Tensor] = {}

    @property
    def decay(self) -> Decay:
        """The `decay` argument, which can be assigned at any time."""
        return self._decay

    @decay.setter
    def decay(self, decay: Decay) -> None:
        self._decay = decay if callable(decay) else _checked(decay)

    def __check__(self, parameters: ParameterSet) -> None:
        _slots_for(self._averages, parameters.slots)
        if self._averages_buffers and parameters.model is None:
            raise ValueError("EMA(buffers=True) needs the model. Pass it to the step.")

    def __attach__(self, context: HookContext) -> None:
        self._averages, self._context = self._fitted(self._averages, context.parts.parameters.slots), context

    def __moved__(self) -> None:
        if self._device is not None:
            return
        for slot in self._started():
            if local(average := self._averages[slot.name]).device != local(slot.parameter).device:
                self._averages[slot.name] = self._copy(average, slot)
        for name, buffer in self._model_buffers().items():
            if name in self._buffers:
                self._buffers[name] = self._buffers[name].to(buffer.device)

    @edits_no_weights
    def after_update(self, step: OptimizerStep, result: StepResult) -> None:
        context = self._step_context()
        context.check_owner(step, "EMA")
        if step.updates % self._every:
            return
        decay = _checked(self._decay(step.updates)) if callable(self._decay) else self._decay
        with Uninterrupted(), torch.no_grad():
            context.parts.weights.reconcile()
            pairs, split = [], []
            for slot in self._slots():
                average = self._averages.get(slot.name)
                if average is None or average.shape != slot.parameter.shape:
                    self._averages[slot.name] = self._copy(slot.exact_values(), slot)
                    continue
                is_misplaced = local(average).device != (self._device or local(slot.parameter).device)
                if is_misplaced or (slot.split_bits and not same_order(local(average), local(slot.parameter))):
                    average = self._averages[slot.name] = self._copy(average, slot)
                if slot.split_bits:
                    split.append(slot)
                else:
                    pairs.append((local(average), local(slot.optimized)))
            _move_towards(pairs, 1 - decay)
            self._follow_split_masters(split, 1 - decay)
            self._follow_buffers(1 - decay)

    def _follow_split_masters(self, slots: list[Slot], share: float) -> None:
        for members, masters in alike(slots):
            averages = [local(self._averages[slot.name]) for slot in members]
            for pack in packs_of(masters.weights):
                values = masters.load(pack).to(averages[0].device)
                multi_tensor.lerp_(pack.cut(averages), pack.split(values), share)

    def _follow_buffers(self, share: float) -> None:
        for name, buffer in self._model_buffers().items():
            is_float = buffer.is_floating_point()
            dtype = at_least_fp32(buffer.dtype) if is_float else buffer.dtype
            now, average = buffer.detach().to(self._device or buffer.device, dtype, copy=True), self._buffers.get(name)
            if is_float and average is not None and average.shape == now.shape:
                # Interpolating would turn a mask's infinities into NaN.
                moved = average.to(now).lerp(now, share)
                now = torch.where(moved.isfinite(), moved, now)
            self._buffers[name] = now

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Gives the model the averages inside the block, to evaluate or save. Weights and buffers come back exactly."""
        context, slots = self._step_context(), self._started()
        context.parts.state.check_not_busy("ema.applied()")
        with (
            preserved(context.parts.parameters.model),
            context.parts.weights.averaged({s: self._averages[s.name] for s in slots}),
        ):
            for name, buffer in self._model_buffers().items():
                average = self._buffers.get(name)
                if (
                    average is not None
                    and average.shape == buffer.shape
                    and not torch.equal(average.to(buffer), buffer)
                ):
                    buffer.detach().copy_(average)
            yield

    def state_dict(self) -> dict[str, Any]:
        """The averages by name under `"parameters"`. Those not listed in `"started"` are only placeholders."""
        started = {slot.name: self._averages[slot.name] for slot in self._started()}
        placeholders = {slot.name: _wide(slot.exact_values()) for slot in self._slots() if slot.name not in started}
        state: dict[str, Any] = {"parameters": placeholders | started, "started": list(started)}
        if self._averages_buffers:
            state["buffers"] = dict(self._buffers)
        if self._decay != self._built_with and not callable(self._decay):
            state["decay"], state["built_with"] = self._decay, self._built_with_number()
        return state

    @outside_inference_mode
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned. A `decay` that was assigned is restored, unless the argument differs."""
        averages = {name: state["parameters"][name] for name in state["started"]}
        self._averages = (
            averages if self._context is None else self._fitted(averages, self._context.parts.parameters.slots)
        )
        self._buffers = {name: average.clone() for name, average in state.get("buffers", {}).items()}
        if "decay" in state and state["built_with"] == self._built_with_number():
            self._decay = state["decay"]

    def _built_with_number(self) -> float | None:
        return None if callable(self._built_with) else self._built_with

    def _step_context(self) -> HookContext:
        if self._context is None:
            raise AmpStepError("This EMA belongs to no step yet. Pass it in OptimizerStep(..., hooks=[ema]).")
        return self._context

    def _slots(self) -> list[Slot]:
        slots = [slot for slot in self._step_context().parts.parameters.slots if not slot.is_placeholder]
        return [slot for slot in slots if slot.in_model.requires_grad or slot.name in self._averages]

    def _started(self) -> list[Slot]:
        """The slots that have an average. A parameter that was resized has none, and starts anew at the next update."""
        known = self._averages
        return [slot for slot in self._slots() if slot.name in known and known[slot.name].shape == slot.in_model.shape]

    def _model_buffers(self) -> dict[str, Tensor]:
        return named_buffers(self._step_context().parts.parameters.model) if self._averages_buffers else {}

    def _fitted(self, averages: dict[str, Tensor], slots: list[Slot]) -> dict[str, Tensor]:
        by_name = _slots_for(averages, slots)
        return {name: self._copy(average, by_name[name]) for name, average in averages.items()}

    @outside_inference_mode
    def _copy(self, values: Tensor, slot: Slot) -> Tensor:
        copy = slot.empty(at_least_fp32(slot.exact_dtype), self._device)
        local(copy).copy_(local(values).detach())
        return copy


def _checked(decay: object) -> float:
    if (number := nonnegative_number("decay", decay)) >= 1:
        raise ValueError(f"decay must be below 1, such as 0.999, got {decay}.")
    return number


def _move_towards(pairs: list[tuple[Tensor, Tensor]], share: float) -> None:
    same = [(average, end) for average, end in pairs if (average.device, average.dtype) == (end.device, end.dtype)]
    multi_tensor.lerp_([average for average, _ in same], [end for _, end in same], share)
    for average, end in pairs if len(same) < len(pairs) else ():
        if (average.device, average.dtype) != (end.device, end.dtype):
            average.lerp_(end.to(average), share)  # Going one at a time avoids a second set of copies.


def _slots_for(averages: dict[str, Tensor], slots: list[Slot]) -> dict[str, Slot]:
    by_name = {slot.name: slot for slot in slots}
    for name, average in averages.items():
        if name not in by_name or by_name[name].parameter.shape != average.shape:
            raise ValueError(f"The EMA has an average for {name}, and the step has no such parameter of its shape.")
    return by_name


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().to(at_least_fp32(tensor.dtype))
