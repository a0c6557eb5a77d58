"""Reading what releases up to 0.3.0 have pickled, which is every object inside a step, by its module and class.

This module reads only the attributes that those objects had. If you delete or move a class that such a pickle names,
or a method of one, list it here. tests/checkpoint/test_old_pickles.py shows whether you must.
"""

import copy
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from ampstep._log import Log
from ampstep.checkpoint.open_window import content_of
from ampstep.checkpoint.outline import seal
from ampstep.compat.frameworks import bare_optimizer
from ampstep.compat.torch_internals import local
from ampstep.gradients.window import Window
from ampstep.hooks.attached import Attachable, HookContext
from ampstep.weights.kept import ATTRIBUTE, keep
from ampstep.weights.saved_master import SavedMaster

_GONE_MODULES = """
    adaptive_clip clipping decay diagnosis precision scaling weak_hook casting.cast casting.forward core.buffers
    core.compact core.frameworks core.layout core.log core.norms core.parameters core.precision core.state
    core.state_probe core.weak_hook core.window backends.accumulator backends.apex backends.compact_state
    backends.folding backends.fp32_state backends.hogwild backends.loaded_masters backends.master_edits backends.native
    backends.peers backends.placement backends.split_masters backends.weights compat.framework_checkpoints
    engines.compact_state integrations.lightning.exact_weights weights.fp32_state weights.master weights.model_weights
    integrations.accelerate.prepared_step
"""
# These have the classes of those modules that users hold, or that their models do.
_HOMES = "", ".compat.weak_hook", ".tensors.precision", ".weights.autocast_forward"


class _Gone:
    """Stands in for a class that no longer exists, and keeps what the pickle has for it."""

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __new__(cls, *_: object) -> "_Gone":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state[1] if isinstance(state, tuple) else state)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._any_method

    def _any_method(self, *_: object) -> None:
        pass

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


class _WithLowBits(_Gone):
    """A `Master`, an `ExactWeight` or a `Slot` of 0.2.0. Its weight gets the low bits at once."""

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        old = vars(self)
        tensors = (old.get(name) for name in ("values", "master", "low"))
        found = next((local(each) for each in tensors if isinstance(each, torch.Tensor)), None)
        if found is not None or old.get("saved") is not None:
            fields = {"parked": found} | ({} if old.get("saved") is None else {"saved": vars(old["saved"])})
            vars(old["weight"] if "weight" in old else old["parameter"])[ATTRIBUTE] = fields


def _find(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    if name == "PreparedStep":
        return import_module("ampstep.integrations.driven_step").DrivenStep
    homes = (vars(import_module(f"ampstep{each}")) for each in _HOMES)
    gone = _WithLowBits if name in ("Master", "ExactWeight", "Slot") else _Gone
    return next((home[name] for home in homes if name in home), gone)


# pickle looks a class up in `sys.modules`, so each module that is gone gets a stand-in there.
for _name in _GONE_MODULES.split():
    sys.modules[f"ampstep.{_name}"] = _module = ModuleType(f"ampstep.{_name}")
    vars(_module)["__getattr__"] = _find


def in_todays_form(step: object, inner: Any, rebuild: object) -> dict[str, Any]:
    parameters, pipeline, skips, window = inner.parameters, inner.pipeline, inner.skips, Window()
    vars(window).update(vars(inner.state.window))
    scale, salt = vars(inner.scale), vars(vars(pipeline.updater).get("_compact", _Gone())).get("salt")
    counters = {"value": "_value", "good_updates": "_good_updates", "overflows": "_overflows"}
    run = {
        "precision": inner.precision.value,
        "scale": {name: scale[old] for name, old in counters.items()} if "_settings" in scale else None,
        **{name: getattr(skips, name) for name in ("updates", "skips", "skips_in_a_row")},
        "accumulation_steps": inner.state.accumulation_steps,
        "built_with_accumulation_steps": inner.checkpointer._sections[0]._built_with,
        **({} if salt is None else {"salt": salt.value, "previous_salt": salt.previous}),
        "pending": window.pending,
        "world_size": 1,
        "sharded": False,
        "ranks": {},
    }
    content = content_of(window, parameters.slots) if window.pending else None
    _let_masters_wait(vars(inner.weights), parameters.slots)
    for hook in inner.hooks.all:
        if isinstance(hook, Attachable) and "_context" not in vars(hook):
            vars(hook)["_context"] = context = HookContext.__new__(HookContext)
            context.__setstate__({"step": step, "parameters": parameters})
    return {
        "arguments": _arguments(inner, run) | {"precision": run["precision"] if rebuild is None else "auto"},
        "names": [(slot.parameter, slot.name) for slot in parameters.slots],
        "state": {"version": 3, "run": run, "window": seal(content, "window", Log())},
    }


def _arguments(inner: Any, run: dict[str, Any]) -> dict[str, Any]:
    parameters, pipeline = inner.parameters, inner.pipeline
    scale, decay = vars(inner.scale), pipeline.updater._decay
    wrappers = {
        bare_optimizer(each): each for each in vars(vars(inner).get("framework", _Gone())).get("_optimizers", ())
    }
    pairs = vars(inner.micro_batches.backend).get("_pairs")
    fixed_scale = scale["_value"] if inner.scale.in_use else GradScaler("cpu", enabled=False)
    return {
        "optimizer": [wrappers.get(each, each) for each in parameters.optimizers],
        "model": parameters.model,
        "loss_scale": scale.get("_scaler") or scale.get("_settings") or fixed_scale,
        "accumulation_steps": run["built_with_accumulation_steps"],
        "max_grad_norm": None,
        "clip": inner.checkpointer._stateful._objects["clip"][0] or vars(pipeline.clipper).get("_settings"),
        "weight_decay": None if not decay._active else "decouple" if decay._rate is None else decay._rate,
        "no_decay": parameters._no_decay,
        "scheduler": pipeline.schedulers.all,
        "hooks": inner.hooks.all,
        "on_nonfinite": "raise" if inner.skips._raises else "skip",
        "max_consecutive_skips": inner.skips._patience,
        # Only the shared model's parameters were kept, so they are put into a copy of the worker's.
        "shared_model": pairs and copy.deepcopy(parameters.model, {id(own): shared for shared, own in pairs.items()}),
        "reevaluate": inner.state.reevaluates,
        "cuda_sync": pipeline.cuda_sync,
        "engine": inner.engines._requested,
        "on_stray_grad": inner.micro_batches.strays._action,
        "storage": next(iter(vars(parameters).get("storages", {}).values()), None),
    }


def _let_masters_wait(weights: dict[str, Any], slots: list[Any]) -> None:
    """A step that had loaded a checkpoint may have been waiting for its model."""
    for slot in slots:
        if (saved := vars(slot).get("_saved")) is not None:
            keep(slot.parameter).saved = saved
    if "_at_rest" not in weights or "loaded" not in weights["_at_rest"].arguments[0]:
        return
    loaded = vars(weights["_loaded"])
    waiting = {slot: (keep(slot.parameter).parked, slot.parameter.dtype) for slot in slots} | loaded["converting"]
    waiting |= {slot: (low, torch.bfloat16) for slot, low in loaded.get("low_bits", {}).items()}
    for slot, (values, dtype) in waiting.items():
        if values is not None:
            kept = keep(slot.parameter)
            kept.parked, kept.saved = None, SavedMaster(values.cpu(), dtype, is_recognisable=False)
