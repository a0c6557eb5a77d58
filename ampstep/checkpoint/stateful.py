"""Schedulers, the clipper and hooks: objects that save themselves with `state_dict` and `load_state_dict`."""

import contextlib
import copy
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from ampstep._log import Log
from ampstep.checkpoint import tensors
from ampstep.checkpoint.outline import damaged, field, is_plain, mismatch, section, snapshot
from ampstep.checkpoint.section import Draft, Saved, Section
from ampstep.compat.frameworks import bare_scheduler
from ampstep.hooks.attached import Attachable
from ampstep.hooks.ema import EMA
from ampstep.policies.schedulers import Schedulers
from ampstep.weights.buffers import named_buffers
from ampstep.weights.names import matching_names
from ampstep.weights.parameters import ParameterSet, Slot
from ampstep.weights.state_probe import has_shape_of


class StatefulSection(Section):
    """Saves and loads the user's objects that have state. The format calls them companions."""

    def __init__(
        self, parameters: ParameterSet, schedulers: Schedulers, clip: object, hooks: Sequence[object], log: Log
    ) -> None:
        self._parameters, self._schedulers, self._log = parameters, schedulers, log
        self._objects = {"scheduler": list(map(bare_scheduler, schedulers.all)), "clip": [clip], "hook": hooks}

    def save(self, draft: Draft) -> None:
        draft.run["companions"], draft.state["companion_tensors"] = _save(self._by_key(), self._parameters, draft)
        # Nobody asked to save the schedulers that a function drives, so those that `weights_only` refuses are left out.
        states, _ = _save(self._wrapped(), self._parameters, draft)
        wrapped = {key: entry for key, entry in states.items() if is_plain(entry)}
        if wrapped:
            draft.run["wrapped_schedulers"] = wrapped

    def prepare_load(self, saved: Saved) -> Callable[[], None]:
        own = self._by_key()
        entries = {_current_key(key, own): entry for key, entry in saved.run["companions"].items()}
        if saved.strict and own.keys() != entries.keys():
            raise mismatch(
                f"it has the state of {list(entries) or 'no scheduler, clip or hook'}, and the step has {list(own)}",
                "Build the step as it was built for that run, or pass strict=False to start new ones fresh.",
            )
        matched, new = _match(own, entries)
        gone = [key for key in entries if key not in matched]
        wrapped = saved.run.get("wrapped_schedulers", {})
        matched |= _match(self._wrapped(), wrapped)[0]
        shaped = section(saved.state, "companion_tensors")
        load_matched = _prepare_load(matched, {**entries, **wrapped}, shaped, saved.names, self._parameters)

        def load() -> None:
            load_matched()
            if new or gone:
                self._log.warn(
                    "not strict",
                    f"Loaded with strict=False. New, and so starting fresh: {', '.join(new) or 'nothing'}. "
                    f"Only in the checkpoint, and so left out: {', '.join(gone) or 'nothing'}.",
                )

        return load

    def _wrapped(self) -> dict[str, Any]:
        return {f"wrapped{index}:{type(each).__name__}": each for index, each in enumerate(self._schedulers.wrapped())}

    def _by_key(self) -> dict[str, Any]:
        """The objects with state, by keys such as `hook0:EMA`. Others are not counted, so runs may differ in them."""
        return {
            f"{kind}{index}:{type(each).__name__}": each
            for kind, objects in self._objects.items()
            for index, each in enumerate(filter(_has_state, objects))
        }


def _current_key(key: str, own: Mapping[str, Any]) -> str:
    """The step's key for a saved one. Earlier releases named a prepared scheduler after Accelerate's wrapper."""
    place, _, kind = key.partition(":")
    return next((each for each in own if kind == "AcceleratedScheduler" and each.startswith(f"{place}:")), key)


def _renamed(state: Any, names: Mapping[str, str]) -> Any:
    """`state` with each of `names` replaced, wherever it is a key or a member of a list."""
    if type(state) is dict:
        return {names.get(key, key): _renamed(value, names) for key, value in state.items()}
    return [names.get(each, each) if type(each) is str else each for each in state] if type(state) is list else state


def _has_state(each: object) -> bool:
    return hasattr(each, "state_dict") and hasattr(each, "load_state_dict")


