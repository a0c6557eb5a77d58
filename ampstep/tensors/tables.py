"""Tables of numbers and addresses, which is how kernels reach tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from struct import Struct
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

# How kernels name element types. NONE: there is no such tensor. The 8-bit ones are those of `storage/formats.py`.
NONE, FP32, FP16, BF16, SIGNED8, UNSIGNED8, SQUARED8 = range(7)
PAIRED_FIRST, PAIRED_SECOND = 7, 8
"""Adam's two moments where they share one byte, as `storage/pairs.py` has it."""
CODES = torch.bits8
"""The dtype of an 8-bit sum of gradients. torch has no arithmetic for it, so codes cannot be taken for values."""
KINDS = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16, CODES: SQUARED8}

Table = NDArray[np.int64]


def writer(array: NDArray[Any]) -> Callable[..., None]:
    """A function that fills a contiguous array from its arguments, on a cold cache several times faster than numpy."""
    return partial(Struct(f"{array.size}{array.dtype.char}").pack_into, array.data, 0)


def chunks_of(sizes: Sequence[int] | Table, indices: Sequence[int], length: int) -> Table:
    """Rows of (tensor index, first element, element count) that cover the chosen tensors. An empty one gets a row."""
    chosen = np.asarray(indices, dtype=np.int64)
    totals = np.asarray(sizes, dtype=np.int64)[chosen]
    counts = np.maximum(1, -(-totals // length))
    starts = (np.arange(counts.sum(), dtype=np.int64) - np.repeat(counts.cumsum() - counts, counts)) * length
    return np.stack([np.repeat(chosen, counts), starts, np.minimum(length, np.repeat(totals, counts) - starts)], axis=1)
