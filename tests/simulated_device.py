"""Apple's MPS and Intel's Arc as Python code sees them, on the CPU's memory.

Neither has fp64. On MPS `data_ptr()` is the handle of a buffer plus an offset, and handles lie close together.
"""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

_CPU = torch.device("cpu")
_BETWEEN_HANDLES = 16
# These take tensors of both devices.
_CROSSING = {"copy_", "_foreach_copy_", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type"}


@contextmanager
def simulated(device_type, has_fp64=False):
    """Inside, tensors can be made on, and moved to, the device that this yields."""
    properties = SimpleNamespace(has_fp64=has_fp64)
    with (
        mock.patch.object(torch.xpu, "get_device_properties", lambda device=None: properties),
        mock.patch.object(torch.xpu, "_lazy_init", lambda: None),
        _Simulation(torch.device(device_type, 0), has_fp64) as simulation,
    ):
        yield simulation.device


class _Simulation(TorchFunctionMode):
    """A tensor is on the device if its storage is. It sees no operation that autograd runs."""

    def __init__(self, device, has_fp64):
        super().__init__()
        self.device, self._has_fp64 = device, has_fp64
        self._handles, self._last_handle = weakref.WeakKeyDictionary(), 2**40

    def _holds(self, value):
        return isinstance(value, Tensor) and value.layout is torch.strided and value.untyped_storage() in self._handles

    def _names_it(self, value):
        return isinstance(value, str | torch.device) and str(value).split(":")[0] == self.device.type

    def _take(self, tensor):
        self._check(tensor.dtype)
        if not tensor.is_meta and not self._holds(tensor):
            self._last_handle += _BETWEEN_HANDLES
            self._handles[tensor.untyped_storage()] = self._last_handle

    def _check(self, dtype):
        if dtype in (torch.float64, torch.complex128) and not self._has_fp64:
            raise TypeError(f"{self.device} has no {dtype}")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__get__" and self._holds(args[0]):
            facts = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
            if (attribute := getattr(function.__self__, "__name__", "")) in facts:
                return facts[attribute]
        if name == "data_ptr" and self.device.type == "mps" and self._holds(args[0]):
            return self._handles[args[0].untyped_storage()] + args[0].storage_offset() * args[0].itemsize
        if function is torch.device or name == "_parse_to":
            return function(*args, **kwargs)
        if name in ("to", "cpu"):
            return self._move(function, *args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        is_on_device = any(map(self._holds, tensors))
        if name in _CROSSING:
            is_on_device = self._holds(args[0])
        elif is_on_device and any(each.ndim and not (self._holds(each) or each.is_meta) for each in tensors):
            raise RuntimeError(f"{name} got tensors on {self.device} and on the CPU")
        if (named := kwargs.get("device")) is not None:
            is_on_device = self._names_it(named)
            kwargs = {**kwargs, "device": _CPU if is_on_device else named}
        result = function(*args, **kwargs)
        for each in tree_leaves(result) if is_on_device else ():
            if isinstance(each, Tensor):
                self._take(each)
        return result

    def _move(self, function, tensor, *args, **kwargs):
        places = [each for each in (*args, *kwargs.values()) if isinstance(each, str | torch.device | Tensor)]
        was_there = self._holds(tensor)
        stays = was_there and not places and function is not Tensor.cpu
        arrives = stays or any(self._names_it(each) or self._holds(each) for each in places)
        args, kwargs = tree_map(lambda each: _CPU if self._names_it(each) else each, (args, kwargs))
        result = function(tensor, *args, **kwargs)
        if arrives != was_there:
            # A copy converts on the device, so neither of its ends may be fp64.
            self._check(tensor.dtype)
            self._check(result.dtype)
            result = result.clone()
        if arrives:
            self._take(result)
        return result
