"""Running a C function on `torch.get_num_threads()` threads, without changing any thread setting."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path
from typing import Any

import torch

# Below this many elements per thread, waking another thread costs more than it saves.
_OPENMP_GRAIN = 2**15
_POOL_GRAIN = 2**18

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC among the flags in /proc/self/stat.
_IMPORTED_IN = os.getpid()


class Threads:
    """Borrows torch's OpenMP team where that is safe, and keeps a pool of its own elsewhere.

    torch's workers spin for milliseconds after a backward pass. Threads of another pool would fight them for cores.
    """

    def __init__(self) -> None:
        self._pool: ThreadPoolExecutor | None = None
        self._pool_key = (0, 0)

    def run(self, kernel: Any, task: int, elements: int) -> None:
        """Calls `kernel(task)` on each thread, and returns when all calls have."""
        threads = 1 if elements < 2 * _OPENMP_GRAIN else torch.get_num_threads()
        if threads < 2:
            kernel.ctypes(task)
        elif os.getpid() == _IMPORTED_IN and (parallel := _torch_openmp()) is not None:
            # The whole team always runs, since libgomp ends the threads that a smaller team leaves out.
            parallel(kernel.address, task, torch.get_num_threads(), 0)
        else:
            self._run_on_pool(kernel.ctypes, task, min(threads, elements // _POOL_GRAIN) - 1)

    def _run_on_pool(self, function: Callable[[int], None], task: int, helpers: int) -> None:
        # A forked child inherits the pool, but none of its threads.
        key = os.getpid(), torch.get_num_threads()
        if self._pool is None or key != self._pool_key:
            self._pool, self._pool_key = ThreadPoolExecutor(key[1] - 1, thread_name_prefix="ampstep"), key
        calls = []
        try:
            for _ in range(helpers):
                with contextlib.suppress(RuntimeError):  # No new threads at interpreter exit; this one does it all.
                    calls.append(self._pool.submit(function, task))
            function(task)
            wait(calls)
        finally:
            # Wait even when interrupted, since the caller is about to free the memory that the pool works on.
            wait(calls)


@cache
def _torch_openmp() -> Any:
    """`GOMP_parallel` of the runtime that torch has loaded. `None` in a forked process, where libgomp can hang."""
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return None
    try:
        if int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]) & _FORKED_WITHOUT_EXEC:
            return None
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"), mode=os.RTLD_NOLOAD)
        parallel = library.GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel
