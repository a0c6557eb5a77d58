"""A quick proof that many tensors are where and what they were: torch's own records of them have not changed by a bit.

It only ever spares the full check. Where the records lie is found on a probe, and trusted only if each kind of change
to that probe then shows.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ampstep.compat import torch_internals
from ampstep.engines.numba.compilation import compile_kernel
from ampstep.engines.numba.memory import load_i64, store_i64
from ampstep.tensors import tables

# Fields of a task, all int64. OBJECTS is the address of a tuple's items. From PLACES on, a `_Places`.
_OBJECTS, _RECORDS, _IS_SAME, _COUNT, _PLACES = range(5)
_WORD = 8
# torch keeps the sizes and strides of more dimensions outside the record.
_MAX_DIMENSIONS = 5


class _Places(NamedTuple):
    """Indices of words in the Python object, in its `TensorImpl`, and in that one's `StorageImpl`."""

    python_class: int
    tensor: int
    storage: int
    dispatch_keys: int
    """The last of the words that are compared, from `storage` on. Reference counts come before those."""
    data: int
    size: int
    """The last of the words that are compared, from `data` on."""


class Fingerprint:
    """Of plain dense tensors. It keeps none of them alive, and reads only through the live ones that it is given."""

    def __init__(self, tensors: Sequence[Tensor], places: _Places) -> None:
        words = 3 + places.dispatch_keys - places.storage + places.size - places.data
        self._records = np.zeros((len(tensors), words), dtype=np.int64)
        self._task = np.array([0, 0, 0, len(tensors), *places], dtype=np.int64)
        self._start, self._fields = tables.writer(self._task[:_COUNT]), self._task.data
        self._addresses = self._task.ctypes.data, self._records.ctypes.data
        self._run(_kernel(records=True), tensors)
        self._compare = _kernel(records=False)

    def holds_for(self, tensors: Sequence[object]) -> bool:
        return len(tensors) == len(self._records) and self._run(self._compare, tensors)

    def _run(self, kernel: Any, tensors: Sequence[object]) -> bool:
        held, (task, records) = tuple(tensors), self._addresses
        self._start(id(held) + tuple.__basicsize__, records, False)
        kernel.ctypes(task)
        return bool(self._fields[_IS_SAME])


def fingerprint_of(tensors: Sequence[Tensor]) -> Fingerprint | None:
    """`None` if the records do not say everything about these tensors."""
    places = find_places()
    if places is None or not all(map(_is_covered, tensors)):
        return None
    return Fingerprint(tensors, places)


def _is_covered(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and tensor.ndim <= _MAX_DIMENSIONS


@cache
def _kernel(records: bool) -> Any:
    def walk(task: int) -> None:
        objects, record = load_i64(task, _OBJECTS), load_i64(task, _RECORDS)
        class_at, tensor_at = load_i64(task, _PLACES), load_i64(task, _PLACES + 1)
        spans = (
            (load_i64(task, _PLACES + 2), load_i64(task, _PLACES + 3)),
            (load_i64(task, _PLACES + 4), load_i64(task, _PLACES + 5)),
        )
        for index in range(load_i64(task, _COUNT)):
            # No pointer is followed before what holds it has been found the same.
            source = load_i64(objects, index)
            if records:
                store_i64(record, 0, load_i64(source, class_at))
            elif load_i64(record, 0) != load_i64(source, class_at):
                return
            record, next_at = record + _WORD, tensor_at
            for first, last in spans:
                source, differs = load_i64(source, next_at), 0
                for word in range(last + 1 - first):
                    if records:
                        store_i64(record, word, load_i64(source, first + word))
                    differs |= load_i64(record, word) ^ load_i64(source, first + word)
                if differs:
                    return
                record, next_at = record + _WORD * (last + 1 - first), first
        store_i64(task, _IS_SAME, 1)

    return compile_kernel(walk, [records])


@cache
def find_places() -> _Places | None:
    """`None` on a Python or a torch whose records are not as expected."""
    if sys.implementation.name != "cpython" or ctypes.sizeof(ctypes.c_void_p) != _WORD:
        return None
    try:
        with torch.inference_mode(False):
            places = _search(_probe())
            return places if all(_shows(change, places) for change in _CHANGES) else None
    except Exception:  # The full check needs none of this.
        return None


def _probe() -> Tensor:
    """With gaps, so that a new stride changes none of the flags that torch derives from it."""
    return torch.zeros(1009, dtype=torch.float32, device="cpu").as_strided_((2,) * 5, (243, 81, 27, 9, 3), 1)


def _search(probe: Tensor) -> _Places:
    held = (probe,)
    if type(probe) is not Tensor or _word_at(id(held) + tuple.__basicsize__) != id(probe):
        raise ValueError
    (tensor, storage, dispatch_keys), memory = torch_internals.records_of(probe), probe.untyped_storage()
    return _Places(
        *_find(id(probe), Tensor.__basicsize__ // _WORD, id(Tensor), tensor),
        *_find(tensor, 32, storage, dispatch_keys),
        *_find(storage, 12, memory.data_ptr(), memory.nbytes()),
    )


def _find(address: int, limit: int, first: int, second: int) -> tuple[int, int]:
    """The indices of two words, which come in that order. It reads no further than it must."""
    found: list[int] = []
    for index in range(limit):
        if _word_at(address + _WORD * index) == (second if found else first):
            if found:
                return found[0], index
            found.append(index)
    raise ValueError


def _word_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _shows(change: Callable[[Tensor], object], places: _Places) -> bool:
    probe = _probe()
    fingerprint = Fingerprint([probe], places)
    was_same = fingerprint.holds_for([probe])
    change(probe)
    return was_same and not fingerprint.holds_for([probe])


_CHANGES: list[Callable[[Tensor], object]] = [
    lambda probe: probe.as_strided_(probe.shape, (243, 81, 27, 9, 4), 1),
    lambda probe: probe.as_strided_(probe.shape, probe.stride(), 2),
    lambda probe: probe.as_strided_((2, 2, 2, 1, 4), probe.stride(), 1),
    lambda probe: setattr(probe, "data", probe.view(torch.int32)),
    lambda probe: setattr(probe, "data", _probe()),
    lambda probe: setattr(probe, "__class__", nn.Parameter),
    lambda probe: probe.untyped_storage().resize_(0),
]
