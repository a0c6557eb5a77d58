"""Keeping an optimizer's state in fp32, although the parameters that it is filed under are 16-bit."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Adagrad, Optimizer

from ampstep._log import Log
from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.optimizers import state_holders, with_inner
from ampstep.compat.torch_internals import takes_hooks
from ampstep.compat.weak_hook import Registration
from ampstep.storage.optimizers import narrowable
from ampstep.tensors.precision import HALF_DTYPES
from ampstep.weights.parameters import ParameterSet, Slot
from ampstep.weights.state_probe import StateProbe


class Fp32State:
    """Widens 16-bit state that it finds, and undoes the rounding in `Optimizer.load_state_dict`."""

    def __init__(self, parameters: ParameterSet, log: Log, follows_loads: bool) -> None:
        self._parameters, self._log, self._follows_loads = parameters, log, follows_loads
        self._holders = [holder for optimizer in parameters.optimizers for holder in state_holders(optimizer)]
        self._incoming: dict[str, Any] = {}
        self._probe = StateProbe()
        self._hooks: list[Registration] = []
        # A wrapper may pass a load on to any of its inner optimizers, even to one that shares its `state`.
        loaders = {each: None for optimizer in parameters.optimizers for each in with_inner(optimizer)}
        for holder in filter(takes_hooks, loaders) if follows_loads else ():
            self._hooks += [
                Registration(holder.register_load_state_dict_pre_hook, self._before_load),
                Registration(holder.register_load_state_dict_post_hook, self._after_load, prepend=True),
            ]

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # A copy of an optimizer has lost its hooks, so the constructor must run again to register them.
        return Fp32State, (self._parameters, self._log, self._follows_loads)

    def widen(self, slot: Slot) -> None:
        compact: tuple[str, ...] = ()
        if slot.storage is not None and slot.storage.state_bits < 32:
            if (known := narrowable(self._parameters.owners[slot.group])) is None:
                return  # The optimizer has a rule, so `CompactState` converts all of its state.
            compact = known.keys
        for holder in self._holders:
            state = holder.state.get(slot.parameter, {})
            for key, value in state.items():
                if key in compact or not (isinstance(value, Tensor) and value.dtype is slot.parameter.dtype):
                    continue
                if self._is_16_bit_by_choice(holder, slot, key):
                    continue
                state[key] = value.float()
                if float(state.get("step", 1)) != 0:
                    self._log.warn_once(
                        "rounded state",
                        f"The optimizer's state for {slot.name} was {value.dtype}, and is fp32 from now on. If it came "
                        "from optimizer.load_state_dict(), torch has rounded it: load it after building the step, or "
                        "before casting the model.",
                    )
                elif isinstance(holder, Adagrad):  # Adagrad's constructor made the sums in 16 bits.
                    state[key].fill_(holder.defaults["initial_accumulator_value"])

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


@outside_inference_mode
def _unround(loaded: Any, saved: Any, dtype: torch.dtype) -> None:
    for key in saved if isinstance(saved, dict) else range(len(saved)):
        # `CompactState` has wrapped the moments that it loads itself. To look one up would decode its 8-bit codes.
        if not isinstance(saved[key], Tensor | dict | list | tuple) or (isinstance(saved, dict) and key not in loaded):
            continue
        value = loaded[key]
        if isinstance(value, Tensor) and value.dtype is dtype and isinstance(saved[key], Tensor):
            loaded[key] = saved[key].to(value.device, torch.float32, copy=True)
        elif isinstance(value, dict | list):
            _unround(value, saved[key], dtype)
