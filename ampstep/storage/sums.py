"""The sums of a window's gradients in 16 or 8 bits, in plain torch operations.

A 16-bit sum is a bf16 tensor. An 8-bit sum is a tensor of *codes*, with its parameter's shape and layout. The scales of
its blocks lie just before it in the same memory, the first block's last. So one tensor, or one address, gives both.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ampstep.storage import formats
from ampstep.storage.formats import BLOCK
from ampstep.storage.packs import Pack, blocks_in, packs_of
from ampstep.tensors import multi_tensor, offload
from ampstep.tensors.layout import is_dense, is_plain, pointers, stretch_of
from ampstep.tensors.offload import Home, Host
from ampstep.tensors.tables import BF16, CODES, NONE, SQUARED8, Table
from ampstep.tensors.transfers import joined

KIND_WITH = {32: NONE, 16: BF16, 8: SQUARED8}
"""The format for each value of `grad_bits`."""
_ALIGNMENT = 64


class SumVariant(NamedTuple):
    """The facts that one build of the kernel that adds is compiled for."""

    sum_kind: int
    gradient_kind: int
    """NONE if the sums are only to be multiplied."""
    is_first: bool
    """Whether the sums have no values yet."""


class Addition(NamedTuple):
    """Sets each sum to `sum * factor + gradient`. The tensors are dense, on one device, and laid out alike in pairs."""

    variant: SumVariant
    sums: Sequence[Tensor]
    gradients: Sequence[Tensor]
    keys: Table
    """For each sum, the key of its rounding noise."""
    factor: float = 1.0

    def table(self) -> Table:
        """For kernels, a column per sum: its address, its gradient's, its key, and the bits of the fp32 factor."""
        factors = [np.float32(self.factor).view(np.int32)] * len(self.sums)
        return np.array([pointers(self.sums), pointers(self.gradients or self.sums), self.keys, factors], np.int64)


def is_coded(tensor: Tensor) -> bool:
    return tensor.dtype is CODES


def empty_sum(like: Tensor, kind: int, home: Home = None) -> Tensor:
    """A sum without values, laid out like the dense tensor `like`."""
    dtype, start = (torch.bfloat16, 0) if kind == BF16 else (torch.int8, _room_for_scales(like.numel()))
    memory = offload.empty_flat(start + like.numel(), dtype, like.device, home)
    return memory.as_strided(like.shape, like.stride(), start).view(dtype if kind == BF16 else CODES).detach()


def _room_for_scales(size: int) -> int:
    return -(-2 * blocks_in(size) // _ALIGNMENT) * _ALIGNMENT


def parts_of(codes: Tensor) -> tuple[Tensor, Tensor]:
    """Views of an 8-bit sum's codes as int8, and of its scales as int16, with the first block's last."""
    plain, size = codes.view(torch.int8), 2 * blocks_in(codes.numel())
    return plain, stretch_of(plain, -size, size).view(torch.int16)


def from_parts(plain: Tensor, scales: Tensor, home: Home) -> Tensor:
    """A new 8-bit sum from what `parts_of` has returned."""
    codes = empty_sum(plain, SQUARED8, home)
    for target, source in zip(parts_of(codes), (plain, scales), strict=True):
        target.copy_(source)
    return codes


def moved_sum(total: Tensor, device: torch.device) -> Tensor:
    """`total.to(device)`, for a sum in any format."""
    return from_parts(*parts_of(total), device) if is_coded(total) and total.device != device else total.to(device)


def placed_sum(total: Tensor, host: Host | None) -> Tensor:
    """A sum in any format, or its offloaded copy."""
    if host is None or offload.is_offloaded(total) or not is_plain(total) or not is_dense(total):
        return total
    return from_parts(*parts_of(total), host) if is_coded(total) else offload.placed(total, host)


def _parts_of_stretch(total: Tensor, start: int, size: int) -> list[Tensor]:
    if not is_coded(total):
        return [stretch_of(total, start, size)]
    (plain, scales), rows = parts_of(total), blocks_in(size)
    return [stretch_of(plain, start, size), stretch_of(scales, len(scales) - start // BLOCK - rows, rows)]


def read_stretch(total: Tensor, start: int, size: int) -> Tensor:
    """Some whole blocks of a dense sum, as a flat sum of their own."""
    plain, *scales = _parts_of_stretch(total, start, size)
    return from_parts(plain, scales[0], None) if scales else plain


def write_stretch(total: Tensor, start: int, part: Tensor) -> None:
    for target, source in zip(
        *(_parts_of_stretch(*each, len(part)) for each in ((total, start), (part, 0))), strict=True
    ):
        target.copy_(source)


class Sums:
    """Dense tensors of one dtype on one device: 8-bit sums, 16-bit sums, or any other gradients."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        parts = [parts_of(each) for each in tensors if is_coded(each)]
        self._stored = [plain for plain, _ in parts] or tensors
        self._scales = [scales for _, scales in parts]

    def load(self, pack: Pack) -> Tensor:
        """The pack's values in fp32, as a matrix that must not be written."""
        if not self._scales:
            return pack.read(self._stored).float()
        scales = joined(self._cut_scales(pack)).flip(0).int().view(-1, 1)
        values: Tensor = formats.load_sum(pack.read_bits(self._stored), scales)
        return values

    def store(self, pack: Pack, values: Tensor, noise: Tensor) -> None:
        if not self._scales:
            pack.write_bits(self._stored, formats.store_bf16_sum(values, noise))
            return
        magnitudes = pack.without_filling(formats.as_bits(values) & formats.MAGNITUDE)
        scales, targets = formats.unit_of(magnitudes.amax(1, keepdim=True)), self._cut_scales(pack)
        multi_tensor.copy_(targets, scales.short().view(-1).flip(0).split_with_sizes(list(map(len, targets))))
        pack.write_bits(self._stored, formats.store_sum(values, scales, noise))

    def _cut_scales(self, pack: Pack) -> list[Tensor]:
        """The scales of the pack's rows, from the last row to the first."""
        parts = []
        for index, start, size in reversed(pack.pieces):
            scales, rows = self._scales[index], blocks_in(size)
            parts.append(stretch_of(scales, len(scales) - start // BLOCK - rows, rows))
        return parts


def add(addition: Addition) -> None:
    variant, sums, gradients = addition.variant, Sums(addition.sums), Sums(addition.gradients)
    for pack in packs_of(addition.sums):
        if variant.is_first:
            values = gradients.load(pack)
        else:
            values = sums.load(pack) * addition.factor
            if variant.gradient_kind != NONE:
                values += gradients.load(pack)
        sums.store(pack, values, pack.noise(addition.keys))


def decode_into(targets: Sequence[Tensor], codes: Sequence[Tensor]) -> None:
    """Writes the values of 8-bit sums on one device into fp32 tensors that are laid out like them."""
    sums = Sums(codes)
    for pack in packs_of(codes):
        pack.write(targets, sums.load(pack))


def decoded(tensor: Tensor) -> Tensor:
    """An 8-bit sum's values in fp32. Any other tensor is returned as it is."""
    if not is_coded(tensor):
        return tensor
    values = torch.empty_strided(tensor.shape, tensor.stride(), dtype=torch.float32, device=tensor.device)
    decode_into([values], [tensor])
    return values


def decoded_pieces(codes: Sequence[Tensor]) -> Iterator[tuple[list[int], list[Tensor]]]:
    """Yields the values of 8-bit sums on one device a pack at a time, with the index of each piece's sum."""
    sums = Sums(codes)
    for pack in packs_of(codes):
        yield [piece.tensor for piece in pack.pieces], pack.split(sums.load(pack))
