"""Keeping an optimizer's state in fp32, although the parameters that it is filed under are 16-bit."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adagrad, Optimizer

from ampstep._log import Log
from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.optimizers import state_holders, with_inner
from ampstep.compat.torch_internals import local, takes_hooks
from ampstep.compat.weak_hook import Registration
from ampstep.errors import UnsupportedError
from ampstep.storage.optimizers import narrowable
from ampstep.tensors.precision import HALF_DTYPES
from ampstep.weights.optimizer_files import MASTER, has_exact_state
from ampstep.weights.parameters import ParameterSet, Slot
from ampstep.weights.state_probe import StateProbe

SQUARES = frozenset({"exp_avg_sq", "square_avg", "sum"})


class WideState:
    """Widens 16-bit state that it finds, and undoes the rounding in `Optimizer.load_state_dict`."""

    def __init__(self, parameters: ParameterSet, log: Log, after_outside_step: Callable[[], None]) -> None:
        self._parameters, self._log, self._after_outside_step = parameters, log, weakref.WeakMethod(after_outside_step)
        self._holders = [holder for optimizer in parameters.optimizers for holder in state_holders(optimizer)]
        self._incoming: dict[str, Any] = {}
        self._probe = StateProbe()
        self._hooks: list[Registration] = []

    def watch_optimizers(self) -> None:
        # A wrapper may pass a load on to any of its inner optimizers, even to one that shares its `state`.
        loaders = {each: None for optimizer in self._parameters.optimizers for each in with_inner(optimizer)}
        for holder in filter(takes_hooks, loaders):
            self._hooks += [
                Registration(holder.register_load_state_dict_pre_hook, self._before_load),
                Registration(holder.register_load_state_dict_post_hook, self._after_load, prepend=True),
            ]
        for optimizer in filter(takes_hooks, self._parameters.optimizers):
            self._hooks.append(Registration(optimizer.register_step_post_hook, self._after_step))

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        """torch's helpers for distributed checkpoints let a fresh optimizer step on zeros, to have state to load into.

        That state has the weights' dtype, which would round what is loaded. In the step's own call they are fp32.
        """
        weights = [each for group in optimizer.param_groups for each in group["params"] if each.dtype in HALF_DTYPES]
        if stepped := {each for each in weights if each.grad is not None}:
            for slot in self._parameters.slots:
                if slot.parameter in stepped and slot.master is not None:
                    self.widen(slot)
                    # With `flatten_optimizer_state_dict`, the helpers load only the keys that the state has now.
                    optimizer.state[slot.parameter][MASTER] = {}
            if (tell := self._after_outside_step()) is not None:
                tell()

    def widen(self, slot: Slot) -> None:
        compact: tuple[str, ...] = ()
        if slot.storage is not None and slot.storage.state_bits < 32:
            if (known := narrowable(self._parameters.owners[slot.group])) is None:
                return  # The optimizer has a rule, so `StateFormats` converts all of its state.
            compact = known.keys
        for holder in self._holders:
            state = holder.state.get(slot.parameter, {})
            for key, value in state.items():
                if key in compact or not (isinstance(value, Tensor) and value.dtype is slot.parameter.dtype):
                    continue
                if self._is_16_bit_by_choice(holder, slot, key):
                    continue
                state[key] = value.float()
                self._parameters.place_state([slot])
                if float(state.get("step", 1)) != 0 and local(value).any():
                    self._log.warn_once(
                        "rounded state",
                        f"The optimizer's state for {slot.name} was {value.dtype}, and is fp32 from now on. If it came "
                        "from optimizer.load_state_dict(), torch has rounded it: load it after building the step, or "
                        "before casting the model.",
                    )
                elif isinstance(holder, Adagrad) and float(state["step"]) == 0:  # Its constructor made 16-bit sums.
                    initial, sums = holder.defaults["initial_accumulator_value"], local(value)
                    local(state[key]).masked_fill_(sums == torch.full_like(sums, initial), initial)  # An edit stays.

    def _is_16_bit_by_choice(self, holder: Optimizer, slot: Slot, key: str) -> bool:
        """Whether the optimizer keeps this state in 16 bits even beside fp32 weights. It may fail on another dtype."""
        group = self._parameters.groups[slot.group]
        return self._probe.dtypes(holder, group, slot, torch.float32).get(key) is slot.parameter.dtype

    def _before_load(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        self._incoming = state_dict

    def _after_load(self, optimizer: Optimizer) -> None:
        saved, self._incoming = self._incoming, {}
        keys = (key for group in saved["param_groups"] for key in group["params"])
        slots = {slot.parameter: slot for slot in self._parameters.slots}
        for key, parameter in zip(keys, (p for group in optimizer.param_groups for p in group["params"]), strict=False):
            if parameter.dtype in HALF_DTYPES and parameter in optimizer.state:
                loaded, slot = optimizer.state[parameter], slots.get(parameter)
                incoming = {
                    name: value
                    for name, value in saved["state"].get(key, {}).items()
                    if getattr(value, "dtype", None) is not parameter.dtype
                    or slot is None
                    or not self._is_16_bit_by_choice(optimizer, slot, name)
                }
                _unround(loaded, incoming, parameter.dtype)


def refuse_fp16_squares(parameters: ParameterSet, slot: Slot) -> None:
    """Most squares of gradients are 0 in fp16, and dividing by those would make the next update huge."""
    state = parameters.state_of(slot)
    for key in SQUARES.intersection(dict.keys(state)) if isinstance(state, dict) and not has_exact_state(state) else ():
        is_rounded = getattr(state[key], "dtype", None) is slot.parameter.dtype is torch.float16
        if is_rounded and float(state.get("step", 1)) and slot.storage is None:
            raise UnsupportedError(
                f"The optimizer's {key} for {slot.name} is fp16, in which small values have become 0. torch rounds it "
                "in optimizer.load_state_dict(): call that after building the step, or before casting the model."
            )


@outside_inference_mode
def _unround(loaded: Any, saved: Any, dtype: torch.dtype) -> None:
    for key in saved if isinstance(saved, dict) else range(len(saved)):
        # `StateFormats` has wrapped the moments that it loads itself. To look one up would decode its 8-bit codes.
        if not isinstance(saved[key], Tensor | dict | list | tuple) or (isinstance(saved, dict) and key not in loaded):
            continue
        value = loaded[key]
        if isinstance(value, Tensor) and value.dtype is dtype and isinstance(saved[key], Tensor):
            loaded[key] = saved[key].to(value.device, torch.float32, copy=True)
        elif isinstance(value, dict | list):
            _unround(value, saved[key], dtype)
