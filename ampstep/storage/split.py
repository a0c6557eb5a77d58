"""Split masters, in plain torch operations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ampstep.compat.torch_internals import local
from ampstep.storage import formats
from ampstep.storage.packs import Pack, packs_of
from ampstep.tensors.layout import same_order

if TYPE_CHECKING:
    from ampstep.weights.parameters import Slot

LOW_DTYPES = {32: torch.int16, 24: torch.int8}
BITS_WITH = {dtype: bits for bits, dtype in LOW_DTYPES.items()}


class SplitMasters:
    """Dense bf16 weights on one device, and their low bits in the same layout. With 16 bits there are none."""

    def __init__(self, weights: Sequence[Tensor], lows: Sequence[Tensor]) -> None:
        self.weights, self._lows = weights, lows
        self.bits = BITS_WITH[lows[0].dtype] if lows else 16

    @staticmethod
    def of(slots: Sequence[Slot]) -> SplitMasters:
        """They must all have the same `master_bits`."""
        # Through .data: a write is no change to autograd unless the caller says so.
        weights = [local(slot.parameter).data for slot in slots]
        return SplitMasters(weights, [slot.low for slot in slots if slot.low is not None])

    def load(self, pack: Pack) -> Tensor:
        low = pack.read_bits(self._lows) if self._lows else None
        values: Tensor = formats.load_master(pack.read_bits(self.weights), low, self.bits)
        return values

    def store(self, pack: Pack, values: Tensor, noise: Tensor | None, spared: Tensor | None = None) -> None:
        """Where `spared` is true, the old low bits stay."""
        weight, low = formats.store_master(values, noise, self.bits)
        if spared is not None and self._lows:
            low = torch.where(spared, pack.read_bits(self._lows), low)
        pack.write_bits(self.weights, weight)
        if self._lows:
            pack.write_bits(self._lows, low)

    def joined(self) -> list[Tensor]:
        """Whole fp32 copies."""
        masters = [torch.empty_like(weight, dtype=torch.float32) for weight in self.weights]
        for pack in packs_of(self.weights):
            pack.write(masters, self.load(pack))
        return masters


def alike(slots: Sequence[Slot]) -> Iterator[tuple[list[Slot], SplitMasters]]:
    """Slots with split masters, in sets that can share a pack."""
    found: dict[object, list[Slot]] = {}
    for slot in slots:
        found.setdefault((slot.master_bits, local(slot.parameter).device), []).append(slot)
    return ((members, SplitMasters.of(members)) for members in found.values())


def in_order_of(like: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, or if its elements lie in another order, a copy on its own device."""
    if same_order(tensor, like):
        return tensor
    return torch.empty_like(like, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
