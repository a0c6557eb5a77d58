"""Masters that `Compact` keeps as the bf16 weight and some low bits: making them, and making them whole for a while."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.torch_internals import local, set_data
from ampstep.storage import formats
from ampstep.storage.keys import keys_for
from ampstep.storage.packs import packs_of
from ampstep.storage.split import BITS_WITH, LOW_DTYPES, SplitMasters, alike, in_order_of
from ampstep.tensors.layout import is_dense, place_of, same_order
from ampstep.tensors.tables import Table
from ampstep.weights.parameters import Slot


def wanted_bits(slot: Slot) -> int:
    """0 for a whole master."""
    weight = local(slot.parameter)
    if slot.storage is None or weight.dtype is not torch.bfloat16 or type(weight) not in (Tensor, nn.Parameter):
        return 0
    return slot.storage.master_bits if weight.layout is torch.strided and is_dense(weight) else 0


class Ties(NamedTuple):
    """The few elements of a master whose weight is another in a split master than torch's rounding gives."""

    indices: tuple[Tensor, ...]
    rounded: Tensor
    split: Tensor

    def settle(self, slot: Slot) -> None:
        """Moves those weights that are torch's rounding."""
        weight = torch.atleast_1d(local(slot.parameter).data)
        if slot.split_bits and len(self.split) and self.rounded.device == weight.device:
            found = weight[self.indices]
            weight[self.indices] = torch.where(found == self.rounded, self.split, found)


