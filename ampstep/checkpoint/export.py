"""`fp32_state_dict`: a model's full-precision weights, from two saved states."""

import copy
import re
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ampstep.checkpoint import tensors
from ampstep.checkpoint.checkpointer import checked_run
from ampstep.checkpoint.experts import stackings
from ampstep.checkpoint.outline import damaged, field, mismatch, section
from ampstep.compat.dcp_template import as_plain
from ampstep.compat.torch_internals import gathered, is_dtensor, local, without_wrappers
from ampstep.errors import list_names
from ampstep.storage.checksum import checksum_of
from ampstep.storage.split import LOW_DTYPES, nearest_weights
from ampstep.tensors.precision import HALF_DTYPES
from ampstep.tensors.shards import named_shard, shard_name
from ampstep.tensors.transfers import sendable
from ampstep.weights.names import bare_names, is_outside_model
from ampstep.weights.optimizer_files import EXTRAS, FiledMaster, masters_in, state_keys
from ampstep.weights.parameters import Slot
from ampstep.weights.saved_master import SavedMaster, is_rounding

_SAME_SAVE = "Pass the model's state and the step's from the same save, with no edit in between."
_STRETCH = 2**16
"""How many elements are compared at a time, so that a wrong tensor is soon rejected."""


@torch.no_grad()
def fp32_state_dict(model_state: Mapping[str, Any], step_state: Mapping[str, Any]) -> dict[str, Any]:
    """The model's state with every weight at its master's precision, ready to load into an fp32 model.

    The keys are those of `model_state`. Its other fp16 and bf16 tensors, such as frozen weights and buffers, are
    converted to fp32, and the rest is passed on without a copy. Neither argument is changed. If either has DTensors,
    all ranks must call this.

    Args:
        model_state: `model.state_dict()`, or the contents of a weights file.
        step_state: The `step.state_dict()` that was saved with it, Trainer's `ampstep.pt`, or a Lightning checkpoint.
            Or the `optimizer.state_dict()` that was saved with it, or a whole checkpoint that has such states.

    Raises:
        CheckpointError: The two were not saved together, a trained weight is missing, or the step had no model.
    """
    step_state = _checked_arguments(model_state, step_state)
    optimizers = [] if _is_steps(step_state) else _optimizers_in(step_state)
    run, masters = _as_a_steps(optimizers, model_state) if optimizers else _of_a_step(step_state)
    entries = {entry["name"]: entry for entry in run["parameters"] if entry["master_for"] is not None}
    weights = {key: value for key, value in model_state.items() if _is_weight(value)}
    if not any(map(is_dtensor, weights.values())):
        has_shards = any(map(is_dtensor, masters.values()))
        masters = {name: _whole(master) for name, master in masters.items()}
        if has_shards and not model_state:  # FSDP gives a gathered state only to rank 0.
            return {}

    tied, checksum = run.get("tied"), lru_cache(2)(_checksum)
    aliases = [alias for each in (tied or {}).values() for alias in each]
    keys = _keys_by_name([*(entry["name"] for entry in run["parameters"]), *aliases], weights)
    unclaimed = {key: weights[key] for key in weights.keys() - keys.values()}
    exact: dict[str, Tensor] = {}
    missing, wrong, edited, elements = [], [], 0, 0
    for name, entry in entries.items():
        master = _Master(entry, masters, checksum)
        found = [keys[each] for each in (name, *(tied or {}).get(name, ())) if each in keys]
        found = found or master.recognised_among(unclaimed)
        if not found and (
            parts := next((each for each in stackings(entry, unclaimed) if master.fits(each.whole)), None)
        ):
            exact |= parts.split(master.joined(parts.whole)[0])
            continue
        if not found:
            if master.saved is not None and not is_outside_model(name) and "low_bits" not in entry:
                missing.append(name)
            continue
        for key in found:
            if (shape := tuple(weights[key].shape)) != tuple(entry["shape"]):
                raise mismatch(f"{key} has shape {tuple(entry['shape'])} in it, and {shape} in model_state", _SAME_SAVE)
            if master.fits(weights[key]) is False:
                wrong.append(key)
        weight = weights[found[0]]
        twins = [key for key, other in unclaimed.items() if _is_tied(weight, other, is_recorded=tied is not None)]
        values, edits = master.joined(weight)
        exact |= dict.fromkeys([*found, *twins], values)
        edited, elements = edited + edits, elements + local(weight).numel()
    if missing:
        fix = "Pass the whole state_dict() of the model that the step was given, with the keys that it was saved with."
        raise mismatch(f"it has masters for {list_names(missing)}, and model_state has no such weights", fix)
    # Before version 3, a weight that was edited just before the save is not its master's rounding. Most must still be.
    if wrong and (step_state.get("version", 3) >= 3 or edited > elements / 2):
        raise mismatch(f"model_state has other values for {list_names(wrong)} than it was saved with", _SAME_SAVE)

    result = copy.copy(model_state) if isinstance(model_state, dict) else dict(model_state)  # This keeps `_metadata`.
    result.update(exact)
    result.update({key: result[key].float() for key in weights if result[key].dtype in HALF_DTYPES})
    return result


