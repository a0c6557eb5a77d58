"""`step.load_state_dict()`: first every check, then every change."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ampstep._build import Parts
from ampstep.checkpoint import VERSION, optimizer_state, tensors
from ampstep.checkpoint import stateful as companions
from ampstep.checkpoint.open_window import restored_window
from ampstep.checkpoint.outline import damaged, field, mismatch, section, unseal
from ampstep.core.interrupts import Uninterrupted
from ampstep.core.log import annotate
from ampstep.core.parameters import Slot
from ampstep.core.precision import Precision
from ampstep.core.window import Window
from ampstep.errors import CheckpointError

_HALF_DTYPES = {str(dtype): dtype for dtype in (torch.float16, torch.bfloat16)}
_COUNTERS = ("updates", "skips", "skips_in_a_row", "pending")


def load_state(parts: Parts, state: Mapping[str, Any]) -> None:
    parts.check_free("load_state_dict()", CheckpointError)
    parts.parameters.refresh()
    parts.weights.publish_edits()
    parts.weights.refresh()
    _check_version(state)
    run = unseal(field(state, "run"), "run")
    _check_run(parts, run)
    optimizer_state.check_optimizers(parts.parameters, run["optimizers"])
    names = _match_parameters(parts, run)
    masters = _checked_masters(parts, run, section(state, "masters"))
    window = restored_window(parts, state, run, names)
    load_optimizers = optimizer_state.prepare_load(parts.parameters, run, section(state, "optimizer_state"), names)
    load_companions = companions.prepare_load(parts, run["companions"], section(state, "companion_tensors"), names)

    with Uninterrupted(), torch.no_grad():
        load_companions()  # First: the only part that can still refuse.
        try:
            _load_masters(parts, run, masters)
            load_optimizers()
            parts.parameters.refresh()
            _load_progress(parts, run)
            _load_window(parts, window, same_mode=Precision(run["precision"]).with_masters is parts.mode.with_masters)
        except BaseException as error:
            annotate(
                error,
                f"{type(error).__name__} interrupted step.load_state_dict() after its checks. The checkpoint is partly "
                "loaded: load it again before training.",
            )
            raise


def _load_progress(parts: Parts, run: Mapping[str, Any]) -> None:
    parts.scale.forget_window()
    if run["scale"] is not None:
        parts.scale.load_state_dict(run["scale"])
    parts.ranks.forget_window()
    parts.ranks.load_state_dict(run["ranks"])
    tally = parts.tally
    tally.updates, tally.skips, tally.skips_in_a_row = run["updates"], run["skips"], run["skips_in_a_row"]
    # A changed argument is deliberate, as when the number of ranks changes.
    if run["built_with_accumulation_steps"] == parts.built_with_accumulation_steps:
        parts.accumulation_steps = run["accumulation_steps"]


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


def _check_run(parts: Parts, run: Mapping[str, Any]) -> None:
    for name in _COUNTERS:
        _check_count(field(run, name, "run"), f"run.{name}")
    for name in ("world_size", "accumulation_steps", "built_with_accumulation_steps"):
        if field(run, name, "run") is not None:
            _check_count(run[name], f"run.{name}", least=1)
    if run["precision"] not in [mode.value for mode in Precision]:
        raise damaged(f"run.precision is {run['precision']!r}")
    if (scale := run["scale"]) is not None:
        if not 0 < scale["value"] < math.inf:
            raise damaged(f"run.scale.value is {scale['value']!r}")
        for name in ("good_updates", "overflows"):
            if not 0 <= scale[name] < math.inf:
                raise damaged(f"run.scale.{name} is {scale[name]!r}")
    if parts.mode is Precision.APEX and run["precision"] != "apex":
        raise mismatch(
            f"it was saved with precision={run['precision']!r}, which has no meaning for apex's masters and scale",
            "Resume without apex.",
        )
    if run["pending"] and parts.reevaluates:
        raise mismatch("it has an open window, and this optimizer re-evaluates the loss")


def _check_count(value: object, path: str, least: int = 0) -> None:
    if type(value) is not int or value < least:
        raise damaged(f"{path} is {value!r}")


def _match_parameters(parts: Parts, run: Mapping[str, Any]) -> dict[Slot, str]:
    """Parameters are matched by their order in the optimizers. Names must agree if both steps had a model."""
    names = {}
    for slot, saved in zip(parts.parameters.slots, run["parameters"], strict=True):
        if run["named"] and parts.parameters.model is not None and saved["name"] != slot.name:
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


def _checked_masters(
    parts: Parts, run: Mapping[str, Any], saved: Mapping[str, Any]
) -> dict[Slot, tuple[Tensor, torch.dtype]]:
    masters = {}
    for slot, entry in zip(parts.parameters.slots, run["parameters"], strict=True):
        name, dtype = entry["name"], entry["master_for"]
        if parts.mode is Precision.APEX and (dtype is None) != (parts.weights.master_of(slot) is None):
            raise mismatch(f"{name} has a master in only one of them", "Use the opt_level that it was saved with.")
        if dtype is None:
            continue
        if dtype not in _HALF_DTYPES:
            raise damaged(f"run.parameters has a master for {dtype}")
        if name not in saved:
            raise damaged(
                f"masters.{name} is missing. torch.distributed.checkpoint loads masters only into a step that has "
                "them: load in the mode that saved it, with that parameter unfrozen"
            )
        master = tensors.checked(saved[name], slot, f"masters.{name}", str(torch.float32))
        masters[slot] = tensors.shard_of(master, slot), _HALF_DTYPES[dtype]
    return masters


def _load_masters(parts: Parts, run: Mapping[str, Any], saved: dict[Slot, tuple[Tensor, torch.dtype]]) -> None:
    entries = zip(parts.parameters.slots, run["parameters"], strict=True)
    parts.weights.load_masters(saved, [s for s, entry in entries if s not in saved and entry["dtype"] in _HALF_DTYPES])


def _load_window(parts: Parts, window: Window, same_mode: bool) -> None:
    parts.parameters.clear_grads()
    parts.access.window = window
    if window.pending and not same_mode:
        # The remaining micro-batches need this mode's scale, so the sums so far are brought to it.
        old = window.scale
        window.open(parts.scale.open_window(), parts.scale.in_gradients)
        parts.accumulator.make_editable(window)
        window.rescale(window.scale / old)
