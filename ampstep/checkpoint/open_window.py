"""The open window, which belongs to one rank of one world size."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ampstep._build import Parts
from ampstep.checkpoint.outline import damaged, field, mismatch, seal, section, unseal
from ampstep.core.parameters import Slot
from ampstep.core.precision import at_least_fp32
from ampstep.core.torch_internals import local
from ampstep.core.window import Window, widest_float

_NUMBERS = ("pending", "loss_scale", "scale", "weight", "lightest", "heaviest", "reference", "share", "overflowed")


def save_windows(parts: Parts, as_template: bool) -> dict[str, Any]:
    """A distributed checkpoint keeps one copy of each key, so on several ranks the key holds the rank.

    Between windows there is then no key, which lets the checkpoint load on more ranks than saved it.
    """
    window, ranks = parts.access.window, parts.ranks
    content = None
    if window.pending:
        content = {name: getattr(window, name) for name in _NUMBERS} | {
            "loss_sum": window.loss_sum,
            "penalty_overflow": window.penalty_overflow,
            "sums": {slot.name: window.sums[slot] for slot in parts.parameters.slots if slot in window.sums},
            "weightless": sorted(slot.name for slot in window.weightless),
        }
    sealed = seal(content, "window", parts.log)
    if ranks.size == 1:
        return {"window": sealed}
    own = {f"rank{ranks.rank}": sealed} if window.pending or as_template else {}
    return {"window": seal(None, "window", parts.log), "rank_windows": own}


def restored_window(
    parts: Parts, state: Mapping[str, Any], run: Mapping[str, Any], names: Mapping[Slot, str]
) -> Window:
    window, ranks = Window(), parts.ranks
    saved, windows = unseal(field(state, "window"), "window"), section(state, "rank_windows")
    if not run["pending"]:
        if saved is not None:
            raise damaged("window is open, and run.pending is 0")
        return window
    if run["world_size"] != ranks.size or run["sharded"] != parts.parameters.any_sharded:
        raise mismatch(
            f"it has an open window of {run['world_size']} rank(s){', sharded' if run['sharded'] else ''}, and this "
            f"step runs on {ranks.size}{', sharded' if parts.parameters.any_sharded else ''}",
            "Resume as it was saved, call flush(), and save again.",
        )
    if ranks.size > 1 and f"rank{ranks.rank}" not in windows:
        raise mismatch(
            f"it was saved in mid-window, and the open window of rank {ranks.rank} is not in it",
            "With torch.save, each rank must save and load a file of its own. With torch.distributed.checkpoint, load "
            "into state = step.state_dict(mid_window=True), and pass that to step.load_state_dict.",
        )
    if ranks.size > 1:
        saved = unseal(windows[f"rank{ranks.rank}"], f"rank_windows.rank{ranks.rank}")
    if saved is None or saved["pending"] != run["pending"]:
        raise damaged("window is not the open window that run.pending tells of")
    for name in _NUMBERS:
        if not (0 < saved[name] < math.inf if name.endswith("scale") else saved[name] >= 0):
            raise damaged(f"window.{name} is {saved[name]!r}")
        setattr(window, name, saved[name])
    slots = {name: slot for slot, name in names.items()}
    if strangers := [name for name in (*saved["sums"], *saved["weightless"]) if name not in slots]:
        raise damaged(f"window has a gradient for {strangers[0]}, which is not in run.parameters")
    device = local(parts.parameters.slots[0].source).device
    if saved["loss_sum"] is not None:
        window.loss_sum = saved["loss_sum"].to(device, widest_float(device), copy=True)
    if saved["penalty_overflow"] is not None:
        window.penalty_overflow = saved["penalty_overflow"].to(device, copy=True)
    window.weightless = {slots[name] for name in saved["weightless"]}
    for name, total in saved["sums"].items():
        source = local(slots[name].source)
        if total.shape != source.shape:
            raise mismatch(f"the open window's gradient of {name} has shape {tuple(total.shape)}")
        dtype = source.dtype if total.dtype is source.dtype else at_least_fp32(source.dtype)
        if total.is_sparse:
            window.sums[slots[name]] = total.to(source.device, dtype, copy=True)
        else:
            window.sums[slots[name]] = torch.empty_like(source, dtype=dtype).copy_(total)
    return window
