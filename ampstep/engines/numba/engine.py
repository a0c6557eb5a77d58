"""The CPU engine: hands chunks of tensors to the numba kernels."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import llvmlite.binding
import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ampstep.engines.base import Update
from ampstep.engines.fused import FusedEngine, Shapes
from ampstep.engines.numba import kernels
from ampstep.engines.numba.threads import Threads
from ampstep.engines.options import option_table
from ampstep.engines.plan import Plan, Variant
from ampstep.gradients.closed_window import Gradients
from ampstep.storage.conversions import Conversion
from ampstep.storage.sums import Addition
from ampstep.tensors import tables
from ampstep.tensors.layout import pointers
from ampstep.tensors.merging import Merge
from ampstep.tensors.tables import Table, chunks_of

_CHUNK = 2**17


class _Task:
    """The argument of a kernel. It keeps alive the arrays whose addresses it holds."""

    def __init__(self, chunks: Table, table: Table, data: NDArray[np.float64]) -> None:
        self._chunks, self._table, self._data = np.ascontiguousarray(chunks), table, data
        self._elements = int(chunks[:, 2].sum())
        self._fields = np.zeros(kernels.TASK_FIELDS, dtype=np.int64)
        self._fields[[kernels.COUNT, kernels.TENSORS]] = len(chunks), table.shape[1]
        self._fields[[kernels.CHUNKS, kernels.TABLE]] = self._chunks.ctypes.data, table.ctypes.data
        self._fields[kernels.DATA] = data.ctypes.data
        self.address: int = self._fields.ctypes.data
        self._set_next = tables.writer(self._fields[kernels.NEXT : kernels.NEXT + 1])

    def run(self, kernel: Any, threads: Threads) -> None:
        self._set_next(0)
        threads.run(kernel, self.address, self._elements)


class _MeasureTasks:
    """The measuring tasks, one for each dtype of gradient. All write into one array, which has a row per chunk."""

    def __init__(self, shapes: Shapes) -> None:
        self.table = np.zeros((1, len(shapes.sizes)), dtype=np.int64)
        self.set_addresses = tables.writer(self.table)
        parts = {
            kind: chunks_of(shapes.sizes, [i for i, other in enumerate(shapes.kinds) if other == kind], _CHUNK)
            for kind in sorted(set(shapes.kinds))
        }
        self.owners = np.concatenate([chunks[:, 0] for chunks in parts.values()])
        self.results = np.zeros((len(self.owners), 2))
        self.squares = self.results[:, 0]
        self.chunks_are_tensors = np.array_equal(self.owners, np.arange(len(shapes.sizes)))
        ends = np.cumsum([len(chunks) for chunks in parts.values()])
        self.tasks = [
            (kind, _Task(chunks, self.table, self.results[end - len(chunks) : end]))
            for (kind, chunks), end in zip(parts.items(), ends, strict=True)
        ]


class NumbaEngine(FusedEngine):
    """Runs both passes on the CPU, on as many threads as torch has."""

    name = "numba"

    def __init__(self) -> None:
        super().__init__()
        self._threads = Threads()

    def why_unsupported_hardware(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if device.type != "cpu":
            return f"it runs on a CPU, and the parameters are on {device}"
        if numba.config.DISABLE_JIT:
            return "NUMBA_DISABLE_JIT is set"
        if dtype is torch.float16 and not _converts_fp16():
            return "numba compiles for a CPU that has no fp16 conversion instructions"
        return None

    def measure(self, gradients: Gradients, peaks: bool) -> list[float] | None:
        if (described := self._describe("measure", gradients)) is None:
            return None
        shapes, addresses = described
        if shapes.launch_data is None:
            shapes.launch_data = _MeasureTasks(shapes)
        launch: _MeasureTasks = shapes.launch_data
        launch.set_addresses(*addresses)
        for kind, task in launch.tasks:
            task.run(kernels.measure_kernel(kind, peaks), self._threads)
        squares = launch.squares if launch.chunks_are_tensors else np.bincount(launch.owners, launch.squares)
        measured: list[float] = squares.tolist()
        if peaks:
            largest = np.zeros(len(measured))
            np.fmax.at(largest, launch.owners, launch.results[:, 1])
            measured += largest.tolist()
        return measured

    def _merge(self, how: Merge, shapes: Shapes, wide: Sequence[Tensor], narrow: Sequence[Tensor]) -> None:
        self._run(kernels.merge_kernel(how, shapes.kinds[0]), shapes, [pointers(wide), pointers(narrow)])

    def _add(self, addition: Addition, shapes: Shapes) -> None:
        self._run(kernels.add_kernel(addition.variant), shapes, addition.table())

    def _convert(self, conversion: Conversion, shapes: Shapes) -> None:
        self._run(kernels.convert_kernel(conversion.variant), shapes, conversion.table())

    def _run(self, kernel: Any, shapes: Shapes, rows: Table | list[list[int]]) -> None:
        if shapes.launch_data is None:
            kept = np.zeros((4, len(shapes.sizes)), np.int64)
            shapes.launch_data = kept, _Task(chunks_of(shapes.sizes, range(kept.shape[1]), _CHUNK), kept, np.zeros(0))
        kept, task = shapes.launch_data
        kept[: len(rows)] = rows
        task.run(kernel, self._threads)

    def _compile(self, variants: set[Variant], device: torch.device) -> None:
        for variant in variants:
            kernels.apply_kernel(variant)
            if variant.formula.rule.counts_steps:
                kernels.count_kernel()

    def _apply(self, plan: Plan, update: Update) -> None:
        options = option_table(update, plan.rule)
        if plan.launch_data is None:
            kept = np.zeros(len(options))
            # The last chunk goes first, because the gradients that were measured last are still in the cache.
            tasks = [
                (kernels.apply_kernel(variant), _Task(chunks_of(plan.sizes, indices, _CHUNK)[::-1], plan.table, kept))
                for variant, indices in plan.variants.items()
            ]
            plan.launch_data = tables.writer(kept), tasks
        set_options, tasks = plan.launch_data
        set_options(*options)
        if plan.rule.counts_steps:
            kernels.count_kernel().ctypes(tasks[0][1].address)
        for kernel, task in tasks:
            task.run(kernel, self._threads)


@cache
def _converts_fp16() -> bool:
    """Whether the CPU converts fp16. Without F16C, LLVM calls code that numba does not link, and the process dies."""
    if not llvmlite.binding.get_process_triple().startswith("x86"):
        return True
    features = numba.config.CPU_FEATURES
    if features is None:
        features = numba.core.codegen.get_host_cpu_features()
    return "+f16c" in features.split(",") and "+avx" in features.split(",")
