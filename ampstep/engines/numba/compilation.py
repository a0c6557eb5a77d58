"""Compiling kernels and rules with numba, through its cache on disk."""

import hashlib
import inspect
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numpy import float32

from ampstep.engines import options, plan
from ampstep.engines.numba import conversion_loops, elements, inner_loops, memory, stretches, sum_loops, vectors
from ampstep.engines.rules import binding
from ampstep.engines.rules.binding import Compiler, source_stamp
from ampstep.storage import formats, pairs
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


def compile_kernel(function: Callable[[int], None], variant: Sequence[object]) -> Any:
    """Compiles `function` to a C function that takes one address."""
    # A name of its own gives each variant its own cache file; processes that share one can overwrite each other's.
    function.__qualname__ = "_".join([function.__name__, *map(str, variant), _stamp(inspect.getfile(function))])
    compile_now = partial(numba.cfunc, numba.void(numba.int64), error_model="numpy")
    try:
        with _checking_cache(function):
            return compile_now(cache=True)(function)
    except Exception:  # No cache directory is writable. A real fault is raised again.
        return compile_now()(function)


@contextmanager
def _checking_cache(function: Callable[[int], None]) -> Iterator[None]:
    """Deletes a kernel's cached files unless they match their checksum, and records that of the files afterwards.

    numba loads machine code unchecked, so one damaged block would crash every start. A race only costs a compilation.
    """
    folder, python = Path(FunctionCache(function).cache_path), f"py{sys.version_info.major}{sys.version_info.minor}"
    pattern = f"*.{function.__qualname__}-*.{python}*.nb[ic]"
    checksum = folder / f"{function.__qualname__}.{python}.sha256"
    recorded = checksum.read_bytes() if os.access(checksum, os.R_OK) else None
    if recorded != _digest(folder.glob(pattern)):
        for file in folder.glob(pattern):
            file.unlink(missing_ok=True)
    yield
    with suppress(OSError):
        if (digest := _digest(folder.glob(pattern))) != recorded:
            draft = checksum.with_suffix(f".{os.getpid()}")
            draft.write_bytes(digest)
            draft.replace(checksum)


def _digest(files: Iterable[Path]) -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest().encode()


@cache
def _stamp(kernel_file: str) -> str:
    """A hash of the files whose code and constants a kernel bakes in. numba's cache watches only the kernel's own."""
    modules = (
        binding,
        conversion_loops,
        elements,
        formats,
        inner_loops,
        memory,
        options,
        pairs,
        plan,
        stretches,
        sum_loops,
        tables,
        vectors,
    )
    return source_stamp([kernel_file, __file__, *map(inspect.getfile, modules)])
