"""Which ranks hold the same elements of a parameter, and whether those have the same values."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ampstep.compat.torch_internals import local
from ampstep.distributed.comparison import digest
from ampstep.engines.choice import Largest
from ampstep.tensors.layout import is_plain
from ampstep.tensors.transfers import read
from ampstep.weights.parameters import Slot

_SAMPLE = 64


class Shard(NamedTuple):
    """Which of a parameter's `total` shards a rank holds. Ranks with the same shard are replicas of each other."""

    number: int
    total: int
    layout: str
    """A text that is equal for parameters that are sharded alike."""


def shard_of(slot: Slot) -> Shard:
    if not slot.sharded:
        return Shard(0, 1, "")
    tensor: Any = slot.parameter
    mesh, number, total = tensor.device_mesh, 0, 1
    for size, place, placement in zip(mesh.shape, mesh.get_coordinate(), tensor.placements, strict=True):
        if not placement.is_replicate():
            number, total = number * size + place, total * size
    return Shard(number, total, str((mesh.shape, mesh.mesh_dim_names, [p.is_replicate() for p in tensor.placements])))


def checksums(tensors: Mapping[Slot, Sequence[Tensor]]) -> dict[Slot, str]:
    """A checksum of a sample of each slot's tensors, in one read. It tells other seeds and checkpoints apart."""
    samples = {slot: [_sample(local(each)) for each in own if is_plain(local(each))] for slot, own in tensors.items()}
    parts = [part for own in samples.values() for part in own]
    values = iter(read(*parts) if parts else ())
    digests = {slot: digest(str(list(islice(values, sum(map(len, own)))))) for slot, own in samples.items()}
    return {slot: "the checksum {:06x}{:06x}".format(*numbers) for slot, numbers in digests.items()}


def _sample(tensor: Tensor) -> Tensor:
    """Evenly spaced elements, the last one included, since rows that were added to an embedding come last."""
    flat = tensor.detach().real.reshape(-1)
    stride = len(flat) // _SAMPLE | 1
    return flat[(len(flat) - 1) % stride :: stride].to(torch.float32, copy=True)


def shards_differ(sums: Mapping[Slot, str], size: int, largest: Largest) -> bool:
    """Whether two replicas of a shard have different checksums. All ranks must have the same slots, sharded alike."""
    by_shard: dict[Shard, str] = {}
    for slot, checksum in sums.items():
        if (shard := shard_of(slot)).total < size:
            by_shard[shard] = by_shard.get(shard, "") + checksum
    # Each shard has a place for the highest of its replicas' numbers, and one for minus the lowest.
    places: list[float] = []
    for shard, text in by_shard.items():
        number, own = digest(text)[0], [-math.inf] * (2 * shard.total)
        own[2 * shard.number : 2 * shard.number + 2] = number, -number
        places += own
    found = largest(places) if places else []
    return any(highest > -minus_lowest for highest, minus_lowest in zip(found[::2], found[1::2], strict=True))
