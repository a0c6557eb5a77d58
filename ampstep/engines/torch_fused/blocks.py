"""Working through 16-bit tensors block by block, so that their fp32 copies fit in a scratch buffer of bounded size."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ampstep.compat.inference import outside_inference_mode
from ampstep.tensors.batches import batches
from ampstep.tensors.layout import stretch_of

# A block has at most this many elements. On a CPU it then stays in the cache between its passes, and on a GPU its
# work takes longer than the host needs to launch it.
CAPACITY = {"cpu": 2**20, "cuda": 2**24}
# A tensor that starts on a multiple of this many elements gets vector loads.
_ALIGNMENT = 8

_Buffer = Callable[[int], Tensor]
"""Gives the scratch buffer for elements of so many bytes."""


class Scratch:
    """An fp32 buffer and a 16-bit one, which grow to the largest size that was asked for."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[torch.device, int], Tensor] = {}

    @outside_inference_mode
    def buffer(self, device: torch.device, size: int, width: int) -> Tensor:
        """A byte tensor with room for at least `size` elements of `width` bytes."""
        known = self._buffers.get((device, width))
        if known is None or known.numel() < size * width:
            known = self._buffers[device, width] = torch.empty(size * width, dtype=torch.uint8, device=device)
        return known


class Block:
    """Some whole tensors of a list, or one stretch of a long tensor. It holds none of them."""

    def __init__(self, indices: list[int], like: Sequence[Tensor], stretch: range | None, buffer: _Buffer) -> None:
        self.indices, self._stretch, self._buffer = indices, stretch, buffer
        if stretch is None:
            self._layouts = [(like[index].shape, like[index].stride()) for index in indices]
        else:
            self._layouts = [(torch.Size([len(stretch)]), (1,))]
        self.size = sum(shape.numel() for shape, _ in self._layouts)
        self._staged: dict[tuple[torch.dtype, int], tuple[Tensor, Tensor, list[Tensor]]] = {}

    @property
    def is_whole(self) -> bool:
        return self._stretch is None

    def pick(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """This block's part of a list whose tensors are laid out like those that it was made for."""
        return self.cut([tensors[index] for index in self.indices])

    def cut(self, members: list[Tensor]) -> list[Tensor]:
        if self._stretch is None:
            return members
        return [stretch_of(each, self._stretch.start, self.size) for each in members]

    def staged(self, dtype: torch.dtype, width: int | None = None) -> tuple[Tensor, list[Tensor]]:
        """This block's room in the scratch buffer of that `width`: one flat tensor, and views shaped like `pick`'s."""
        key = dtype, width or dtype.itemsize
        buffer, known = self._buffer(key[1]), self._staged.get(key)
        if known is None or known[0] is not buffer:
            known = self._staged[key] = buffer, *self._views(buffer, dtype)
        return known[1:]

    @outside_inference_mode
    def _views(self, buffer: Tensor, dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
        flat, views, offset = buffer.view(dtype)[: self.size], [], 0
        for shape, strides in self._layouts:
            views.append(flat.as_strided(shape, strides, offset))
            offset += shape.numel()
        return flat, views


def blocks_of(like: Sequence[Tensor], indices: Sequence[int], scratch: Scratch) -> list[Block]:
    """Blocks that cover the dense tensors at `indices`. Empty tensors are left out."""
    capacity = CAPACITY[like[0].device.type]
    buffer = partial(scratch.buffer, like[0].device, min(capacity, sum(like[index].numel() for index in indices)))
    # Odd sizes come last, so that the others stay aligned without gaps between them.
    order = sorted((index for index in indices if like[index].numel()), key=lambda i: like[i].numel() % _ALIGNMENT != 0)
    blocks = []
    for batch in batches((like[index].numel() for index in order), capacity, cuts=True):
        members, (_, start, size) = [order[piece.tensor] for piece in batch], batch[0]
        blocks.append(
            Block(members, like, range(start, start + size) if size < like[members[0]].numel() else None, buffer)
        )
    return blocks
