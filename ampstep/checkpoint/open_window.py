"""The open window, which belongs to one rank of one world size."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ampstep._log import Log
from ampstep.checkpoint.outline import check_count, damaged, field, mismatch, seal, section, unseal
from ampstep.checkpoint.section import Draft, Saved, Section
from ampstep.compat.torch_internals import local
from ampstep.distributed.base import Ranks
from ampstep.gradients.compact_sums import kind_of_sum
from ampstep.gradients.window import Window
from ampstep.storage.sums import decoded, from_parts, is_coded, parts_of, placed_sum
from ampstep.tensors.devices import widest_float
from ampstep.tensors.layout import flattened, same_order
from ampstep.tensors.offload import empty_like
from ampstep.tensors.precision import Precision, at_least_fp32
from ampstep.tensors.tables import KINDS
from ampstep.update.micro_batches import MicroBatches
from ampstep.weights.parameters import ParameterSet, Slot

_NUMBERS = ("pending", "loss_scale", "scale", "weight", "lightest", "heaviest", "reference", "share", "overflowed")


class WindowSection(Section):
    """Saves and loads `window`, `rank_windows`, and the fields of `run` that describe the ranks."""

    def __init__(
        self, parameters: ParameterSet, micro_batches: MicroBatches, ranks: Ranks, precision: Precision, log: Log
    ) -> None:
        self._parameters, self._micro_batches, self._ranks = parameters, micro_batches, ranks
        self._precision, self._log = precision, log

    def save(self, draft: Draft) -> None:
        window, ranks, parameters = self._micro_batches.window, self._ranks, self._parameters
        window = window if draft.has_window else Window()
        if window.pending:
            ranks.settle(window)
        draft.run.update(
            pending=window.pending, world_size=ranks.size, sharded=parameters.any_sharded, ranks=ranks.state_dict()
        )
        content = content_of(window, parameters.slots) if window.pending else None
        if content is not None and (buffers := self._micro_batches.buffers.state_dict()):
            content["buffers"] = buffers
        sealed = seal(content, "window", self._log)
        if ranks.size == 1:
            draft.state["window"] = sealed
            return
        # A distributed checkpoint keeps one copy of each key, so each rank's window needs a key of its own. Between
        # windows that key is left out, so that the checkpoint can load on more ranks than saved it.
        own = {f"rank{ranks.rank}": sealed} if window.pending or draft.is_template else {}
        draft.state.update(window=seal(None, "window", self._log), rank_windows=own)

    def prepare_load(self, saved: Saved) -> Callable[[], None]:
        content = self._own_content(saved.state, saved.run)
        window = Window() if content is None else _restored(content, saved.names)
        same_mode = Precision(saved.run["precision"]).with_masters is self._precision.with_masters

        def load() -> None:
            self._ranks.forget_window()
            self._ranks.load_state_dict(saved.run["ranks"])
            self._micro_batches.resume(window, rescale=not same_mode)
            self._micro_batches.buffers.load_state_dict(content and content.get("buffers"))

        return load

    def _own_content(self, state: Mapping[str, Any], run: Mapping[str, Any]) -> Any:
        ranks, sharded = self._ranks, self._parameters.any_sharded
        check_count(run, "pending")
        check_count(run, "world_size", least=1, optional=True)
        content, windows = unseal(field(state, "window"), "window"), section(state, "rank_windows")
        if not run["pending"]:
            if content is not None:
                raise damaged("window is open, and run.pending is 0")
            return None
        if not self._micro_batches.can_accumulate:
            raise mismatch("it has an open window, and this optimizer re-evaluates the loss")
        if run["world_size"] != ranks.size or run["sharded"] != sharded:
            raise mismatch(
                f"it has an open window of {run['world_size']} rank(s){', sharded' if run['sharded'] else ''}, and "
                f"this step runs on {ranks.size}{', sharded' if sharded else ''}",
                "Resume as it was saved, call flush(), and save again.",
            )
        if ranks.size > 1 and f"rank{ranks.rank}" not in windows:
            raise mismatch(
                f"it was saved in mid-window, and the open window of rank {ranks.rank} is not in it",
                "With torch.save, each rank must save and load a file of its own. With torch.distributed.checkpoint, "
                "load into state = step.state_dict(mid_window=True), and pass that to step.load_state_dict.",
            )
        if ranks.size > 1:
            content = unseal(windows[f"rank{ranks.rank}"], f"rank_windows.rank{ranks.rank}")
        if content is None or content["pending"] != run["pending"]:
            raise damaged("window is not the open window that run.pending tells of")
        return content


def content_of(window: Window, slots: list[Slot]) -> dict[str, Any]:
    sums = {slot: window.sums[slot] for slot in slots if slot in window.sums}
    compact = {
        slot.name: _compact(total, window.roundings[slot]) for slot, total in sums.items() if slot in window.roundings
    }
    return {name: getattr(window, name) for name in _NUMBERS} | {
        "loss_sum": window.loss_sum,
        "penalty_overflow": window.penalty_overflow,
        "sums": {slot.name: total for slot, total in sums.items() if slot not in window.roundings},
        **({"compact_sums": compact} if compact else {}),
        "weightless": sorted(slot.name for slot in window.weightless),
    }


def _compact(total: Tensor, roundings: int) -> dict[str, Any]:
    """A compact sum as it is stored. Its values are flat, since 8-bit blocks follow the order of memory."""
    values, scales = parts_of(total) if is_coded(total) else (total, None)
    layout = {"shape": list(total.shape), "strides": list(total.stride())}
    return {"values": flattened(values), "scales": scales, "roundings": roundings, **layout}


def _restore_compact(window: Window, slot: Slot, saved: Mapping[str, Any], name: str) -> None:
    """The sum stays compact if this step keeps it in that format and layout, and otherwise becomes fp32."""
    source, values = local(slot.in_model), saved["values"].as_strided(saved["shape"], saved["strides"])
    if values.shape != source.shape:
        raise mismatch(f"the open window's gradient of {name} has shape {tuple(values.shape)}")
    if saved["scales"] is None:
        total = values.to(source.device, copy=True)
    else:
        total = from_parts(values, saved["scales"], source.device)
    if kind_of_sum(slot) == KINDS[total.dtype] and same_order(total, source):
        window.roundings[slot] = saved["roundings"]
    else:
        total = torch.empty_like(source, dtype=at_least_fp32(source.dtype)).copy_(decoded(total))
    window.sums[slot] = placed_sum(total, slot.sum_host)
    window.editable.add(slot)


def _restored(saved: Mapping[str, Any], names: Mapping[Slot, str]) -> Window:
    window = Window()
    for name in _NUMBERS:
        if not (0 < saved[name] < math.inf if name.endswith("scale") else saved[name] >= 0):
            raise damaged(f"window.{name} is {saved[name]!r}")
        setattr(window, name, saved[name])
    slots = {name: slot for slot, name in names.items()}
    compact = saved.get("compact_sums", {})
    if strangers := [name for name in (*saved["sums"], *compact, *saved["weightless"]) if name not in slots]:
        raise damaged(f"window has a gradient for {strangers[0]}, which is not in run.parameters")
    device = local(next(iter(names)).in_model).device
    if saved["loss_sum"] is not None:
        window.loss_sum = saved["loss_sum"].to(widest_float(device)).to(device, copy=True)
    if saved["penalty_overflow"] is not None:
        window.penalty_overflow = saved["penalty_overflow"].to(device, copy=True)
    window.has_weight_0 = True  # A checkpoint does not tell.
    window.weightless = {slots[name] for name in saved["weightless"]}
    for name, each in compact.items():
        _restore_compact(window, slots[name], each, name)
    for name, total in saved["sums"].items():
        source = local(slots[name].in_model)
        if total.shape != source.shape:
            raise mismatch(f"the open window's gradient of {name} has shape {tuple(total.shape)}")
        dtype = source.dtype if total.dtype is source.dtype else at_least_fp32(source.dtype)
        if total.is_sparse:
            window.sums[slots[name]] = total.to(source.device, dtype, copy=True)
        else:
            window.sums[slots[name]] = empty_like(source, dtype, slots[name].sum_host).copy_(total)
    return window
