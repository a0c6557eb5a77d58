"""Agreeing on a few numbers between the ranks' hosts, without waiting for a GPU."""

import array
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ampstep.compat import distributed_internals
from ampstep.distributed import collectives
from ampstep.tensors.devices import widest_float

_gloo_twins: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def largest(values: Sequence[float], group: Any, device: torch.device, may_make_group: bool = True) -> list[float]:
    """Each value's maximum over the ranks of `group`, whose tensors are on `device`."""
    if dist.get_world_size(group) == 1:
        return list(values)
    if (host_group := _host_group(group, device, may_make_group)) is None:
        tensor = torch.tensor(values, dtype=widest_float(device), device=device)
        collectives.all_reduce(tensor, group, takes_largest=True)
        return tensor.tolist()
    numbers = array.array("d", values)
    collectives.all_reduce(torch.frombuffer(numbers, dtype=torch.float64), host_group, takes_largest=True)
    return list(numbers)


def all_arrive(group: Any, name: str, patience: timedelta) -> bool:
    """Whether all ranks make this call in time. It is no collective, so those that do not make it are not disturbed."""
    store, key = distributed_internals.store_of(group), f"ampstep/{name}"
    meeting, place = divmod(store.add(key, 1) - 1, dist.get_world_size(group))
    if place == dist.get_world_size(group) - 1:
        store.set(f"{key}/{meeting}", "")
    try:
        store.wait([f"{key}/{meeting}"], patience)
    except RuntimeError:
        store.add(key, -1)
        return False
    return True


def _host_group(group: Any, device: torch.device, may_make: bool) -> Any:
    """A group that takes CPU tensors, which NCCL does not: `group` itself, its ranks on gloo, or else `None`."""
    if "cpu:" in dist.get_backend_config(group):
        return group
    if may_make and group not in _gloo_twins and dist.is_gloo_available():
        ranks = dist.get_process_group_ranks(group)
        is_part = len(ranks) < dist.get_world_size()
        timeout = distributed_internals.timeout_of(group, device)
        _gloo_twins[group] = dist.new_group(ranks, timeout, backend="gloo", use_local_synchronization=is_part)
    return _gloo_twins.get(group)
