"""Masters that are split into a bf16 weight and its low bits, read and written in plain torch operations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ampstep.compat.torch_internals import local
from ampstep.storage import formats
from ampstep.storage.packs import Pack, packs_of
from ampstep.tensors.layout import is_dense, same_order

if TYPE_CHECKING:
    from ampstep.weights.parameters import Slot

LOW_DTYPES = {32: torch.int16, 24: torch.int8}
BITS_WITH = {dtype: bits for bits, dtype in LOW_DTYPES.items()}


class SplitMasters:
    """Dense bf16 weights on one device, and their low bits in the same layout. With 16 bits there are none."""

    def __init__(self, weights: Sequence[Tensor], lows: Sequence[Tensor]) -> None:
        self.weights, self.lows = weights, lows
        self.bits = BITS_WITH[lows[0].dtype] if lows else 16

    @staticmethod
    def of(slots: Sequence[Slot]) -> SplitMasters:
        """The masters of `slots`, which must all have the same number of bits."""
        # A write through `.data` is no change to autograd, unless the caller says so.
        lows = [slot.master.low for slot in slots if slot.master is not None and slot.master.low is not None]
        return SplitMasters([local(slot.parameter).data for slot in slots], lows)

    def load(self, pack: Pack) -> Tensor:
        low = pack.read_bits(self.lows) if self.lows else None
        values: Tensor = formats.load_master(pack.read_bits(self.weights), low, self.bits)
        return values

    def store(self, pack: Pack, values: Tensor, noise: Tensor | None) -> None:
        weight, low = formats.store_master(values, noise, self.bits)
        pack.write_bits(self.weights, weight)
        if self.lows:
            pack.write_bits(self.lows, low)

    def store_whole(self, masters: Sequence[Tensor]) -> None:
        """Splits fp32 tensors of any layout and device, and rounds to nearest."""
        masters = [in_order_of(weight, each.detach()) for weight, each in zip(self.weights, masters, strict=True)]
        for pack in packs_of(self.weights):
            values = formats.with_plain_nans(pack.read(masters))
            if self.bits == 16:
                pack.write(self.weights, values.bfloat16())
            else:
                self.store(pack, values, pack.noise(None))


def alike(slots: Sequence[Slot]) -> Iterator[tuple[list[Slot], SplitMasters]]:
    """Sorts slots that have split masters into sets that can share a pack."""
    found: dict[object, list[Slot]] = {}
    for slot in slots:
        found.setdefault((slot.master and slot.master.bits, local(slot.parameter).device), []).append(slot)
    return ((members, SplitMasters.of(members)) for members in found.values())


def joined(weight: Tensor, low: Tensor) -> Tensor:
    """The whole master of one weight, for tensors of any layout and device."""
    weight = weight if is_dense(weight) else weight.contiguous()
    split = SplitMasters([weight], [in_order_of(weight, low.to(weight.device))])
    master = torch.empty_like(weight, dtype=torch.float32)
    for pack in packs_of([weight]):
        pack.write([master], split.load(pack))
    return master


def nearest_weights(values: Tensor) -> Tensor:
    """The bf16 weights that split masters of these values have. Unlike torch, they round ties away from zero."""
    if values.dtype is torch.bfloat16:
        return values
    weights, _ = formats.store_master(formats.with_plain_nans(values.float()), None, 32)
    rounded: Tensor = weights.short().view(torch.bfloat16)
    return rounded


def store_remainder(weight: Tensor, low: Tensor, values: Tensor) -> None:
    """Sets `low` to what `values` have beyond `weight`, their rounding. A tie may lose its last bit."""
    values, shift = in_order_of(weight, values), 32 - BITS_WITH[low.dtype]
    for pack in packs_of([weight]):
        remainder = formats.as_bits(pack.read([values])) - (pack.read_bits([weight]) << 16) + (1 << shift >> 1)
        pack.write_bits([low], remainder.clamp_(-(2**15), 2**15 - 1) >> shift)


def copy_low_bits(target: Tensor, source: Tensor) -> None:
    """Also converts between masters of 24 and 32 bits. Going down rounds the last 8 bits away."""
    if source.dtype is target.dtype:
        target.copy_(source)
    elif BITS_WITH[target.dtype] == 32:
        target.copy_(source).bitwise_left_shift_(8)
    else:
        source = in_order_of(target, source)
        for pack in packs_of([target]):
            pack.write_bits([target], (pack.read_bits([source]) + 128).clamp_(max=32767) >> 8)


def in_order_of(like: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, or if its elements lie in another order, a copy on its own device."""
    if same_order(tensor, like):
        return tensor
    return torch.empty_like(like, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
