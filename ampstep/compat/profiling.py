"""Labels for `torch.profiler`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.autograd.profiler import record_function

from ampstep.compat.torch_internals import is_profiling

_NOTHING = nullcontext()


def phase(name: str) -> AbstractContextManager[Any]:
    """Labels a block for the profiler, only while one runs: `record_function` costs microseconds even without one."""
    return record_function(f"ampstep.{name}") if is_profiling() else _NOTHING
