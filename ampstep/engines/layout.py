"""Where tensors lie in memory, for kernels that reach them through raw pointers."""

from collections.abc import Callable, Sequence
from functools import partial
from struct import Struct
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ampstep import torch_internals

# How kernels name element types. NONE: there is no such tensor.
NONE, FP32, FP16, BF16 = range(4)
KINDS = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16}

Table = NDArray[np.int64]


def pointers(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


def writer(array: NDArray[Any]) -> Callable[..., None]:
    """Fills a contiguous array from its arguments. On a cold cache numpy's assignment takes several times as long."""
    return partial(Struct(f"{array.size}{array.dtype.char}").pack_into, array.data, 0)


class Likeness:
    """What kernels assume about some tensors, other than their addresses."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._count, self._check = len(tensors), torch_internals.likeness_check(tensors)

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


def chunks(sizes: Sequence[int], indices: Sequence[int], length: int) -> Table:
    """Rows of (tensor index, first element, element count) that cover the chosen tensors. An empty one gets a row."""
    chosen = np.asarray(indices, dtype=np.int64)
    totals = np.asarray(sizes, dtype=np.int64)[chosen]
    counts = np.maximum(1, -(-totals // length))
    starts = (np.arange(counts.sum(), dtype=np.int64) - np.repeat(counts.cumsum() - counts, counts)) * length
    return np.stack([np.repeat(chosen, counts), starts, np.minimum(length, np.repeat(totals, counts) - starts)], axis=1)
