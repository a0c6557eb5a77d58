"""Checksums of weights that are the same on every device: one for checkpoints, and one for the salt of the noise."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ampstep.compat.torch_internals import local
from ampstep.storage import formats
from ampstep.storage.packs import Pack, packs_of
from ampstep.storage.split import alike
from ampstep.tensors.layout import has_formats, is_dense

if TYPE_CHECKING:
    from ampstep.weights.parameters import Slot


def checksum_of(weight: Tensor) -> int:
    """The CRC-32 of one tensor's bytes, in the order of its indices. It is part of the checkpoint format."""
    return zlib.crc32(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def checksum_terms(slots: Sequence[Slot]) -> list[Tensor]:
    """Integers, still on their devices, whose sum is a checksum of these weights in whatever order they are listed."""
    totals: dict[torch.device, Tensor] = {}
    for pack, values in _packed(slots):
        hashes = formats.random_bits(formats.as_bits(values), pack.elements())
        # A row's sum fits 32 bits, which spares a copy in 64.
        totals[values.device] = hashes.sum(1, dtype=torch.int32).sum().view(1) + totals.get(values.device, 0)
    return list(totals.values())


def _packed(slots: Sequence[Slot]) -> Iterator[tuple[Pack, Tensor]]:
    """The weights in fp32, with the low bits of split masters. A whole master may have yet to learn of an edit."""
    for _, masters in alike([slot for slot in slots if slot.split_bits]):
        yield from ((pack, masters.load(pack)) for pack in packs_of(masters.weights))
    others: dict[object, list[Tensor]] = {}
    for weight in (local(slot.parameter).detach() for slot in slots if not slot.split_bits):
        if has_formats(weight):
            dense = weight if is_dense(weight) else weight.contiguous()
            others.setdefault((weight.device, weight.dtype), []).append(dense)
    for weights in others.values():
        yield from ((pack, pack.read(weights).float()) for pack in packs_of(weights))
