"""`step.state_dict()` and `step.load_state_dict()`: first every check, then every change."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ampstep._log import Log, annotate
from ampstep.checkpoint import VERSION
from ampstep.checkpoint.optimizer_state import check_optimizers
from ampstep.checkpoint.outline import damaged, field, mismatch, seal, unseal, without_empty
from ampstep.checkpoint.section import Draft, Saved, Section
from ampstep.compat.optimizers import ignores_order
from ampstep.compat.signals import Uninterrupted
from ampstep.tensors.precision import Precision
from ampstep.weights.names import matching_names, tied_names
from ampstep.weights.parameters import ParameterSet, Slot


class Checkpointer:
    """Saves and loads `sections`, in order.

    The `stateful` section is loaded first, since it runs the user's code, which may refuse after the checks.
    """

    def __init__(self, parameters: ParameterSet, sections: Sequence[Section], stateful: Section, log: Log) -> None:
        self._parameters, self._sections, self._stateful, self._log = parameters, sections, stateful, log

    def save(self, draft: Draft) -> dict[str, Any]:
        for section in (*self._sections, self._stateful):
            section.save(draft)
        draft.run["tied"] = tied_names(self._parameters.model)
        # An earlier release can read all that version 3 holds.
        version = VERSION if "frozen" in draft.run or "has_pairs" in draft.run else 3
        return without_empty({"version": version, "run": seal(draft.run, "run", self._log), **draft.state})

    def load(self, state: Mapping[str, Any], strict: bool, has_optimizer_state: bool) -> None:
        saved = self._matched(state, strict, has_optimizer_state)
        loads = [section.prepare_load(saved) for section in self._sections]
        load_stateful = self._stateful.prepare_load(saved)

        with Uninterrupted(), torch.no_grad():
            load_stateful()
            try:
                for load in loads:
                    load()
            except BaseException as error:
                annotate(
                    error,
                    f"{type(error).__name__} interrupted step.load_state_dict() after its checks. The checkpoint is "
                    "partly loaded: load it again before training.",
                )
                raise

    def section(self, kind: type[Section]) -> Section:
        return next(each for each in self._sections if isinstance(each, kind))

    def load_only(self, kind: type[Section], state: Mapping[str, Any]) -> None:
        """Loads the section of that class, and leaves the rest of the step as it is."""
        load = self.section(kind).prepare_load(self._matched(state, strict=False, has_optimizer_state=False))
        with Uninterrupted(), torch.no_grad():
            load()

    def _matched(self, state: Mapping[str, Any], strict: bool, has_optimizer_state: bool) -> Saved:
        run = checked_run(state)
        check_optimizers(self._parameters, run["optimizers"])
        run = {**run, "parameters": _in_the_steps_order(self._parameters, run)}
        return Saved(state, run, _match_parameters(self._parameters, run), strict, has_optimizer_state)


def checked_run(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """The unsealed `run` of a state, if this release can read its version."""
    _check_version(state)
    run: Mapping[str, Any] = unseal(field(state, "run"), "run")
    if run["precision"] not in [mode.value for mode in Precision]:
        raise damaged(f"run.precision is {run['precision']!r}")
    return run


def _check_version(state: object) -> None:
    if isinstance(state, Mapping) and "version" not in state:
        if "param_groups" in state:
            raise mismatch(
                "it is an optimizer's state", "Give it to optimizer.load_state_dict, after building the step."
            )
        if "_growth_tracker" in state:
            raise mismatch("it is a GradScaler's state", "Load it into a GradScaler, and pass that as loss_scale.")
    version = field(state, "version")
    if type(version) is not int or version < 1:
        raise damaged(f"version is {version!r}")
    if version > VERSION:
        raise mismatch(f"its format version is {version}, and this release reads up to {VERSION}", "Upgrade ampstep.")


def _in_the_steps_order(parameters: ParameterSet, run: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The entries of `run.parameters`, sorted by name into the order of the step's slots.

    A group that was made from a set has another order in each process. Sorting is safe only for optimizers that keep
    all of a parameter's state under that parameter.
    """
    entries: list[Mapping[str, Any]] = run["parameters"]
    if not (run["named"] and parameters.model is not None and all(map(ignores_order, parameters.optimizers))):
        return entries
    places = list(zip(parameters.slots, entries, strict=True))
    own = _own_names(parameters, run)
    by_name = {(slot.group, own.get(entry["name"])): entry for slot, entry in places}
    return [by_name.get((slot.group, slot.name), entry) for slot, entry in places]


def _own_names(parameters: ParameterSet, run: Mapping[str, Any]) -> dict[str, str]:
    """The step's name for each saved one. Only one of the two runs may have had a wrapper such as `nn.DataParallel`."""
    return matching_names((entry["name"] for entry in run["parameters"]), (slot.name for slot in parameters.slots))


def _match_parameters(parameters: ParameterSet, run: Mapping[str, Any]) -> dict[Slot, str]:
    """Parameters are matched by their order in the optimizers. Names must agree if both steps had a model."""
    names, own = {}, _own_names(parameters, run)
    for slot, saved in zip(parameters.slots, run["parameters"], strict=True):
        is_same = slot.name in (saved["name"], own.get(saved["name"]))
        if run["named"] and parameters.model is not None and not is_same:
            raise mismatch(f"it has parameter {saved['name']} where the step has {slot.name}")
        if tuple(saved["shape"]) != slot.parameter.shape:
            raise mismatch(
                f"{slot.name} has shape {tuple(saved['shape'])} in it, and {tuple(slot.parameter.shape)} here"
            )
        if not isinstance(dtype := getattr(torch, saved["dtype"].removeprefix("torch."), None), torch.dtype):
            raise damaged(f"run.parameters has the dtype {saved['dtype']!r}")
        if dtype.is_complex != slot.parameter.is_complex():
            raise mismatch(f"{slot.name} is complex in only one of them")
        names[slot] = saved["name"]
    return names