def _of_a_step(state: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, Any]]:
    """The state's `run` and its masters, with those of frozen weights among the others."""
    run, masters = checked_run(state), dict(section(state, "masters"))
    if not run["named"] and any(entry["master_for"] is not None for entry in run["parameters"]):
        fix = "Build a step with the model, load both states, and call ampstep.cast_model(model, torch.float32)."
        raise mismatch("its step was given no model, so it has no names for its masters", fix)
    frozen = {entry["name"]: entry for entry in run.get("frozen", ())}
    masters |= {name: entry["low_bits"] for name, entry in frozen.items()}
    return {**run, "parameters": [*run["parameters"], *frozen.values()]}, masters


def _optimizers_in(saved: object) -> list[Mapping[str, Any]]:
    """An optimizer's state itself, or those in a tool's whole checkpoint, where they may be in a list."""
    if isinstance(saved, Mapping) and "param_groups" in saved:
        return [saved]
    parts = saved.values() if isinstance(saved, Mapping) else saved if isinstance(saved, list) else ()
    return [state for part in parts for state in _optimizers_in(part)]


def _as_a_steps(
    states: list[Mapping[str, Any]], model_state: Mapping[str, Any]
) -> tuple[Mapping[str, Any], dict[str, Any]]:
    """As `_of_a_step`, for the states of optimizers. A master without a name is found by its values."""
    masters: dict[str, FiledMaster] = {}
    for number, state in enumerate(states):
        keys, given = state_keys(state), state.get(EXTRAS, {}).get("names") or [None] * len(state_keys(state))
        owner = f" of optimizer {number}" * (len(states) > 1)
        names = [
            name or (key if isinstance(key, str) else f"parameter {key}{owner}")
            for key, name in zip(keys, given, strict=False)
        ]
        masters |= {names[place] if names else given[place]: each for place, each in masters_in(state).items()}
    halves = {each.dtype for each in model_state.values() if _is_weight(each) and each.dtype in HALF_DTYPES}
    if halves and not masters and not any("complete" in state.get(EXTRAS, {}) for state in states):
        fix = "Save it from an optimizer that has a step. For a framework's folder, pass the contents of ampstep.pt."
        raise mismatch("it is an optimizer's state without masters", fix)
    dtype = str(torch.float16 if halves == {torch.float16} else torch.bfloat16)
    entries = [
        {"name": name, "shape": list(values.shape), "master_for": dtype, "master_bits": bits, "checksum": checksum}
        for name, (values, bits, checksum) in masters.items()
    ]
    return {"parameters": entries}, {name: each.values for name, each in masters.items()}


