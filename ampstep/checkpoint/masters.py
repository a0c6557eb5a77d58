"""The part of a checkpoint that describes the parameters and holds their masters."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ampstep.checkpoint import salt, tensors
from ampstep.checkpoint.outline import damaged, mismatch, section, snapshot
from ampstep.checkpoint.section import Draft, Saved, Section
from ampstep.compat.dcp_template import as_template
from ampstep.engines.selection import Engines
from ampstep.engines.torch import engine as torch_engine
from ampstep.storage.salt import Salt
from ampstep.storage.split import LOW_DTYPES
from ampstep.tensors.precision import HALF_DTYPES, Precision
from ampstep.weights.model_weights import ModelWeights
from ampstep.weights.parameters import ParameterSet, Slot
from ampstep.weights.saved_master import SavedMaster

_HALF_DTYPES = {str(dtype): dtype for dtype in HALF_DTYPES}


class MasterSection(Section):
    """Saves and loads `state["masters"]`, and the fields of `run` that describe the parameters and the salt."""

    def __init__(
        self, parameters: ParameterSet, weights: ModelWeights, precision: Precision, engines: Engines, salt: Salt
    ) -> None:
        self._engines, self._salt = engines, salt
        self._parameters, self._weights, self._precision = parameters, weights, precision

    def save(self, draft: Draft) -> None:
        self._weights.reconcile(torch_engine)  # A save must not wait for a compiler, or fail with a kernel's trial.
        slots = self._parameters.slots
        masters = {slot: SavedMaster.of(slot.master) for slot in slots if slot.master is not None}
        described = [_described(slot, masters.get(slot)) for slot in slots]
        if self._parameters.storages:
            salt.save(self._salt, draft)
        draft.run.update(
            precision=self._precision.value, named=self._parameters.model is not None, parameters=described
        )
        stored = {slot.name: slot.distributed(each.values) for slot, each in masters.items() if each.values is not None}
        draft.state["masters"] = {
            name: as_template(snapshot(each)) if draft.is_fresh else draft.on_cpu(each) for name, each in stored.items()
        }

    def prepare_load(self, saved: Saved) -> Callable[[], None]:
        self._weights.publish_edits()
        self._weights.refresh()
        under_apex = self._precision is Precision.APEX
        if under_apex and saved.run["precision"] != Precision.APEX.value:
            raise mismatch(
                f"it was saved with precision={saved.run['precision']!r}, which has no meaning for apex's masters and "
                "scale",
                "Resume without apex.",
            )
        offered = section(saved.state, "masters")
        masters: dict[Slot, SavedMaster | None] = {}
        for slot, entry in zip(self._parameters.slots, saved.run["parameters"], strict=True):
            if under_apex and (entry["master_for"] is None) != (slot.master is None):
                fix = "Use the opt_level that it was saved with."
                raise mismatch(f"{entry['name']} has a master in only one of them", fix)
            if entry["master_for"] is not None:
                masters[slot] = _checked_master(offered, entry, slot, saved.state["version"])
            elif entry["dtype"] in _HALF_DTYPES:
                masters[slot] = None  # This 16-bit weight was frozen, so it had no master and has no low bits.
        load_salt = salt.prepare_load(self._salt, saved)

        def load() -> None:
            load_salt()
            self._engines.forget_weights()
            self._weights.load_masters(masters)

        return load


def _described(slot: Slot, saved: SavedMaster | None) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "name": slot.name,
        "shape": list(slot.parameter.shape),
        "dtype": str(slot.exact_dtype),
        "master_for": None if saved is None else str(saved.dtype),
    }
    if saved is not None and saved.bits:
        entry.update(master_bits=saved.bits, checksum=saved.checksum, checksum_of=tensors.shard_name(slot))
    return entry


def _checked_master(
    offered: Mapping[str, Any], entry: Mapping[str, Any], slot: Slot, version: int
) -> SavedMaster | None:
    name, bits, checksum = entry["name"], entry.get("master_bits"), entry.get("checksum")
    if (dtype := _HALF_DTYPES.get(entry["master_for"])) is None:
        raise damaged(f"run.parameters has a master for {entry['master_for']}")
    if bits is not None and (bits not in (16, *LOW_DTYPES) or dtype is not torch.bfloat16):
        raise damaged(f"run.parameters has a master of {bits!r} bits for {dtype}")
    values = None
    if bits != 16 and name in offered:
        stored = LOW_DTYPES.get(bits or 0, torch.float32)
        master = tensors.checked(offered[name], slot, f"masters.{name}", str(stored), is_compact=bits is not None)
        values = tensors.shard_of(master, slot).detach().to("cpu", stored)
    elif bits != 16 and slot.split_bits != 16:
        raise damaged(
            f"masters.{name} is missing. torch.distributed.checkpoint loads masters only into a step that has "
            "them: load in the mode that saved it, with that parameter unfrozen"
        )
    if bits is None:
        # Before version 3, a whole master was saved without the edits that its weight had had since the last update.
        return None if values is None else SavedMaster(values, dtype, is_recognisable=version >= 3)
    checksum = checksum if entry.get("checksum_of") == tensors.shard_name(slot) else None
    # fp16 cannot hold every bf16 weight, so a model in fp16 may have loaded the saved one and still fail its checksum.
    is_recognisable = checksum is not None and slot.parameter.dtype is not torch.float16
    return SavedMaster(values, dtype, checksum, is_recognisable)