def _match(own: Mapping[str, Any], saved: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns the step's objects by their keys in the checkpoint, and the keys of those that the checkpoint lacks.

    Objects of one class are matched in order.
    """
    matched, new = {}, []
    for key, each in own.items():
        found = next((other for other in saved if other not in matched and _kind(other) == _kind(key)), None)
        if found is None:
            new.append(key)
        else:
            matched[found] = each
    return matched, new


def _kind(key: str) -> str:
    return re.sub(r"\d+:", ":", key, count=1)


def _save(objects: Mapping[str, Any], parameters: ParameterSet, draft: Draft) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the objects' states, and their tensors per parameter, which are kept apart as they may be sharded."""
    slots = {slot.name: slot for slot in parameters.slots}
    states: dict[str, Any] = {}
    shaped = {}
    for key, each in objects.items():
        state = each.state_dict()
        if isinstance(each, LRScheduler):
            state = _without_functions(state)
        own = state.get("parameters") if isinstance(state, Mapping) else None
        per_parameter = isinstance(own, Mapping) and all(
            name in slots and (has_shape_of(value, slots[name].parameter, name) or slots[name].parameter.ndim == 0)
            for name, value in own.items()
        )
        if per_parameter and own and all(hasattr(value, "shape") for value in own.values()):
            shaped[key] = {name: draft.on_cpu(value) for name, value in own.items()}
            dtypes = {name: str(value.dtype) for name, value in own.items()}
            states[key] = {"state": {k: v for k, v in state.items() if k != "parameters"}, "parameters": dtypes}
        else:
            states[key] = {"state": state, "parameters": None}
    return states, shaped


def _without_functions(state: Any) -> Any:
    """A scheduler's state without its functions, which its constructor restores. It may hold other schedulers'."""
    if type(state) is dict:
        return {name: _without_functions(value) for name, value in state.items() if not inspect.isroutine(value)}
    return list(map(_without_functions, state)) if type(state) is list else state


def _prepare_load(
    own: Mapping[str, Any],
    saved: Mapping[str, Any],
    shaped: object,
    names: Mapping[Slot, str],
    parameters: ParameterSet,
) -> Callable[[], None]:
    """Returns an action that loads all the objects. If one refuses, the action restores those that it has loaded."""
    slots = {name: slot for slot, name in names.items()}
    renames = matching_names(slots, (slot.name for slot in names))
    states = {}
    for key, each in own.items():
        entry = saved[key]
        # The ready-made hooks place their tensors themselves, and some keep them off the GPU.
        device = "cpu" if isinstance(each, Attachable) else None
        if isinstance(each, EMA) and (buffers := entry["state"].get("buffers")):
            renames |= matching_names(buffers, named_buffers(parameters.model))
        states[key] = _renamed(copy.deepcopy(entry["state"]), renames)
        if entry["parameters"] is not None:
            offered, path = field(shaped, key, "companion_tensors"), f"companion_tensors.{key}"
            states[key]["parameters"] = {}
            for name, dtype in entry["parameters"].items():
                if name not in slots:
                    raise damaged(f"run.companions.{key} has a tensor for {name}, which is not in run.parameters")
                value = tensors.checked(field(offered, name, path), slots[name], f"{path}.{name}", dtype)
                states[key]["parameters"][slots[name].name] = tensors.placed_like(
                    value, slots[name], value.dtype, device
                )

    def load() -> None:
        before = {}
        for key, each in own.items():
            before[key] = _detached(each.state_dict())
            try:
                each.load_state_dict(states[key])
            except Exception as error:
                for touched, state in before.items():
                    with contextlib.suppress(Exception):  # An object that refuses any state has not changed.
                        own[touched].load_state_dict(state)
                raise mismatch(f"{key} refused its state with {error!r}") from error

    return load


def _detached(state: Any) -> Any:
    """A copy of `state` that a load cannot change. It shares functions and other objects with the original."""
    if isinstance(state, dict):
        duplicate = copy.copy(state)
        for key, value in state.items():
            duplicate[key] = _detached(value)
        return duplicate
    if type(state) in (list, tuple):
        return type(state)(map(_detached, state))
    return snapshot(state) if hasattr(state, "detach") else state
