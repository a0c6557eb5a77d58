"""A checksum of weights that is the same on every device, and in whatever order they are listed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ampstep.compat.torch_internals import local
from ampstep.storage import formats
from ampstep.storage.packs import Pack, packs_of
from ampstep.storage.split import alike
from ampstep.tensors.layout import is_dense
from ampstep.tensors.tables import KINDS

if TYPE_CHECKING:
    from ampstep.weights.parameters import Slot


def checksum_terms(slots: Sequence[Slot]) -> list[Tensor]:
    """Unread tensors of one integer, which add up to it. Split masters must be fresh, and count with their low bits."""
    totals: dict[torch.device, Tensor] = {}
    for pack, values in _packed(slots):
        hashes = formats.random_bits(formats.as_bits(values), pack.elements())
        # A row's sum fits 32 bits, which spares a copy in 64.
        totals[values.device] = hashes.sum(1, dtype=torch.int32).sum().view(1) + totals.get(values.device, 0)
    return list(totals.values())


def _packed(slots: Sequence[Slot]) -> Iterator[tuple[Pack, Tensor]]:
    """In fp32. Whole masters are left out, since they may have yet to learn of an edit."""
    for _, masters in alike([slot for slot in slots if slot.split_bits]):
        yield from ((pack, masters.load(pack)) for pack in packs_of(masters.weights))
    others: dict[object, list[Tensor]] = {}
    for weight in (local(slot.parameter).detach() for slot in slots if not slot.split_bits):
        if type(weight) is Tensor and weight.layout is torch.strided and weight.dtype in KINDS:
            dense = weight if is_dense(weight) else weight.contiguous()
            others.setdefault((weight.device, weight.dtype), []).append(dense)
    for weights in others.values():
        yield from ((pack, pack.read(weights).float()) for pack in packs_of(weights))
