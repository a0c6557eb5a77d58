"""Keeping an optimizer's state in the format that the step's storage asks for, while torch's methods speak fp32."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ampstep._log import Log
from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.torch_internals import local
from ampstep.compat.weak_hook import Registration
from ampstep.engines.compact_optimizers import moment_keys
from ampstep.engines.rules import RULE_OF
from ampstep.engines.rules.base import Formula
from ampstep.errors import list_names
from ampstep.storage.moments import PAIR, PAIR_NAMES, Moment, names_of, show_values, state_bits_of
from ampstep.storage.optimizers import narrowable
from ampstep.storage.paired_moments import paired
from ampstep.storage.salt import Salt
from ampstep.tensors import offload
from ampstep.tensors.layout import is_dense, same_order
from ampstep.tensors.precision import at_least_fp32
from ampstep.tensors.tables import BF16, KINDS, PAIRED_FIRST, PAIRED_SECOND, SIGNED8
from ampstep.weights.optimizer_files import OptimizerFiles
from ampstep.weights.parameters import ParameterSet, Slot


class StateFormats:
    """Converts optimizer state from any format, so a step can also take over from one with another storage."""

    def __init__(self, parameters: ParameterSet, log: Log, salt: Salt) -> None:
        self._parameters, self._log = parameters, log
        self.salt = salt
        for optimizer in parameters.optimizers:
            files = OptimizerFiles.of(optimizer)
            if files.moment_keys or optimizer in parameters.storages or parameters.state_host or _has_codes(optimizer):
                # The newest step's storage counts, even if an older step is still alive.
                files.moment_keys, files.loading = (
                    moment_keys(optimizer),
                    [
                        Registration(optimizer.register_load_state_dict_pre_hook, self._before_load),
                        Registration(optimizer.register_load_state_dict_post_hook, self._after_load, prepend=True),
                    ],
                )
        for slot in parameters.slots if parameters.storages else ():
            show_values(parameters.owners[slot.group], slot)

    def kinds(self, slot: Slot) -> dict[str, int]:
        """The format of each moment that the slot can have. State that is not named here is never compact."""
        optimizer = self._parameters.owners[slot.group]
        if slot.parameter.dtype not in KINDS:
            return {}
        if (rule := RULE_OF.get(type(optimizer))) is None:
            return {} if (known := narrowable(optimizer)) is None else known.kinds(state_bits_of(slot))
        return _kinds(rule.formula(self._parameters.groups[slot.group]), state_bits_of(slot))

    @outside_inference_mode
    def fit(self, slots: Sequence[Slot]) -> None:
        """Brings their state into the step's format, and rounds to nearest."""
        converted = {each for each in self._parameters.optimizers if OptimizerFiles.of(each).moment_keys}
        for slot in slots if converted else ():
            if self._parameters.owners[slot.group] in converted and not slot.is_placeholder:
                for key, kind in self.kinds(slot).items():
                    if kind == PAIRED_FIRST:
                        self._pair(slot)
                    elif kind != PAIRED_SECOND:
                        self._convert(slot, key, kind)
                show_values(self._parameters.owners[slot.group], slot)
        if offload.devices_in_use:
            self._parameters.place_state(slots)

    def _convert(self, slot: Slot, key: str, kind: int) -> None:
        state, like = self._parameters.state_of(slot), local(slot.parameter)
        moment = Moment.find(state, key)
        if moment is None:
            return
        moment.check(key, slot)
        if moment.values.shape == like.shape and (moment.kind, moment.values.device) != (kind, like.device):
            moment.converted(like, kind, slot.state_host).put(state, key, slot)
        elif moment.scales is None and names_of(key, SIGNED8)[0] in state:
            moment.put(state, key, slot)

    def _pair(self, slot: Slot) -> None:
        state, like = self._parameters.state_of(slot), local(slot.parameter)
        found = {key: each for key in PAIR if (each := Moment.find(state, key)) is not None}
        for key, moment in found.items():
            moment.check(key, slot)
        if [each.values.shape for each in found.values()] != [like.shape] * 2:
            return
        first, second = found.values()
        fits = first.values.device == like.device and (same_order(first.values, like) or not is_dense(like))
        if not (first.part and second.part and fits):
            paired(first, second, like, slot.state_host).put(state, "exp_avg", slot)

    def warn_of_widening(self, slots: Sequence[Slot]) -> None:
        """These slots are about to be widened all at once."""
        slots = [slot for slot in slots if slot.storage is not None]
        if names := [slot.name for slot in slots if slot.split_bits or (state_bits_of(slot) < 32 and self.kinds(slot))]:
            self._log.warn_once(
                "unpacked",
                f"The masters and state of {list_names(names)} are widened to fp32 during each update, since they need "
                "one call of optimizer.step(). That takes time and memory. The causes are hooks on optimizer.step, and "
                "weights that share memory.",
            )

    def _before_load(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        """Hides the moments from torch, which would copy all to the device at once in the weights' dtype."""
        keys, states, is_offloaded = moment_keys(optimizer), {}, self._parameters.state_host is not None
        for index, state in state_dict["state"].items():
            states[index] = dict(state) if isinstance(state, dict) else state
            if not isinstance(state, dict):
                continue
            large = [key for key, each in state.items() if is_offloaded and _is_real(each) and each.shape.numel() > 1]
            for key in dict.fromkeys([*keys, *large]):
                if _is_real(state.get(key)):
                    states[index][key] = _Held(state[key])
                elif (coded := Moment.find(state, key)) is not None and coded.is_intact:
                    # These codes come from a copy of a compact optimizer, which has no hook to widen them.
                    names = names_of(key, coded.kind)
                    states[index] = {k: v for k, v in states[index].items() if k not in names}
                    states[index][key] = _Held(coded.converted(coded.values, BF16).values)
        state_dict["state"] = states

    @outside_inference_mode
    def _after_load(self, optimizer: Optimizer) -> None:
        loaded = []
        for parameter, state in optimizer.state.items():
            for key, each in state.items() if isinstance(state, dict) else ():
                if isinstance(each, _Held):
                    state[key] = each.value
                    loaded.append((parameter, state, key))
        self._parameters.refresh()
        slots = {slot.parameter: slot for slot in self._parameters.slots if not slot.is_placeholder}
        for parameter, state, key in loaded:
            if (slot := slots.get(parameter)) is not None:
                moment, kind, like = Moment.find(state, key), self.kinds(slot).get(key), local(parameter)
                if moment is not None and kind is not None and moment.values.shape == like.shape:
                    moment.converted(like, kind, slot.state_host).put(state, key, slot)
                    continue
            if isinstance(parameter, Tensor):
                state[key] = state[key].to(parameter.device, at_least_fp32(parameter.dtype), copy=True)
                self._parameters.place_state([] if slot is None else [slot])
        for slot in self._parameters.slots_of([optimizer]):
            if PAIRED_FIRST in self.kinds(slot).values() and not slot.is_placeholder:
                self._pair(slot)
            show_values(optimizer, slot)


@cache
def _kinds(formula: Formula, state_bits: int) -> dict[str, int]:
    return {key: formula.kind_of(key, state_bits) for key in formula.rule.state}


@dataclass
class _Held:
    """Wraps a tensor, since `Optimizer.load_state_dict` leaves other objects as they are."""

    value: Tensor


def _has_codes(optimizer: Optimizer) -> bool:
    """Whether the optimizer has 8-bit state already, as it may after unpickling."""
    names = [names_of(key, SIGNED8)[0] for key in moment_keys(optimizer)] + [PAIR_NAMES[0]]
    return any(name in state for state in optimizer.state.values() if isinstance(state, dict) for name in names)


def _is_real(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
