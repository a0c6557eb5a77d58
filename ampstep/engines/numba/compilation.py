"""Compiling kernels and rules with numba, through its cache on disk."""

import contextlib
import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numba
from numpy import float32

from ampstep.engines import options, plan
from ampstep.engines.numba import inner_loops, memory, vectors
from ampstep.engines.numba.cache import CachedFiles
from ampstep.engines.rules import binding
from ampstep.engines.rules.binding import Compiler, source_stamp
from ampstep.storage import formats
from ampstep.tensors import tables

# numpy's error model divides by zero as torch does, where Python's would raise.
_jit = numba.njit(error_model="numpy", forceinline=True)

RULE_COMPILER = Compiler(
    _jit,
    {
        "divide": _jit(lambda x, y: x / y),
        "power": _jit(lambda base, exponent: base**exponent),
        "relu": _jit(lambda x: x if x > 0 else float32(0)),
        "sqrt": _jit(lambda x: math.sqrt(x)),
        "where": _jit(lambda condition, if_true, if_false: if_true if condition else if_false),
    },
)


def compile_kernel(function: Callable[[int], None], variant: Sequence[object], **flags: Any) -> Any:
    """Compiles `function` to a C function that takes one address."""
    # A name of its own gives each variant its own cache file; processes that share one can overwrite each other's.
    function.__qualname__ = "_".join([function.__name__, *map(str, variant), _stamp(inspect.getfile(function))])
    compile_now = partial(numba.cfunc, numba.void(numba.int64), error_model="numpy", **flags)
    try:
        files = CachedFiles(function)
        if not files.are_intact():
            files.delete()
        kernel = compile_now(cache=True)(function)
    except Exception:  # No cache directory is writable. A real fault is raised again.
        return compile_now()(function)
    with contextlib.suppress(OSError):
        files.record()
    return kernel


@cache
def _stamp(kernel_file: str) -> str:
    """A hash of the files whose code and constants a kernel bakes in. numba's cache watches only the kernel's own."""
    modules = binding, formats, inner_loops, memory, options, plan, tables, vectors
    return source_stamp([kernel_file, __file__, *map(inspect.getfile, modules)])
