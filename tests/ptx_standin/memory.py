"""Which addresses a kernel may touch, and whether its threads get in each other's way."""

import ctypes
from collections import Counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.multiprocessing.reductions import StorageWeakRef

from ampstep.storage.sums import is_coded, parts_of
from ampstep.tensors.offload import is_offloaded
from tests.cuda_standin.installed import note_use

Array = NDArray[Any]

# All of the process's memory as one array of bytes. Only addresses that passed the checks are ever used in it.
BASE = 4096
HOST = np.frombuffer(memoryview((ctypes.c_uint8 * (2**47 - BASE)).from_address(BASE)), np.uint8)

_real_data_ptr = torch.Tensor.data_ptr
_known: dict[tuple[int, int, int, bool], StorageWeakRef] = {}
bus = Counter()
"""The bytes of offloaded tensors that kernels have read and written. A load of several threads counts once."""


class Fault(RuntimeError):
    """The kernel did something that a GPU forbids or leaves undefined."""


def noting_data_ptr(tensor: torch.Tensor) -> int:
    """Stands in for `Tensor.data_ptr`: a kernel can know only of tensors whose address somebody asked for."""
    start = _real_data_ptr(tensor)
    if start and type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cuda:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        end = start + (last + 1) * tensor.element_size()
        # The scales of an 8-bit sum lie before its codes, and a kernel reaches both by this address.
        first = _real_data_ptr(parts_of(tensor)[1]) if is_coded(tensor) else start
        _known[tensor.get_device(), first, end, is_offloaded(tensor)] = StorageWeakRef(tensor.untyped_storage())
    return start


class LiveTensors:
    """The known tensors of one device whose memory has not been freed."""

    def __init__(self, device: int) -> None:
        for key in [key for key, storage in _known.items() if storage.expired()]:
            del _known[key]
        spans = np.array([(-(2**63), -(2**63), False), *sorted(key[1:] for key in _known if key[0] == device)])
        self._starts, self._ends = spans[:, 0].copy(), np.maximum.accumulate(spans[:, 1])
        self._is_offloaded = spans[:, 2].astype(bool)
        self._was_used = {writes: np.zeros(len(spans), bool) for writes in (False, True)}

    def hold(self, addresses: Array, size: int, writes: bool) -> Array:
        """For each address, whether `size` bytes from there on are within one of the tensors."""
        tensors = np.searchsorted(self._starts, addresses, "right") - 1
        self._was_used[writes][tensors] = True
        if (on_host := self._is_offloaded[tensors]).any():
            bus["written" if writes else "read"] += size * len(np.unique(addresses[on_host]))
        return addresses + size <= self._ends[tensors]

    def tell_streams(self) -> None:
        """The CUDA stand-in looks for races between streams, and does not see what a kernel does by raw addresses."""
        for writes, was_used in self._was_used.items():
            for start in self._starts[was_used].tolist():
                note_use(start, writes)


class RaceLog:
    """Here threads run in step, which would hide a race. So each byte that is touched is noted, and judged later."""

    def __init__(self) -> None:
        self._rows: list[Array] = []

    def note(self, places: Array, size: int, threads: Array, barriers: Array, written: Array | None) -> None:
        """`barriers`: how many each thread has passed. A read is noted with the value -1."""
        values = np.full(len(places) * size, -1) if written is None else written.view(np.uint8).reshape(-1)
        each_byte = (places[:, None] + np.arange(size)).reshape(-1)
        self._rows.append(np.stack([each_byte, barriers.repeat(size), threads.repeat(size), values]))

    def judge(self, block_size: int) -> None:
        """Threads may all read a byte, or all write one value to it. Anything else needs a barrier in between."""
        rows = np.concatenate([np.zeros((4, 0), np.int64), *self._rows], axis=1)
        if not rows.size:
            return
        places, barriers, threads, values = rows[:, np.lexsort(rows[1::-1])]
        new_place = np.r_[True, np.diff(places) != 0]
        new_phase = new_place | np.r_[True, np.diff(barriers) != 0]
        for who, actors, is_new in (("blocks", threads // block_size, new_place), ("threads", threads, new_phase)):
            firsts = np.flatnonzero(is_new)
            clash = np.minimum.reduceat(actors, firsts) != np.maximum.reduceat(actors, firsts)
            clash &= np.minimum.reduceat(values, firsts) != np.maximum.reduceat(values, firsts)
            if clash.any():
                place = places[firsts[clash][0]]
                raise Fault(f"{who} race for {'shared memory' if place < 0 else hex(place)}")
