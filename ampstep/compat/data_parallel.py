"""Keeping the dtype of autocast in the replicas of `nn.DataParallel`.

Each replica runs in a new thread. torch tells that thread whether autocast is on, but not in which dtype, so on a GPU
it would be fp16, with no loss scale.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn


def keep_autocast_dtype(module: nn.DataParallel[Any]) -> None:
    """Makes the module's replicas compute in the dtype of the autocast that the module is called under."""
    vars(module).setdefault("parallel_apply", _ApplyInCallersDtype(module))


class _ApplyInCallersDtype:
    """Stands in for the module's `parallel_apply`."""

    def __init__(self, module: nn.DataParallel[Any]) -> None:
        # The reference is weak, or a deleted model would keep its memory until the cycle collector runs.
        self._module = weakref.ref(module)

    def __call__(self, replicas: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        device_type = module.src_device_obj.type
        if torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
            replicas = [torch.autocast(device_type, dtype)(replica) for replica in replicas]
        return type(module).parallel_apply(module, replicas, *args, **kwargs)

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return type(self), (self._module(),)
