"""Schedulers, the clipper and hooks: objects that save themselves with `state_dict` and `load_state_dict`."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from ampstep.checkpoint import tensors
from ampstep.checkpoint.outline import damaged, field, mismatch, section, snapshot
from ampstep.checkpoint.section import Draft, Saved, Section
from ampstep.checkpoint.template import has_shape_of
from ampstep.core.parameters import ParameterSet, Slot


class StatefulSection(Section):
    """The user's objects that have state. The format calls them companions."""

    def __init__(self, parameters: ParameterSet, objects: Mapping[str, Sequence[object]]) -> None:
        self._parameters, self._objects = parameters, objects

    def save(self, draft: Draft) -> None:
        draft.run["companions"], draft.state["companion_tensors"] = _save(self._by_key(), self._parameters)

    def prepare_load(self, saved: Saved) -> Callable[[], None]:
        shaped = section(saved.state, "companion_tensors")
        return _prepare_load(self._by_key(), saved.run["companions"], shaped, saved.names)

    def _by_key(self) -> dict[str, Any]:
        """By a key such as `hook0:EMA`. Those without state are not counted, so they may come and go between runs."""
        return {
            f"{kind}{index}:{type(each).__name__}": each
            for kind, objects in self._objects.items()
            for index, each in enumerate(filter(_has_state, objects))
        }


def _has_state(each: object) -> bool:
    return hasattr(each, "state_dict") and hasattr(each, "load_state_dict")


def _save(objects: Mapping[str, Any], parameters: ParameterSet) -> tuple[dict[str, Any], dict[str, Any]]:
    """Their states, and apart from those what they keep per parameter, which may be sharded."""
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
            shaped[key] = {name: snapshot(value) for name, value in own.items()}
            dtypes = {name: str(value.dtype) for name, value in own.items()}
            states[key] = {"state": {k: v for k, v in state.items() if k != "parameters"}, "parameters": dtypes}
        else:
            states[key] = {"state": state, "parameters": None}
    return states, shaped


def _without_functions(state: Any) -> Any:
    """A function is configuration, which the scheduler's constructor restores. Schedulers may be nested."""
    if type(state) is dict:
        return {name: _without_functions(value) for name, value in state.items() if not inspect.isroutine(value)}
    return list(map(_without_functions, state)) if type(state) is list else state


def _prepare_load(
    own: Mapping[str, Any], saved: Mapping[str, Any], shaped: object, names: Mapping[Slot, str]
) -> Callable[[], None]:
    """Returns an action that loads all of them or, by going back, none."""
    if own.keys() != saved.keys():
        raise mismatch(
            f"it has the state of {list(saved) or 'no scheduler, clip or hook'}, and the step has {list(own)}"
        )
    slots = {name: slot for slot, name in names.items()}
    states = {}
    for key, entry in saved.items():
        states[key] = copy.deepcopy(entry["state"])
        if entry["parameters"] is not None:
            offered, path = field(shaped, key, "companion_tensors"), f"companion_tensors.{key}"
            states[key]["parameters"] = {}
            for name, dtype in entry["parameters"].items():
                if name not in slots:
                    raise damaged(f"run.companions.{key} has a tensor for {name}, which is not in run.parameters")
                value = tensors.checked(field(offered, name, path), slots[name], f"{path}.{name}", dtype)
                states[key]["parameters"][slots[name].name] = tensors.placed_like(value, slots[name], value.dtype)

    def load() -> None:
        before = {}
        for key, each in own.items():
            before[key] = _detached(each.state_dict())
            try:
                each.load_state_dict(states[key])
            except Exception as error:
                for touched, state in before.items():
                    with contextlib.suppress(Exception):  # One that refuses everything has loaded nothing.
                        own[touched].load_state_dict(state)
                raise mismatch(f"{key} refused its state with {error!r}") from error

    return load


def _detached(state: Any) -> Any:
    """A copy that loading cannot reach. Functions and other objects are shared."""
    if isinstance(state, dict):
        duplicate = copy.copy(state)
        for key, value in state.items():
            duplicate[key] = _detached(value)
        return duplicate
    if type(state) in (list, tuple):
        return type(state)(map(_detached, state))
    return snapshot(state) if hasattr(state, "detach") else state
