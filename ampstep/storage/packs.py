"""Working through tensors in packs of bounded size, so that no fp32 copy of a whole one is ever made."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ampstep.storage import formats
from ampstep.storage.formats import BLOCK
from ampstep.tensors import multi_tensor
from ampstep.tensors.batches import Piece, batches
from ampstep.tensors.layout import stretch_of
from ampstep.tensors.tables import Table, chunks_of
from ampstep.tensors.transfers import joined, upload

# A pack has at most this many elements. About ten such temporaries are alive at once, and on a CPU they stay cached.
CAPACITY = {"cpu": 2**17, "other": 2**22}


def blocks_in(size: int) -> int:
    return -(-size // BLOCK)


class Pack:
    """Pieces of dense tensors, as one matrix with a row for each block. A piece's last row is filled with zeros.

    The lists that it is given must have the sizes that it was made for. It takes the same launches for any number.
    """

    def __init__(self, pieces: list[Piece], device: torch.device) -> None:
        self.pieces, self._device = pieces, device
        self._rows = [blocks_in(piece.size) for piece in pieces]
        self._gaps = [-piece.size % BLOCK for piece in pieces]

    def cut(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Flat views of this pack's pieces of `tensors`."""
        return [stretch_of(tensors[index], start, size) for index, start, size in self.pieces]

    def split(self, matrix: Tensor) -> list[Tensor]:
        """Views of a matrix, one for each piece, that match those of `cut`."""
        sizes = [size for piece, gap in zip(self.pieces, self._gaps, strict=True) for size in (piece.size, gap)]
        return list(matrix.view(-1).split_with_sizes(sizes)[::2])

    def read(self, tensors: Sequence[Tensor]) -> Tensor:
        """The pieces as a matrix that must not be written. The tensors have one dtype, and may be on another device."""
        parts = self.cut(tensors)
        if any(self._gaps):
            zeros = parts[0].new_zeros(BLOCK)
            parts = [each for part, gap in zip(parts, self._gaps, strict=True) for each in (part, zeros[:gap])]
        return joined(parts).to(self._device).view(-1, BLOCK)

    def write(self, tensors: Sequence[Tensor], matrix: Tensor) -> None:
        multi_tensor.copy_(self.cut(tensors), self.split(matrix))

    def read_bits(self, tensors: Sequence[Tensor]) -> Tensor:
        """The matrix with each element's stored bits as an int32, which is what `formats.py` takes."""
        matrix = self.read(tensors)
        return (matrix.view(torch.int16) if matrix.dtype is torch.bfloat16 else matrix).int()

    def write_bits(self, tensors: Sequence[Tensor], bits: Tensor) -> None:
        dtype = tensors[self.pieces[0].tensor].dtype
        self.write(tensors, bits.short().view(dtype) if dtype is torch.bfloat16 else bits.to(dtype))

    def read_scales(self, scales: Sequence[Tensor]) -> Tensor:
        return joined(self._cut_scales(scales)).to(self._device).int().view(-1, 1)

    def write_scales(self, scales: Sequence[Tensor], column: Tensor) -> None:
        multi_tensor.copy_(self._cut_scales(scales), column.short().view(-1).split_with_sizes(self._rows))

    def _cut_scales(self, scales: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(self.pieces, self._rows, strict=True)
        return [stretch_of(scales[piece.tensor], piece.start // BLOCK, rows) for piece, rows in pairs]

    def noise(self, keys: Table | None) -> Tensor:
        """The rounding noise of each element, from a key per tensor. Without keys, the noise rounds to nearest."""
        if keys is None:
            return torch.full((), formats.NEAREST, dtype=torch.int32, device=self._device)
        owners, firsts, _ = self._each_row
        row_keys, first_elements = self._upload(np.stack([keys[owners], firsts])).unsqueeze(2)
        noise: Tensor = formats.random_bits(row_keys, first_elements + self._lanes())
        return noise

    def elements(self) -> Tensor:
        """The place of each element in its tensor's memory."""
        return self._upload(self._each_row[1]).unsqueeze(1) + self._lanes()

    def without_filling(self, matrix: Tensor) -> Tensor:
        """The matrix with its padding set to 0 again, since arithmetic may have changed that."""
        if not any(self._gaps):
            return matrix
        return torch.where(self._lanes() < self._upload(self._each_row[2]).unsqueeze(1), matrix, 0)

    @cached_property
    def _each_row(self) -> tuple[Table, Table, Table]:
        """For each row of the matrix: its tensor, its first element, and how many elements it has."""
        tensors, starts, sizes = np.array(self.pieces, dtype=np.int64).T
        pieces, offsets, counts = chunks_of(sizes, range(len(sizes)), BLOCK).T
        return tensors[pieces], starts[pieces] + offsets, counts

    def _lanes(self) -> Tensor:
        return torch.arange(BLOCK, dtype=torch.int32, device=self._device)

    def _upload(self, table: Table) -> Tensor:
        return upload(table.astype(np.int32), torch.int32, self._device)


def packs_of(like: Sequence[Tensor], device: torch.device | None = None, least: int = 0) -> Iterator[Pack]:
    """Packs that cover tensors of these sizes. They are worked on where those are, or on `device`."""
    device = device or like[0].device
    capacity = max(least, CAPACITY.get(device.type, CAPACITY["other"]))
    for batch in batches(map(Tensor.numel, like), capacity, cuts=True, multiple=BLOCK):
        if pieces := [piece for piece in batch if piece.size]:
            yield Pack(pieces, device)
