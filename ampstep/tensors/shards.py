"""Naming the part of a sharded tensor that a rank has, and cutting that part from a whole one."""

import re
from typing import Any

from torch import Tensor

from ampstep.compat.torch_internals import is_dtensor


def shard_name(weight: Any) -> str | None:
    """Says which part of the weight this rank has. `None` is all of it."""
    if not is_dtensor(weight):
        return None
    mesh = weight.device_mesh
    cuts = zip(weight.placements, mesh.get_coordinate(), mesh.shape, strict=True)
    return ", ".join(f"{cut!r} {index} of {size}" for cut, index, size in cuts if not cut.is_replicate()) or None


def named_shard(whole: Tensor, name: str) -> Tensor | None:
    """The part of `whole` that `shard_name` gave `name` to, or `None` if it was cut in another way than by `Shard`."""
    for cut in name.split(", "):
        if (match := re.fullmatch(r"Shard\(dim=(\d+)\) (\d+) of (\d+)", cut)) is None:
            return None
        dim, index, count = map(int, match.groups())
        parts = whole.chunk(count, dim)
        whole = parts[index] if index < len(parts) else whole.narrow(dim, 0, 0)
    return whole
