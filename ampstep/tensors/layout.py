"""Where tensors lie in memory."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ampstep.compat import torch_internals
from ampstep.tensors.devices import has_addresses
from ampstep.tensors.tables import KINDS


def pointers(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


class LayoutGuard:
    """Tells whether tensors still have the classes, dtypes, devices, shapes and strides of those it was made from."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._count, self._check = len(tensors), torch_internals.layout_guard(tensors)

    def holds_for(self, tensors: Sequence[object]) -> bool:
        return len(tensors) == self._count and self._check(*tensors)


class KnownShapes:
    """Remembers the shapes that some tensors have now. A lazy module's tensors have none yet, and are left out."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._shapes = {index: tensor.shape for index, tensor in enumerate(tensors) if not is_lazy(tensor)}
        self._tensors = [tensors[index] for index in self._shapes]
        plain = all(tensor.layout is torch.strided for tensor in self._tensors)
        self._guard = LayoutGuard(self._tensors) if plain else None

    def changed(self) -> dict[int, torch.Size] | None:
        """The old shapes of the tensors that were resized, by index. `None` if a quick look finds no change at all."""
        if self._guard is not None and self._guard.holds_for(self._tensors):
            return None
        pairs = zip(self._shapes.items(), self._tensors, strict=True)
        return {index: old for (index, old), tensor in pairs if tensor.shape != old}


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is neither sparse nor of a subclass, so that its memory holds its values."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided


def has_formats(tensor: Tensor) -> bool:
    """Whether the kernels and the compact formats can read the tensor's elements from its memory."""
    return is_plain(tensor) and tensor.dtype in KINDS and not tensor.is_neg()


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def flattened(tensor: Tensor) -> Tensor:
    """The elements in the order of memory. It is a view if the tensor is dense."""
    return tensor.as_strided((tensor.numel(),), (1,)) if is_dense(tensor) else tensor.reshape(-1)


def stretch_of(tensor: Tensor, start: int, size: int) -> Tensor:
    """A flat view of some elements of a dense tensor, in the order of memory."""
    return tensor.as_strided((size,), (1,), tensor.storage_offset() + start)


def same_order(one: Tensor, other: Tensor) -> bool:
    """Whether the n-th element in memory is the same element of both."""
    if one.shape != other.shape:
        return False
    sizes = zip(one.shape, one.stride(), other.stride(), strict=True)
    return one.numel() == 0 or all(size == 1 or this == that for size, this, that in sizes)


def overlapping(tensors: Sequence[Tensor]) -> list[list[int]]:
    """The indices of each set of two or more tensors whose stretches of memory overlap, directly or through another."""
    spans = sorted((*span, index) for index, tensor in enumerate(tensors) if (span := span_of(tensor)) is not None)
    sets: list[list[int]] = []
    reached = ("", 0), 0
    for space, start, end, index in spans:
        if (space, start) >= reached:
            sets.append([])
        sets[-1].append(index)
        reached = max(reached, (space, end))
    return [sorted(indices) for indices in sets if len(indices) > 1]


def span_of(tensor: Tensor) -> tuple[tuple[str, int], int, int] | None:
    """The device and buffer, the first address, and the one past the last. `None` for a tensor without plain memory."""
    if is_lazy(tensor) or tensor.is_meta or not tensor.numel() or not (start := _address(tensor)):
        return None
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (str(tensor.device), buffer_of(tensor)), start, start + (last + 1) * tensor.element_size()


def buffer_of(tensor: Tensor) -> int:
    """The buffer that a tensor lies in. Two `data_ptr()`s on one device can be compared only if this is the same.

    It is 0 where pointers are addresses, since two storages may then share memory, as after `torch.from_numpy`.
    """
    return 0 if has_addresses(tensor) else tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()


class Place(NamedTuple):
    """Which elements of memory a tensor is."""

    device: torch.device
    address: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    buffer: int = 0


def place_of(tensor: Tensor) -> Place:
    if (address := _address(tensor)) is None:
        return Place(tensor.device, 0, tensor.dtype, tensor.shape, ())
    return Place(tensor.device, address, tensor.dtype, tensor.shape, tensor.stride(), buffer_of(tensor))


def _address(tensor: Tensor) -> int | None:
    try:
        return tensor.data_ptr()
    except RuntimeError:  # The tensor is sparse, or a subclass that wraps other tensors.
        return None
