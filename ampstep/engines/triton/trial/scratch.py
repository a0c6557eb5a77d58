"""The memory that a trial runs on, and the comparison of its results.

A trial may run under the user's default device and dtype, and must not draw from torch's generators. So it makes its
values with numpy.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ampstep.engines.triton.launches import Build
from ampstep.storage import sums
from ampstep.storage.moments import DTYPES
from ampstep.storage.sums import Addition, SumVariant, empty_sum, is_coded, parts_of
from ampstep.tensors import offload
from ampstep.tensors.tables import CODES, FP32, SQUARED8, Table, chunks_of

CHUNK = 2048
"""A chunk's length in elements. It is shorter than the engine's, so that a small tensor has several chunks."""

TOLERANCE = 1e-5
"""The kernels should match torch bit for bit. This lets a card pass whose assembler fuses a product with a sum."""

_CAPACITY = 2**18
# In each floating-point format these bytes are a large number, so a load of one shows as plainly as a store.
_GUARD = 0x7B
_GAP = 64


class WrongResult(Exception):
    """A kernel ran, and did something else than it should."""


class Scratch:
    """One block of device memory, with guard values around each tensor. The order is `add`, `run`, `read`."""

    def __init__(self, device: torch.device) -> None:
        host = offload.Host() if device in offload.devices_in_use else None
        self._memory = offload.empty_flat(_CAPACITY, torch.uint8, device, host)
        self._sent = self._fetched = torch.from_numpy(np.full(_CAPACITY, _GUARD, np.uint8))
        self._is_output = np.zeros(_CAPACITY, bool)
        self._end = 0

    def add(self, values: Tensor, *, is_output: bool, is_aligned: bool = True) -> Tensor:
        """Returns the flat tensor on the device that is going to hold `values`."""
        # The scales of an 8-bit sum lie before its codes, and fit into the gap.
        values, before = (values, None) if not is_coded(values) else parts_of(values)
        start = (self._end // _GAP + 3) * _GAP + (0 if is_aligned else max(values.itemsize, 2 * (before is not None)))
        self._end = start + values.nbytes
        assert self._end < _CAPACITY - 8 * CHUNK, "a kernel that runs past its tensor must still be within the block"
        self._sent[start : self._end].view(values.dtype).copy_(values.reshape(-1))
        self._is_output[start : self._end] = is_output
        if before is None:
            return self._memory[start : self._end].view(values.dtype)
        self._sent[start - before.nbytes : start].view(before.dtype).copy_(before)
        self._is_output[start - before.nbytes : start] = is_output
        return self._memory[start : self._end].view(CODES)

    def add_table(self, table: Any, dtype: type = np.int64) -> Tensor:
        return self.add(torch.from_numpy(np.array(table, dtype)), is_output=False)

    def run(self, build: Build, programs: int, *arguments: object) -> None:
        """Launches a kernel, waits for it, and checks that it has written nothing but its outputs."""
        self._memory.copy_(self._sent)
        build.launch(programs, *arguments)
        self._fetched = self._memory.cpu()
        if ((self._fetched.numpy() != self._sent.numpy()) & ~self._is_output).any():
            raise WrongResult("it wrote outside its outputs")

    def read(self, tensor: Tensor) -> Tensor:
        """What `run` has left in a tensor that `add` has returned."""
        start = int(tensor.storage_offset()) * tensor.itemsize
        return self._fetched[start : start + tensor.nbytes].view(tensor.dtype)


def uniform(size: int, low: float, high: float, seed: int) -> Tensor:
    """Random fp32 values whose signs depend only on the position, so that sums do not cancel and errors stay small."""
    signs = np.where(np.arange(size) % 3 == 0, -1.0, 1.0)
    return torch.from_numpy((np.random.default_rng(seed).uniform(low, high, size) * signs).astype(np.float32))


def in_format(values: Tensor, kind: int) -> Tensor:
    """fp32 values as a gradient, or a sum of gradients, of that kind."""
    if kind != SQUARED8:
        return values.to(DTYPES[kind])
    codes = empty_sum(values, kind)
    sums.add(Addition(SumVariant(kind, FP32, True), [codes], [values], np.zeros(1, np.int64)))
    return codes


def doubles(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, np.float64))


def chunks_for(sizes: Sequence[int]) -> Table:
    return chunks_of(sizes, range(len(sizes)), CHUNK)


def compare(name: str, found: Tensor, expected: Tensor, step: float = 0.0) -> None:
    """Raises `WrongResult` unless the values agree. A few may be off by `step`, their format's relative spacing."""
    ours, theirs = (each.reshape(-1).double().numpy() for each in (found, expected))
    # The absolute bound is two steps of fp32's subnormals.
    near, within_a_step = (np.isclose(ours, theirs, rtol, 2.0**-148) for rtol in (TOLERANCE, TOLERANCE + step))
    if not within_a_step.all() or near.mean() < 0.95:
        worst = int(np.argmin(near if within_a_step.all() else within_a_step))
        raise WrongResult(
            f"{(~near).sum()} of {len(near)} values of {name} are wrong, such as {ours[worst]:.8g} where torch has "
            f"{theirs[worst]:.8g}"
        )