class _Master:
    """One entry of `run.parameters`, with the whole master or the low bits that were saved for it."""

    def __init__(
        self, entry: Mapping[str, Any], masters: Mapping[str, Any], checksum: Callable[..., int | None]
    ) -> None:
        self._entry, self._checksum, self._bits = entry, checksum, entry.get("master_bits")
        if entry["master_for"] not in map(str, HALF_DTYPES) or self._bits not in (None, 16, *LOW_DTYPES):
            raise damaged(f"run.parameters has a master of {self._bits!r} bits for {entry['master_for']}")
        self._dtype = getattr(torch, entry["master_for"].removeprefix("torch."))
        self.saved = None if self._bits == 16 else field(masters, entry["name"], "masters")

    def recognised_among(self, weights: Mapping[str, Tensor]) -> list[str]:
        """The key of the only weight that has this master's values. A file may have another name for it."""
        alike = {key: each for key, each in weights.items() if list(each.shape) == list(self._entry["shape"])}
        found = [key for key, each in alike.items() if not is_dtensor(each) and self.fits(each)]
        return found if len(found) == 1 else []

    def fits(self, weight: Tensor) -> bool | None:
        """Whether `weight` is the one that was saved, or `None` if there is no checksum that could tell."""
        if self._bits:
            expected = self._entry.get("checksum")
            found = None if expected is None else self._checksum(weight, self._entry.get("checksum_of"))
            return None if found is None else found == expected
        stretches = (each.reshape(-1).split(_STRETCH) for each in (local(weight), self._shard_for(weight)))
        return all(is_rounding(values, master, self._dtype).all() for values, master in zip(*stretches, strict=True))

    def joined(self, weight: Tensor) -> tuple[Tensor, int]:
        """The master, placed like `weight`, and the number of elements where an edit of the weight has won over it."""
        values, master = local(weight), None if self.saved is None else self._shard_for(weight)
        exact = SavedMaster(master, self._dtype).joined_with(nearest_weights(values) if self._bits else values)
        return _slot(weight).distributed(exact), 0 if master is None or self._bits else int((exact != master).sum())

    def _shard_for(self, weight: Tensor) -> Tensor:
        slot, dtype = _slot(weight), LOW_DTYPES.get(self._bits or 0, torch.float32)
        saved = tensors.checked(self.saved, slot, f"masters.{self._entry['name']}", str(dtype), bool(self._bits))
        return tensors.shard_of(saved, slot).to(local(weight).device, dtype)


def _checked_arguments(model_state: object, step_state: object) -> Mapping[str, Any]:
    """Returns the step's state, which Lightning keeps under the name of its precision plugin."""
    if not (isinstance(model_state, Mapping) and isinstance(step_state, Mapping)):
        kinds = f"{type(model_state).__name__} and {type(step_state).__name__}"
        raise TypeError(f"fp32_state_dict takes model.state_dict() and step.state_dict(), got {kinds}.")
    if _is_steps(model_state):
        raise TypeError("model_state is a step's state. The order is fp32_state_dict(model_state, step_state).")
    if model_state and not any(isinstance(each, Tensor) for each in model_state.values()):
        raise TypeError(
            f"model_state has no tensors, but {list_names(list(map(str, model_state)))}. Pass the part of it that is "
            "the model's state_dict(), which is checkpoint['state_dict'] under Lightning."
        )
    inside = [each for each in step_state.values() if _is_steps(each)]
    return inside[0] if len(inside) == 1 else step_state


def _is_steps(state: object) -> bool:
    return isinstance(state, Mapping) and "version" in state and isinstance(state.get("run"), tuple | list)


def _is_weight(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _keys_by_name(names: Collection[str], keys: Collection[str]) -> dict[str, str]:
    """The model's key for each of the step's names that has one, by the spelling that matches most of them."""

    def as_peft_saves(each: Collection[str]) -> dict[str, str]:
        return {name: re.sub(r"\.(modules_to_save\.)?default\b", "", bare) for name, bare in bare_names(each).items()}

    matches = []
    for spell in (lambda each: {name: without_wrappers(name) for name in each}, bare_names, as_peft_saves):
        by_spelling = {spelled: key for key, spelled in spell(keys).items()}
        matches.append({name: by_spelling[spelled] for name, spelled in spell(names).items() if spelled in by_spelling})
    return max(matches, key=len)


def _is_tied(weight: Tensor, other: Tensor, is_recorded: bool) -> bool:
    """Whether the two share their memory or, if the checkpoint has no record of ties, are equal matrices.

    Tied weights are separate copies in a state that was gathered or converted.
    """
    one, two = local(weight), local(other)
    may_be = one.data_ptr() == two.data_ptr() or (not is_recorded and one.ndim > 1)
    return may_be and one.numel() > 0 and (one.dtype, one.device) == (two.dtype, two.device) and torch.equal(one, two)


def _checksum(weight: Tensor, shard: str | None) -> int | None:
    """The checksum of that shard of `weight`, or of all of it. It is `None` if this rank does not have the shard."""
    part: Tensor | None
    if shard is None:
        part = _whole(weight)
    elif is_dtensor(weight):
        part = local(weight) if shard == shard_name(weight) else None
    else:
        part = named_shard(weight, shard)
    return None if part is None else checksum_of(nearest_weights(part))


def _whole(tensor: Any) -> Any:
    if not is_dtensor(tensor):
        return tensor
    tensor = as_plain(tensor)
    return gathered(sendable(tensor).to(tensor.device_mesh.device_type)).to("cpu", tensor.dtype)


def _slot(weight: Tensor) -> Slot:
    return Slot("", weight, weight, is_dtensor(weight))
