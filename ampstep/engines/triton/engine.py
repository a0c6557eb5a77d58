"""The CUDA engine: queues the triton kernels, and waits for the device only when it reads the outcome."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from ampstep.engines.base import Update
from ampstep.engines.decision import DeviceDecision
from ampstep.engines.fused import FusedEngine, Shapes
from ampstep.engines.host_steps import HostSteps
from ampstep.engines.options import OPTION_COLUMNS, option_table
from ampstep.engines.plan import GROUP, STEP, Plan, Variant
from ampstep.engines.triton import kernels, launches, trial
from ampstep.engines.triton.compilation import IS_INTERPRETED
from ampstep.engines.triton.launches import launching_on, upload
from ampstep.gradients.closed_window import Gradients
from ampstep.gradients.norms import NORM_EPSILON, Forecast, NormLimit
from ampstep.storage.conversions import Conversion
from ampstep.storage.sums import Addition
from ampstep.tensors.layout import pointers
from ampstep.tensors.merging import Merge
from ampstep.tensors.tables import Table, chunks_of
from ampstep.tensors.transfers import Download, moved

# A chunk's length in elements is a multiple of the kernels' block, so that each chunk of an aligned tensor is aligned.
CHUNK = 2**13
# A model with at least this many elements gets longer chunks.
LARGE_SET = 2**27
# On older cards Triton's compiler may end the process in place of raising, which no trial could catch.
_OLDEST_CAPABILITY = 7, 0


class _Check(NamedTuple):
    """The arguments `check`, `numbers` and `verdict` of `kernels.decide`."""

    fields: list[float]
    numbers: Tensor
    verdict: Tensor


def _chunks(sizes: Sequence[int], indices: Sequence[int]) -> Table:
    """The table of chunks. A large model gets up to 8 times longer chunks, which keeps the table quick to make.

    It is made anew whenever a different set of parameters is used.
    """
    return chunks_of(sizes, indices, CHUNK << min(3, (sum(sizes) // LARGE_SET).bit_length()))


class _Resident:
    """Tables that stay on the device. Another stream gets copies of its own, and so never has to wait for the first."""

    def __init__(self, device: torch.device, tables: Sequence[Table]) -> None:
        self._device, self._tables = device, tables
        self._stream: object = None
        self._copies: list[Tensor] = []

    def get(self) -> list[Tensor]:
        stream = None if IS_INTERPRETED else torch.cuda.current_stream(self._device).cuda_stream
        if not self._copies or stream != self._stream:
            self._copies, self._stream = upload(self._device, *self._tables), stream
        return self._copies


class _MeasureTables:
    """The chunks of each kind of gradient, and which of their partial sums belong to each tensor."""

    def __init__(self, shapes: Shapes) -> None:
        self.kinds = sorted(set(shapes.kinds))
        members = [[index for index, other in enumerate(shapes.kinds) if other == kind] for kind in self.kinds]
        chunks = [_chunks(shapes.sizes, indices) for indices in members]
        self.lengths = list(map(len, chunks))
        _, firsts, counts = np.unique(np.concatenate(chunks)[:, 0], return_index=True, return_counts=True)
        self.tables = _Resident(shapes.device, [np.stack([firsts, firsts + counts], axis=1).astype(np.int64), *chunks])


class _UpdateTables:
    """The chunks of each variant of the update, and where each step count lives."""

    def __init__(self, plan: Plan) -> None:
        optimizer = plan.optimizer
        # Last chunk first: the gradients that were measured last are still in the cache.
        chunks = [_chunks(plan.sizes, indices)[::-1] for indices in plan.variants.values()]
        self.tables = _Resident(plan.device, chunks)
        on_host = plan.table[STEP] != 0
        for index in np.flatnonzero(on_host):
            # In the interpreter the CPU is the device too, and keeps the counts that a GPU would keep.
            kept_by_kernel = IS_INTERPRETED and optimizer.param_groups[plan.table[GROUP, index]].get("fused")
            on_host[index] = optimizer.state[plan.weights[index]]["step"].is_cpu and not kept_by_kernel
        self.host_steps = HostSteps(plan, on_host)


class TritonEngine(FusedEngine):
    """Queues both passes on a GPU, which can also work out the clip factor and the skip."""

    name = "triton"
    has_trial = True

    def why_unsupported_hardware(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if isinstance(triton.language.sum, triton.JITFunction) == IS_INTERPRETED:
            return "TRITON_INTERPRET was changed after triton was imported"
        if IS_INTERPRETED:
            if device.type == "cpu":
                return None
            return f"TRITON_INTERPRET is set, and the interpreter cannot reach parameters on {device}"
        if device.type == "cpu":
            return "it runs on a CUDA device, and the parameters are on the CPU (TRITON_INTERPRET=1 emulates one)"
        if device.type != "cuda" or torch.version.hip is not None:
            return f"it runs on NVIDIA GPUs, and {device} is not one"
        if (capability := torch.cuda.get_device_capability(device)) < _OLDEST_CAPABILITY:
            return "it needs a GPU of compute capability 7.0 or more, and {} has {}.{}".format(device, *capability)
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
        for kind in launch.kinds:
            trial.require(device, "measure", kind, peaks)
        trial.require(device, "total", peaks)
        with launching_on(device):
            spans, *tables = launch.tables.get()
            (table,) = upload(device, np.array(addresses, dtype=np.int64))
            partials = torch.empty((sum(launch.lengths), 2), dtype=torch.float64, device=device)
            results = torch.empty(2 * tensors if peaks else tensors, dtype=torch.float64, device=device)
            for kind, chunks, rows in zip(launch.kinds, tables, partials.split_with_sizes(launch.lengths), strict=True):
                launches.measure(kind, peaks).launch(len(rows), chunks, table, rows)
            launches.total(peaks).launch(tensors, spans, partials, results)
        return results

    def _merge(self, how: Merge, shapes: Shapes, wide: Sequence[Tensor], narrow: Sequence[Tensor]) -> None:
        trial.require(shapes.device, "merge", how, shapes.kinds[0])
        _launch(launches.merge(how, shapes.kinds[0]), shapes, np.array([pointers(wide), pointers(narrow)], np.int64))

    def _add(self, addition: Addition, shapes: Shapes) -> None:
        trial.require(shapes.device, "add", addition.variant)
        _launch(launches.add(addition.variant), shapes, addition.table())

    def _convert(self, conversion: Conversion, shapes: Shapes) -> None:
        trial.require(shapes.device, "convert", conversion.variant)
        _launch(launches.convert(conversion.variant), shapes, conversion.table())

    def _compile(self, variants: set[Variant], device: torch.device) -> None:
        for variant in variants:
            trial.require(device, "decide", variant.formula.rule)
            trial.require(device, "apply", variant)

    def can_decide(self, forecast: Forecast, limit: NormLimit) -> bool:
        if not _needs_only_squares(forecast, limit):
            return DeviceDecision.serves(forecast, limit)
        return len(set(map(Tensor.get_device, forecast.gradients.tensors))) == 1

    def decide_and_apply(
        self, parts: Sequence[Update], forecast: Forecast, limit: NormLimit
    ) -> tuple[list[float], bool]:
        if _needs_only_squares(forecast, limit):
            return self._decide_in_kernel(parts, forecast, limit)
        decision = DeviceDecision(forecast, limit, ())
        fields = [kernels.BY_TORCH.value, forecast.gradients.unscale, *[0.0] * (kernels.SCALE_OF.value - 2)]
        found_inf = decision.found_inf.double()
        for part in parts:
            scales = map(decision.scale_of, part.parameters.group_indices[part.optimizers[0]])
            self._apply(self._plan_for(part), part, _Check([*fields, *scales], decision.scales, found_inf))
        values, applies, _ = decision.wait()
        return values, applies

    def _decide_in_kernel(
        self, parts: Sequence[Update], forecast: Forecast, limit: NormLimit
    ) -> tuple[list[float], bool]:
        """Lets `kernels.decide` work out the clip factor and the skip, so the usual case takes no extra launch."""
        (squares, *_, loss), first = forecast.numbers, 0
        loss = moved(loss, squares.device)
        download = Download(*forecast.numbers[:-1], loss)
        fields = [kernels.BY_KERNEL.value, forecast.gradients.unscale, limit.max_norm, NORM_EPSILON, limit.per_group]
        for part in parts:
            self._apply(self._plan_for(part), part, _Check([*fields, len(squares), first], squares, loss))
            first += len(part.gradients.slots)
        values = download.wait()
        return values, math.isfinite(sum(values[: len(squares)]) + values[-1])

    def _apply(self, plan: Plan, update: Update, check: _Check | None = None) -> None:
        if plan.launch_data is None:
            plan.launch_data = _UpdateTables(plan)
        launch: _UpdateTables = plan.launch_data
        device, tensors = plan.device, len(plan.sizes)
        reachable = plan.table.copy()
        reachable[STEP, launch.host_steps.columns] = 0
        fields = [kernels.BY_HOST.value] if check is None else check.fields
        options = option_table(update, plan.rule)
        known = [0.0 if isinstance(each, Tensor) else each for each in options]
        with launching_on(device):
            chunks_by_variant = launch.tables.get()
            numbers = np.array(known, np.float64), launch.host_steps.read(), np.array(fields, np.float64)
            table, *reals = upload(device, reachable, *numbers)
            for index, option in enumerate(options):
                if isinstance(option, Tensor):
                    reals[0][index].copy_(option)
            # Without a check the kernel reads neither numbers nor a verdict, and any fp64 tensors will do.
            reals += reals[:2] if check is None else (check.numbers, check.verdict)
            rows = torch.empty((tensors, kernels.ROW_LENGTH.value), dtype=torch.float32, device=device)
            launches.decide(plan.rule).launch(len(options) // OPTION_COLUMNS, table, tensors, *reals, rows)
            for variant, chunks in zip(plan.variants, chunks_by_variant, strict=True):
                launches.apply(variant).launch(len(chunks) // 3, chunks, table, tensors, rows)

    def _finish(self, plan: Plan) -> None:
        plan.launch_data.host_steps.advance()


def _launch(build: launches.Build, shapes: Shapes, table: Table) -> None:
    """Launches a kernel that takes the chunks of `shapes`, a table with a column per tensor, and their number."""
    tensors = len(shapes.sizes)
    if shapes.launch_data is None:
        shapes.launch_data = _Resident(shapes.device, [_chunks(shapes.sizes, range(tensors))])
    with launching_on(shapes.device):
        (chunks,), (placed,) = shapes.launch_data.get(), upload(shapes.device, table)
        build.launch(len(chunks) // 3, chunks, placed, tensors)


def _needs_only_squares(forecast: Forecast, limit: NormLimit) -> bool:
    """Whether `kernels.decide` can decide alone, which it cannot on several ranks or for another norm than L2."""
    return forecast.divisor is None and limit.order == 2
