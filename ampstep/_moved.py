"""Opening what earlier releases have pickled. A pickle names the module of each class in it, and its attributes."""

import sys
from dataclasses import fields
from enum import Enum
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from ampstep.compat.torch_internals import local
from ampstep.engines.compact_state import CompactState
from ampstep.weights import resuming
from ampstep.weights.model_weights import ModelWeights
from ampstep.weights.parameters import Slot
from ampstep.weights.saved_master import SavedMaster

# For each module that is gone, the ones that have its classes now.
_MODULES = {
    "adaptive_clip": "policies.adaptive_clip",
    "clipping": "policies.clipping",
    "decay": "policies.decay",
    "diagnosis": "diagnostics.diagnosis",
    "precision": "weights.casting",
    "scaling": "policies.loss_scale",
    "weak_hook": "compat.weak_hook",
    "backends.accumulator": "gradients.accumulator",
    "backends.apex": "compat.apex gradients.apex policies.apex_scale weights.apex",
    "backends.compact_state": "engines.compact_state",
    "backends.folding": "gradients.accumulator",
    "backends.fp32_state": "weights.fp32_state",
    "backends.hogwild": "gradients.hogwild",
    "backends.native": "gradients.native",
    "casting.cast": "weights.casting",
    "casting.forward": "weights.autocast_forward",
    "core.buffers": "weights.buffers",
    "core.compact": "storage.compact",
    "core.frameworks": "compat.frameworks",
    "core.layout": "tensors.layout",
    "core.log": "_log",
    "core.norms": "gradients.norms",
    "core.parameters": "weights.parameters",
    "core.precision": "tensors.precision",
    "core.state": "gradients.step_state",
    "core.state_probe": "weights.state_probe",
    "core.weak_hook": "compat.weak_hook",
    "core.window": "gradients.window",
}


class _Gone:
    """Stands in for a class that no longer exists, and keeps the attributes that the pickle has for it."""

    def __new__(cls, *_: object) -> "_Gone":
        return super().__new__(cls)


class _OldSlot(Slot):
    """A slot that held its master's tensors itself. Until `_upgrade_weights` runs, `master` is a dict of those."""

    __slots__ = ()

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        old = {"position": 0, "storage": None, "_saved": None, "master_bits": 0, "low": None} | state[1]
        old["master"] = old["place"] and {name: old[name] for name in ("master", "master_bits", "low", "place")}
        for field in fields(Slot):
            setattr(self, field.name, old[field.name])
        self.__class__ = Slot  # type: ignore[assignment]


class _Holding(Enum):
    """What the model's parameters held. A pickle has one of these two values."""

    OWN = "the run's weights"
    LOADING = "perhaps another run's: the step has loaded a checkpoint, and not updated since"


_CLASSES: dict[str, dict[str, type]] = {
    "backends.loaded_masters": {"LoadedMasters": _Gone},
    "backends.master_edits": {"MasterWatcher": _Gone},
    "backends.peers": {"Peers": _Gone},
    "backends.placement": {"Placement": _Gone},
    "backends.split_masters": {"Ties": _Gone},
    "backends.weights": {"Holding": _Holding, "ModelWeights": ModelWeights},
    "core.parameters": {"Slot": _OldSlot},
}

# pickle looks a class up in `sys.modules`, so each old module gets a stand-in there.
for _old in _MODULES | _CLASSES:
    _module = sys.modules[f"ampstep.{_old}"] = ModuleType(f"ampstep.{_old}")
    for _home in _MODULES.get(_old, "").split():
        vars(_module).update({k: v for k, v in vars(import_module(f"ampstep.{_home}")).items() if k[:2] != "__"})
    vars(_module).update(_CLASSES.get(_old, {}))


def upgrade(inner: Any) -> None:
    """Gives the components of an unpickled step what they lacked in the release that pickled them."""
    updater, log = inner.pipeline.updater, inner.checkpointer._log
    if not hasattr(updater, "_compact"):  # The pickle is from before checkpoint format 3.
        compact = vars(inner.weights).get("state") or CompactState(inner.parameters, log)
        _, masters, optimizers, _ = inner.checkpointer._sections
        updater._compact, updater._skips, optimizers._compact = compact, inner.skips, compact
        masters._engines, masters._salt = inner.engines, compact.salt
        _upgrade_weights(inner.weights, inner.parameters.slots, log)


def _upgrade_weights(weights: Any, slots: list[Any], log: Any) -> None:
    old, held = dict(vars(weights)), {slot: slot.master for slot in slots if slot.master}
    vars(weights).clear()
    for slot in slots:
        slot.master = None
    weights.__init__(old["_parameters"], old["_engines"], old["_precision"], log, old["_before_change"])
    weights.refresh(list(held))
    saved = {}
    for slot, tensors in held.items():
        values = tensors["low"] if tensors["master"] is None else tensors["master"]
        if slot.master is not None and values is not None:
            saved[slot] = SavedMaster(local(values).cpu(), tensors["place"].dtype, is_recognisable=False)
    # These had been loaded from a checkpoint of another precision or storage, and were waiting for the model.
    loaded = vars(old["_loaded"])
    low_bits = {slot: (low, torch.bfloat16) for slot, low in loaded.get("low_bits", {}).items()}
    for slot, (values, dtype) in (loaded["converting"] | low_bits).items():
        saved[slot] = SavedMaster(values, dtype, is_recognisable=False)
    resuming.begin(saved)
    resuming.restore(slots)
    weights._has_loaded = old["_at_rest"].name == "LOADING"
    if not weights._has_loaded:
        resuming.end(slots, log)
