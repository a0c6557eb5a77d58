"""Peak memory, counted from the tensors that are alive."""

import gc
import time
import weakref
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

TENSORS, SIZE = 16, 2**16


class Wide(torch.nn.Module):
    """A model for Trainer that has next to no activations."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.ones(SIZE, dtype=torch.bfloat16) for _ in range(TENSORS))

    def forward(self, input_ids, labels):
        return {"loss": sum((each * 2).sum() for each in self.weights)}


class Alive(TorchDispatchMode):
    """Follows the memory that torch's operations return, on one type of device or on all.

    It counts a mapped file too, once an operation has returned a view of it, unless `counts_files` is false.
    """

    def __init__(self, parameters, device_type=None, counts_files=True):
        super().__init__()
        self.parameters, self.device_type, self.counts_files = parameters, device_type, counts_files
        self.sizes, self.total, self.peak, self._has_sent = {}, 0, 0, False

    def __enter__(self):
        gc.collect()  # An earlier test's step would move its masters to the host meanwhile, and those would count.
        resize = torch.UntypedStorage.resize_

        def resized(storage, size):  # FSDP frees and allocates its gathered weights in this way.
            if storage._cdata in self.sizes:
                self.total += size - self.sizes[storage._cdata]
                self.sizes[storage._cdata] = size
            return resize(storage, size)

        self._patch = mock.patch.object(torch.UntypedStorage, "resize_", resized)
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._patch.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = function(*args, **(kwargs or {}))
        for storage in (each.untyped_storage() for each in tree_leaves(result) if _has_memory(each)):
            if storage._cdata not in self.sizes and self._counts(storage):
                self.sizes[storage._cdata] = storage.nbytes()
                self.total += storage.nbytes()
                weakref.finalize(storage, self._freed, storage._cdata)
        if self._has_sent and self.total > self.peak:
            time.sleep(0.05)  # gloo's threads let go of a message's tensors a moment after it has arrived.
            self._has_sent = False
        self._has_sent |= function.namespace == "c10d"
        self.peak = max(self.peak, self.total)
        return result

    def _counts(self, storage):
        if self.device_type not in (None, storage.device.type):
            return False
        return self.counts_files or not _is_in_a_file(storage)

    def _freed(self, key):
        self.total -= self.sizes.pop(key)

    def per_parameter(self):
        """The peak since the last call."""
        peak, self.peak = self.peak, self.total
        return peak / self.parameters


def _has_memory(value):
    return isinstance(value, torch.Tensor) and not (isinstance(value, DTensor) or value.is_meta or value.is_sparse)


def _is_in_a_file(storage):
    if storage.resizable():  # torch has allocated it.
        return False
    with open("/proc/self/maps") as regions:
        for span, _, _, _, inode, *_ in map(str.split, regions):
            start, end = (int(each, 16) for each in span.split("-"))
            if start <= storage.data_ptr() < end:
                return inode != "0"
    return False
