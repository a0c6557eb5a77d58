"""Where tensors lie in memory."""

from collections.abc import Sequence

from torch import Tensor

from ampstep.core import torch_internals


def pointers(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


class LayoutGuard:
    """Tells whether tensors still have the classes, dtypes, devices, shapes and strides of those it was made from."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._count, self._check = len(tensors), torch_internals.layout_guard(tensors)

    def holds_for(self, tensors: Sequence[object]) -> bool:
        return len(tensors) == self._count and self._check(*tensors)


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


def same_order(one: Tensor, other: Tensor) -> bool:
    """Whether the n-th element in memory is the same element of both."""
    if one.shape != other.shape:
        return False
    sizes = zip(one.shape, one.stride(), other.stride(), strict=True)
    return one.numel() == 0 or all(size == 1 or this == that for size, this, that in sizes)
