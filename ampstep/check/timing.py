"""Timing the update of a default AdamW with clipping, against `GradScaler` + `clip_grad_norm_` + fused AdamW."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.optim import AdamW

from ampstep import Compact, OptimizerStep
from ampstep.check.trial import Setup, Slopes, require

Shapes = Sequence[tuple[int, ...]]

# The large sets are too big for any cache.
SETS: dict[str, dict[str, Shapes]] = {
    "cpu": {"large": [(1024, 1024), (1024,)] * 8, "many": [(64, 64)] * 400},
    "cuda": {"large": [(2048, 1024), (1024,)] * 32, "many": [(64, 64)] * 400},
}
_WARM_UP, _ROUNDS = 2, 5


def sets_for(device: torch.device) -> dict[str, Shapes]:
    return SETS.get(device.type, SETS["cpu"])


def _workload(shapes: Shapes, device: torch.device, dtype: torch.dtype) -> tuple[Slopes, Tensor]:
    """A model, and a loss whose backward pass only fills the gradients."""
    model = Slopes([torch.zeros(shape, device=device, dtype=dtype) for shape in shapes])
    slopes = {shape: torch.full(shape, 2.0**-6, device=device, dtype=dtype) for shape in set(shapes)}
    return model, torch.stack([(each * slopes[each.shape]).sum().float() for each in model.weights]).sum()


class Baseline:
    def __init__(self, shapes: Shapes, device: torch.device) -> None:
        model, self._loss = _workload(shapes, device, torch.float32)
        self.shapes, self._device, self._parameters = shapes, device, list(model.parameters())
        self._optimizer = AdamW(self._parameters, fused=True)
        self._scaler = torch.amp.GradScaler(device.type, init_scale=64.0)

    def seconds(self) -> float:
        self._scaler.scale(self._loss).backward(retain_graph=True)
        return _timed(self._update, self._device)

    def _update(self) -> None:
        self._scaler.unscale_(self._optimizer)
        torch.nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()


def speedup(setup: Setup, baseline: Baseline) -> float:
    """The baseline's median time over the step's."""
    model, loss = _workload(baseline.shapes, setup.device, setup.dtype)
    step = setup.step(AdamW(model.parameters()), model, max_norm=1.0)
    theirs, ours = [], []
    for _ in range(_WARM_UP + _ROUNDS):
        theirs.append(baseline.seconds())
        step(loss, retain_graph=True)
        ours.append(_timed(step.flush, setup.device))
    require(step.skips == 0, "a timed update was skipped")
    return statistics.median(theirs[_WARM_UP:]) / statistics.median(ours[_WARM_UP:])


def cost_of_offload(device: torch.device) -> float:
    """The seconds that `offload="all"` adds to a window of 8 under `"24/8/8"`, for each billion parameters."""
    shapes, medians = sets_for(device)["large"], []
    for where in (None, "all"):
        setup = Setup(device, "auto", "bf16-master", Compact(24, 8, 8), where)
        model, loss = _workload(shapes, device, setup.dtype)
        step = setup.step(AdamW(model.parameters()), model, max_norm=1.0)
        times = [_timed(partial(_window_of_8, step, loss), device) for _ in range(_WARM_UP + _ROUNDS)]
        medians.append(statistics.median(times[_WARM_UP:]))
    return (medians[1] - medians[0]) * 1e9 / sum(map(math.prod, shapes))


def _window_of_8(step: OptimizerStep, loss: Tensor) -> None:
    for _ in range(8):
        step(loss, retain_graph=True)
    require(step.flush().updated, "a timed update was skipped")


def _timed(action: Callable[[], object], device: torch.device) -> float:
    _finish(device)
    started = time.perf_counter()
    action()
    _finish(device)
    return time.perf_counter() - started


def _finish(device: torch.device) -> None:
    torch.zeros((), device=device).item()  # Reading a value waits for the stream, on any type of device.
