"""The CUDA engine: queues the triton kernels, and waits for the device only when it reads the outcome."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from ampstep.core.gradients import Gradients
from ampstep.core.layout import pointers
from ampstep.core.norms import NORM_EPSILON, Forecast, NormLimit
from ampstep.core.transfers import Download, moved
from ampstep.engines.base import Merge, Update
from ampstep.engines.fused import FusedEngine, Shapes
from ampstep.engines.host_steps import HostSteps
from ampstep.engines.options import OPTION_COLUMNS, option_table
from ampstep.engines.plan import GROUP, STEP, Plan, Variant
from ampstep.engines.tables import Table, chunks_of
from ampstep.engines.triton import kernels
from ampstep.engines.triton.compilation import coefficients_of, constants_of

# A multiple of the kernels' block, so that each chunk of an aligned tensor is aligned.
CHUNK = 2**13

# Fused multiply-adds would save no time, and would let the bits depend on which loop of a kernel an element is in.
_STRICT = {"enable_fp_fusion": False}
_ONE_WARP = _STRICT | {"num_warps": 1}
# 8 elements a thread make a 16-byte load of a 16-bit gradient. Kernels that write take 4, a 16-byte store of fp32:
# with more, the compiler passes every store through shared memory.
_READING = _STRICT | {"num_warps": 4}
_WRITING = _STRICT | {"num_warps": 8}

_INTERPRETED = not isinstance(kernels.apply, triton.JITFunction)


def _upload(device: torch.device, *arrays: NDArray[np.int64] | NDArray[np.float64]) -> list[Tensor]:
    """Flat copies on the device, made with one transfer that the host does not wait for.

    Both ends are new memory each time. torch reuses a pinned block only after its transfer is done, and a device block
    only for later work on the same stream, so nothing is overwritten in flight.
    """
    packed = torch.from_numpy(np.concatenate([array.reshape(-1).view(np.int64) for array in arrays]))
    pieces = zip(moved(packed, device).split_with_sizes([array.size for array in arrays]), arrays, strict=True)
    return [piece.view(torch.float64) if array.dtype == np.float64 else piece for piece, array in pieces]


@contextmanager
def _launching_on(device: torch.device) -> Iterator[None]:
    """triton launches on the current stream of the current device, wherever the arguments are."""
    # The interpreter computes with numpy, which warns of the overflows that a loss scale makes routine.
    with np.errstate(all="ignore") if _INTERPRETED else torch.cuda.device(device):
        yield


class _Resident:
    """Tables that stay on the device. Another stream gets copies of its own, and so never has to wait for the first."""

    def __init__(self, device: torch.device, tables: Sequence[Table]) -> None:
        self._device, self._tables = device, tables
        self._stream: object = None
        self._copies: list[Tensor] = []

    def get(self) -> list[Tensor]:
        stream = None if _INTERPRETED else torch.cuda.current_stream(self._device).cuda_stream
        if not self._copies or stream != self._stream:
            self._copies, self._stream = _upload(self._device, *self._tables), stream
        return self._copies


class _MeasureTables:
    """The chunks of each kind of gradient, and which of their partial sums belong to each tensor."""

    def __init__(self, shapes: Shapes) -> None:
        self.kinds = sorted(set(shapes.kinds))
        members = [[index for index, other in enumerate(shapes.kinds) if other == kind] for kind in self.kinds]
        chunks = [chunks_of(shapes.sizes, indices, CHUNK) for indices in members]
        self.lengths = list(map(len, chunks))
        _, firsts, counts = np.unique(np.concatenate(chunks)[:, 0], return_index=True, return_counts=True)
        self.tables = _Resident(shapes.device, [np.stack([firsts, firsts + counts], axis=1).astype(np.int64), *chunks])


class _UpdateTables:
    """The chunks of each variant of the update, and where each step count lives."""

    def __init__(self, plan: Plan) -> None:
        optimizer = plan.optimizer
        # Last chunk first: the gradients that were measured last are still in the cache.
        chunks = [chunks_of(plan.sizes, indices, CHUNK)[::-1] for indices in plan.variants.values()]
        self.tables = _Resident(plan.device, chunks)
        on_host = plan.table[STEP] != 0
        for index in np.flatnonzero(on_host):
            # In the interpreter the CPU is the device too, and keeps the counts that a GPU would keep.
            kept_by_kernel = _INTERPRETED and optimizer.param_groups[plan.table[GROUP, index]].get("fused")
            on_host[index] = optimizer.state[plan.weights[index]]["step"].is_cpu and not kept_by_kernel
        self.host_steps = HostSteps(plan.table[STEP], on_host)


class TritonEngine(FusedEngine):
    """Queues both passes on a GPU, which can also work out the clip factor and the skip."""

    name = "triton"

    def __init__(self) -> None:
        super().__init__()
        self._loaded: set[tuple[torch.device, Variant]] = set()

    def why_unsupported_hardware(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if isinstance(triton.language.sum, triton.JITFunction) == _INTERPRETED:
            return "TRITON_INTERPRET was changed after triton was imported"
        if _INTERPRETED:
            if device.type == "cpu":
                return None
            return f"TRITON_INTERPRET is set, and the interpreter cannot reach parameters on {device}"
        if device.type == "cpu":
            return "it runs on a CUDA device, and the parameters are on the CPU (TRITON_INTERPRET=1 emulates one)"
        if device.type != "cuda" or torch.version.hip is not None:
            return f"it runs on NVIDIA GPUs, and {device} is not one"
        return None

    def decides_on(self, device: torch.device) -> bool:
        return True

    def measure(self, gradients: Gradients, peaks: bool) -> Tensor | None:
        if (described := self._describe("measure", gradients)) is None:
            return None
        shapes, addresses = described
        if shapes.launch_data is None:
            shapes.launch_data = _MeasureTables(shapes)
        launch: _MeasureTables = shapes.launch_data
        device, tensors = shapes.device, len(addresses)
        with _launching_on(device):
            spans, *tables = launch.tables.get()
            (table,) = _upload(device, np.array(addresses, dtype=np.int64))
            partials = torch.empty((sum(launch.lengths), 2), dtype=torch.float64, device=device)
            results = torch.empty(2 * tensors if peaks else tensors, dtype=torch.float64, device=device)
            for kind, chunks, rows in zip(launch.kinds, tables, partials.split_with_sizes(launch.lengths), strict=True):
                kernels.measure[(len(rows),)](chunks, table, rows, kind, peaks, **_READING)
            kernels.total[(tensors,)](spans, partials, results, peaks, **_ONE_WARP)
        return results

    def _merge(self, how: Merge, shapes: Shapes, wide: Sequence[Tensor], narrow: Sequence[Tensor]) -> None:
        if shapes.launch_data is None:
            shapes.launch_data = _Resident(shapes.device, [chunks_of(shapes.sizes, range(len(wide)), CHUNK)])
        with _launching_on(shapes.device):
            (chunks,) = shapes.launch_data.get()
            (table,) = _upload(shapes.device, np.array([pointers(wide), pointers(narrow)], dtype=np.int64))
            kernels.merge[(len(chunks) // 3,)](chunks, table, len(wide), int(how), shapes.kinds[0], **_WRITING)

    def _compile(self, variants: set[Variant], device: torch.device) -> None:
        """A launch on an empty grid compiles and loads a kernel, so that neither can fail in mid-update."""
        missing = [variant for variant in variants if (device, variant) not in self._loaded]
        if _INTERPRETED or not missing:
            return
        with _launching_on(device):
            dtypes = torch.int64, torch.float64, torch.float32
            table, reals, rows = (torch.empty(1, dtype=dtype, device=device) for dtype in dtypes)
            for variant in missing:
                coefficients = coefficients_of(variant.formula.rule)
                for checks in (False, True):
                    kernels.decide[(0,)](table, 0, *[reals] * 5, rows, coefficients, checks, **_ONE_WARP)
                kernels.apply[(0,)](table, table, 0, rows, *constants_of(variant), **_WRITING)
                self._loaded.add((device, variant))

    def can_decide(self, forecast: Forecast, limit: NormLimit) -> bool:
        devices = set(map(Tensor.get_device, forecast.gradients.tensors))
        return forecast.divisor is None and limit.order == 2 and len(devices) == 1

    def decide_and_apply(
        self, parts: Sequence[Update], forecast: Forecast, limit: NormLimit
    ) -> tuple[list[float], bool]:
        (squares, *_, loss), first = forecast.numbers, 0
        loss = moved(loss, squares.device)
        download = Download(*forecast.numbers[:-1], loss)
        for part in parts:
            fields = [forecast.gradients.unscale, limit.max_norm, NORM_EPSILON, limit.per_group, len(squares), first]
            self._apply(self._plan_for(part), part, (fields, squares, loss))
            first += len(part.gradients.slots)
        values = download.wait()
        return values, math.isfinite(sum(values[: len(squares)]) + values[-1])

    def _apply(self, plan: Plan, update: Update, check: tuple[list[float], Tensor, Tensor] | None = None) -> None:
        """`check`: the arguments `check`, `squares` and `loss` of `kernels.decide`."""
        if plan.launch_data is None:
            plan.launch_data = _UpdateTables(plan)
        launch: _UpdateTables = plan.launch_data
        device, tensors = plan.device, len(plan.sizes)
        reachable = plan.table.copy()
        reachable[STEP, launch.host_steps.columns] = 0
        fields = [0.0] if check is None else check[0]
        options = option_table(update, plan.rule)
        known = [0.0 if isinstance(each, Tensor) else each for each in options]
        with _launching_on(device):
            chunks_by_variant = launch.tables.get()
            numbers = np.array(known, np.float64), launch.host_steps.read(), np.array(fields, np.float64)
            table, *reals = _upload(device, reachable, *numbers)
            for index, option in enumerate(options):
                if isinstance(option, Tensor):
                    reals[0][index].copy_(option)
            # Without a check the kernel reads neither the squares nor the loss, and any fp64 tensors will do.
            reals += reals[:2] if check is None else check[1:]
            rows = torch.empty((tensors, kernels.ROW_LENGTH.value), dtype=torch.float32, device=device)
            kernels.decide[(len(options) // OPTION_COLUMNS,)](
                table, tensors, *reals, rows, coefficients_of(plan.rule), check is not None, **_ONE_WARP
            )
            for variant, chunks in zip(plan.variants, chunks_by_variant, strict=True):
                kernels.apply[(len(chunks) // 3,)](chunks, table, tensors, rows, *constants_of(variant), **_WRITING)

    def _finish(self, plan: Plan) -> None:
        plan.launch_data.host_steps.advance()
