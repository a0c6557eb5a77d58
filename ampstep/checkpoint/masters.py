"""The part of a checkpoint that describes the parameters and holds their masters."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ampstep.checkpoint import tensors
from ampstep.checkpoint.outline import damaged, mismatch, section, snapshot
from ampstep.checkpoint.section import Draft, Saved, Section
from ampstep.compat.dcp_template import as_template
from ampstep.engines.selection import Engines
from ampstep.engines.torch import engine as torch_engine
from ampstep.storage.checksum import checksum_of
from ampstep.storage.split import LOW_DTYPES
from ampstep.tensors.precision import HALF_DTYPES, Precision
from ampstep.tensors.shards import shard_name
from ampstep.weights import low_bits
from ampstep.weights.kept import kept_with
from ampstep.weights.names import matching_names
from ampstep.weights.parameters import ParameterSet, Slot
from ampstep.weights.saved_master import SavedMaster
from ampstep.weights.step_weights import StepWeights

_HALF_DTYPES = {str(dtype): dtype for dtype in HALF_DTYPES}


class MasterSection(Section):
    """Saves and loads `state["masters"]`, and the fields of `run` that describe the parameters."""

    def __init__(self, parameters: ParameterSet, weights: StepWeights, precision: Precision, engines: Engines) -> None:
        self._parameters, self._weights, self._precision, self._engines = parameters, weights, precision, engines

    def save(self, draft: Draft) -> None:
        self._weights.reconcile(torch_engine)  # A save must not wait for a compiler, or fail with a kernel's trial.
        slots = self._parameters.slots
        masters = {slot: SavedMaster.of(slot.master) for slot in slots if slot.master is not None}
        described = [_described(slot, masters.get(slot)) for slot in slots]
        ours = set(slots)
        others = (
            s for s in self._parameters.with_outsiders() if not (s.master or s.sharded or s.parameter.requires_grad)
        )
        if frozen := [entry for slot in others if (entry := _frozen_entry(slot, slot in ours)) is not None]:
            draft.run["frozen"] = frozen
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
        entries = {entry["name"]: entry for entry in saved.run.get("frozen", ())}
        others = {slot.name: slot for slot in self._parameters.with_outsiders()} if entries else {}
        names = {name: slot.name for slot, name in saved.names.items()} | matching_names(entries, others)
        frozen = {
            own.parameter: _checked_master({name: entry["low_bits"]}, entry, own, 4)
            for name, entry in entries.items()
            if (own := others.get(names.get(name, ""))) and list(own.parameter.shape) == entry["shape"]
        }

        def load() -> None:
            self._engines.forget_weights()
            self._weights.load_masters(masters)
            for weight, each in frozen.items():
                if each is not None:
                    low_bits.drop_low_bits(weight)
                    low_bits.offer(weight, each)

        return load


def _frozen_entry(slot: Slot, is_in_optimizer: bool) -> dict[str, Any] | None:
    """Describes a frozen weight, and holds its low bits.

    A cast's are left out if no optimizer has the weight, or each checkpoint of an adapter would hold its base model.
    """
    weight = slot.parameter
    if weight.dtype not in HALF_DTYPES or (kept := kept_with(weight)) is None:
        return None
    low_bits.settle(weight)
    if (stored := kept.stored) is None and not is_in_optimizer:
        return None
    is_split = stored is not None and not stored.is_floating_point()
    if is_split and stored is not None and (stored.shape, weight.dtype) == (weight.shape, torch.bfloat16):
        saved = SavedMaster(stored, weight.dtype, checksum_of(weight))
    elif (values := low_bits.exact_values(weight)).dtype is torch.float32:
        saved = SavedMaster(values, weight.dtype)
    else:
        return None
    return _described(slot, saved) | {"low_bits": saved.values}


def _described(slot: Slot, saved: SavedMaster | None) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "name": slot.name,
        "shape": list(slot.parameter.shape),
        "dtype": str(slot.exact_dtype),
        "master_for": None if saved is None else str(saved.dtype),
    }
    if saved is not None and saved.bits:
        entry.update(master_bits=saved.bits, checksum=saved.checksum, checksum_of=shard_name(slot.parameter))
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
    checksum = checksum if entry.get("checksum_of") == shard_name(slot.parameter) else None
    # fp16 cannot hold every bf16 weight, so a model in fp16 may have loaded the saved one and still fail its checksum.
    is_recognisable = checksum is not None and slot.parameter.dtype is not torch.float16
    return SavedMaster(values, dtype, checksum, is_recognisable)
