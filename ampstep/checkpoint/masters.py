"""The parameters' description, and their masters."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ampstep.checkpoint import VERSION, salt, tensors
from ampstep.checkpoint.outline import damaged, mismatch, section, snapshot
from ampstep.checkpoint.section import Draft, Saved, Section
from ampstep.compat.dcp_template import as_template
from ampstep.engines.selection import Engines
from ampstep.storage.salt import Salt
from ampstep.storage.split import BITS_WITH, LOW_DTYPES
from ampstep.tensors.precision import HALF_DTYPES, Precision
from ampstep.weights.loaded_masters import SavedMaster
from ampstep.weights.model_weights import ModelWeights
from ampstep.weights.parameters import ParameterSet, Slot

_HALF_DTYPES = {str(dtype): dtype for dtype in HALF_DTYPES}


class MasterSection(Section):
    """`masters`, and what `run` says about the parameters and their rounding."""

    def __init__(
        self, parameters: ParameterSet, weights: ModelWeights, precision: Precision, engines: Engines, salt: Salt
    ) -> None:
        self._engines, self._salt = engines, salt
        self._parameters, self._weights, self._precision = parameters, weights, precision

    def save(self, draft: Draft) -> None:
        # Edits of the weights are not looked for: they are in the model's state, and are found after loading.
        self._catch_up()
        slots = self._parameters.slots
        masters = {slot: saved for slot in slots if (saved := self._weights.to_save(slot)) is not None}
        described = [_described(slot, masters.get(slot)) for slot in slots]
        if self._parameters.storages:
            draft.version = VERSION
            salt.save(self._salt, draft)
        draft.run.update(
            precision=self._precision.value, named=self._parameters.model is not None, parameters=described
        )
        draft.state["masters"] = {
            slot.name: as_template(snapshot(master)) if draft.is_fresh else snapshot(master)
            for slot, (master, _) in masters.items()
        }

    def prepare_load(self, saved: Saved) -> Callable[[], None]:
        self._catch_up()
        under_apex = self._precision is Precision.APEX
        if under_apex and saved.run["precision"] != Precision.APEX.value:
            raise mismatch(
                f"it was saved with precision={saved.run['precision']!r}, which has no meaning for apex's masters and "
                "scale",
                "Resume without apex.",
            )
        offered, masters, without_low_bits = section(saved.state, "masters"), {}, []
        for slot, entry in zip(self._parameters.slots, saved.run["parameters"], strict=True):
            if under_apex and (entry["master_for"] is None) != (self._weights.master_of(slot) is None):
                fix = "Use the opt_level that it was saved with."
                raise mismatch(f"{entry['name']} has a master in only one of them", fix)
            if entry.get("master_bits") == 16 or (slot.split_bits == 16 and entry["name"] not in offered):
                without_low_bits.append(slot)
            elif entry["master_for"] is not None:
                masters[slot] = _checked_master(offered, entry, slot)
            elif entry["dtype"] in _HALF_DTYPES:  # It was frozen. The low bits of an fp32 run come with the model.
                without_low_bits.append(slot)
        load_salt = salt.prepare_load(self._salt, saved)

        def load() -> None:
            load_salt()
            self._engines.forget_weights()
            self._weights.load_masters(masters, without_low_bits)

        return load

    def _catch_up(self) -> None:
        self._weights.publish_edits()
        self._weights.refresh()


def _described(slot: Slot, saved: SavedMaster | None) -> dict[str, Any]:
    entry = {
        "name": slot.name,
        "shape": list(slot.parameter.shape),
        "dtype": str(slot.exact_dtype),
        "master_for": None if saved is None else str(saved[1]),
    }
    if bits := slot.master_bits if saved is None else BITS_WITH.get(saved[0].dtype):
        return entry | {"master_for": str(torch.bfloat16), "master_bits": bits}
    return entry


def _checked_master(offered: Mapping[str, Any], entry: Mapping[str, Any], slot: Slot) -> SavedMaster:
    name, dtype = entry["name"], entry["master_for"]
    if dtype not in _HALF_DTYPES:
        raise damaged(f"run.parameters has a master for {dtype}")
    if name not in offered:
        raise damaged(
            f"masters.{name} is missing. torch.distributed.checkpoint loads masters only into a step that has "
            "them: load in the mode that saved it, with that parameter unfrozen"
        )
    bits = entry.get("master_bits")
    if bits is not None and (bits not in LOW_DTYPES or _HALF_DTYPES[dtype] is not torch.bfloat16):
        raise damaged(f"run.parameters has a master of {bits!r} bits for {dtype}")
    stored = LOW_DTYPES.get(bits or 0, torch.float32)
    master = tensors.checked(offered[name], slot, f"masters.{name}", str(stored), is_compact=bits is not None)
    return tensors.shard_of(master, slot).to(stored), _HALF_DTYPES[dtype]
