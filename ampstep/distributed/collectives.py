"""The step's collectives, and waiting at exit until gloo's threads have let go of their tensors.

Such a thread needs Python's lock to free a tensor. If Python is ending by then, the process aborts.
"""

import atexit
import time
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch.distributed as dist
from torch import Tensor

_PATIENCE, _PAUSE = 2.0, 0.005
_lent: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def all_reduce(tensor: Tensor, group: Any, *, takes_largest: bool = False, async_op: bool = False) -> Any:
    return dist.all_reduce(_lend(tensor), dist.ReduceOp.MAX if takes_largest else dist.ReduceOp.SUM, group, async_op)


def broadcast(tensor: Tensor, group: Any, source: int = 0) -> None:
    dist.broadcast(_lend(tensor), dist.get_global_rank(group, source), group)


def _lend(tensor: Tensor) -> Tensor:
    """A second tensor on the same memory, which lives for just as long as the collective holds it."""
    if not tensor.is_cpu:
        return tensor
    _wait_at_exit()
    alias = tensor.detach()
    _lent[id(alias)] = alias
    return alias


@cache
def _wait_at_exit() -> None:
    atexit.register(_wait)


def _wait() -> None:
    deadline = time.monotonic() + _PATIENCE
    while _lent and time.monotonic() < deadline:
        time.sleep(_PAUSE)
    time.sleep(_PAUSE)  # The thread also frees the state of the call that began the collective.