def take_low_bits(slot: Slot, master: Tensor) -> Ties | None:
    """Fills `slot.low` from a whole master, whatever the weight is now."""
    if slot.low is None or not slot.low.numel():
        return None
    low, found = slot.low, []
    master = in_order_of(low, master.detach())
    for pack in packs_of([low]):
        values = formats.with_plain_nans(pack.read([master]))
        weights, lows = formats.store_master(values, pack.noise(None), slot.master_bits)
        pack.write_bits([low], lows)
        rounded, split = values.bfloat16().view(-1), weights.short().view(torch.bfloat16).view(-1)
        places = ((rounded != split) & rounded.isfinite()).nonzero()[:, 0]
        found.append((places + pack.pieces[0].start, rounded[places], split[places]))
    places, rounded, split = map(torch.cat, zip(*found, strict=True))
    low = torch.atleast_1d(low)
    indices = tuple(places // max(stride, 1) % size for size, stride in zip(low.shape, low.stride(), strict=True))
    return Ties(indices, rounded, split)


def copy_low_bits(target: Tensor, source: Tensor) -> None:
    """Between 24 and 32 bits too. Going down drops the last 8."""
    if source.dtype is target.dtype:
        target.copy_(source)
    elif BITS_WITH[target.dtype] == 32:
        target.copy_(source).bitwise_left_shift_(8)
    else:
        source = in_order_of(target, source)
        for pack in packs_of([target]):
            pack.write_bits([target], (pack.read_bits([source]) + 128).clamp_(max=32767) >> 8)


def give(slots: list[Slot], bits: int) -> None:
    """One split master to slots of one parameter. It has the low bits of the last of them."""
    last = slots[-1]
    weight, old_low, old_master = local(last.parameter), last.low, last.master
    low = old_low if last.master_bits == bits and _may_keep(last) else None
    if low is None and bits != 16:
        low = torch.zeros_like(weight, dtype=LOW_DTYPES[bits], requires_grad=False)
        if old_low is not None and old_low.shape == low.shape:
            copy_low_bits(low, old_low)
    had_bf16 = last.place is not None and last.place.dtype is torch.bfloat16
    for slot in slots:
        slot.master, slot.master_bits, slot.low = None, bits, low
        slot.place, slot.shares_master, slot.alias = place_of(weight), len(slots) > 1, _alias_of(slot)
    was_whole = had_bf16 and old_master is not None and old_master.shape == last.parameter.shape
    if was_whole and old_master is not None and (ties := take_low_bits(last, local(old_master))):
        ties.settle(last)


def _may_keep(slot: Slot) -> bool:
    weight, low = local(slot.parameter), slot.low
    is_ours = slot.place == place_of(weight) or not slot.shares_master
    return is_ours and low is not None and low.device == weight.device and same_order(low, weight)


def _alias_of(slot: Slot) -> Tensor:
    alias = slot.distributed(local(slot.parameter).detach())
    if hasattr(alias, "grad_dtype"):
        alias.grad_dtype = None
    return alias


def mend_aliases(slots: Sequence[Slot]) -> None:
    """User code may have assigned to the `.data` of one. It stays the same tensor, which may have a `.grad`."""
    for slot in slots:
        if slot.alias is not None and slot.split_bits and place_of(local(slot.alias)) != slot.place:
            set_data(slot.alias, _alias_of(slot))


def make_whole(slot: Slot) -> None:
    """For good. The caller gives it a fitting master afterwards."""
    weight, low = local(slot.parameter).data, slot.low
    if low is not None and weight.dtype is torch.bfloat16 and low.shape == weight.shape:
        master = joined(weight, low)
        weight.copy_(master)  # A tie that is not rounded as torch does it would be taken for an edit.
        slot.master = slot.distributed(master)
    forget(slot)


def forget(slot: Slot) -> None:
    slot.master_bits, slot.low, slot.alias = 0, None, None


def joined(weight: Tensor, low: Tensor) -> Tensor:
    """The whole master, for tensors of any layout and device."""
    weight = weight if is_dense(weight) else weight.contiguous()
    return SplitMasters([weight], [in_order_of(weight, low.to(weight.device))]).joined()[0]


def exact_values(slot: Slot) -> Tensor:
    """What the optimizer works on. Of a split master, a copy."""
    if not slot.split_bits:
        return slot.target
    weight, low = local(slot.parameter).detach(), slot.low
    return slot.distributed(weight.float() if low is None or low.shape != weight.shape else joined(weight, low))


@contextmanager
def whole(slots: Sequence[Slot]) -> Iterator[None]:
    """Inside, the split masters among `slots` are whole ones too. What is not stored before the end is lost."""
    split = [slot for slot in slots if slot.split_bits]
    try:
        for members, masters in alike(split):
            for slot, master in zip(members, outside_inference_mode(masters.joined)(), strict=True):
                slot.master = slot.distributed(master)
        yield
    finally:
        for slot in split:
            slot.master = None


class Spare(Enum):
    """Which low bits outlast a whole master. A checkpoint's must, while the model has other weights or gets its own."""

    NONE = auto()
    UNCHANGED = auto()
    BF16_VALUES = auto()


def store(slots: Sequence[Slot], seed: int | None = None, spare: Spare = Spare.NONE) -> None:
    """Splits the whole masters of `slots`, with the noise of that `seed` or else to nearest."""
    for members, masters in alike(slots):
        keys = None if seed is None else keys_for(seed, [slot.position for slot in members])
        _store(masters, [slot.target for slot in members], keys, spare)


def low_bits_to_come(slot: Slot, weight: Tensor, spare: Spare) -> Tensor:
    """Those that `store` would leave now, while the parameter is the whole master and `weight` is set aside."""
    assert slot.low is not None
    low = slot.low.clone()
    _store(SplitMasters([local(weight).clone()], [low]), [slot.parameter], None, spare)
    return low


def _store(masters: SplitMasters, whole: Sequence[Tensor], keys: Table | None, spare: Spare) -> None:
    values = [in_order_of(weight, local(each).detach()) for weight, each in zip(masters.weights, whole, strict=True)]
    for pack in packs_of(values):
        exact, spared = formats.with_plain_nans(pack.read(values)), None
        if keys is None and masters.bits == 16:
            pack.write(masters.weights, exact.bfloat16())
            continue
        if spare is not Spare.NONE:
            spared = exact == (masters.load(pack) if spare is Spare.UNCHANGED else exact.bfloat16())
        masters.store(pack, exact, pack.noise(keys), spared)
