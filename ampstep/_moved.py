"""Opening what earlier releases have pickled. A pickle names the module of each class in it, and its attributes."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from ampstep._log import Log
from ampstep.engines.compact_state import CompactState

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
    "backends.loaded_masters": "weights.loaded_masters",
    "backends.master_edits": "weights.master_edits",
    "backends.native": "gradients.native",
    "backends.peers": "weights.peers",
    "backends.placement": "weights.placement",
    "backends.split_masters": "weights.split_masters",
    "backends.weights": "weights.model_weights",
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

for _old, _homes in _MODULES.items():
    _module = sys.modules[f"ampstep.{_old}"] = ModuleType(f"ampstep.{_old}")
    for _home in _homes.split():
        vars(_module).update({k: v for k, v in vars(import_module(f"ampstep.{_home}")).items() if k[:2] != "__"})


def upgrade(inner: Any) -> None:
    """Gives the components of an unpickled step what they lacked in the release that pickled them."""
    updater = inner.pipeline.updater
    if not hasattr(updater, "_compact"):
        compact = vars(inner.weights).pop("state", None) or CompactState(inner.parameters, Log())
        _, masters, optimizers, _ = inner.checkpointer._sections
        updater._compact, updater._skips, optimizers._compact = compact, inner.skips, compact
        masters._engines, masters._salt = inner.engines, compact.salt
