from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from ampstep._validation import whole_number
from ampstep.hooks.attached import Attachable, HookContext, edits_no_weights
from ampstep.hooks.base import Hook

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ampstep.result import StepResult
    from ampstep.step import OptimizerStep


@dataclass(frozen=True, slots=True)
class HistoryPoint:
    """A stretch of consecutive windows. In a short run, one window."""

    window: int
    """The number of the point's last window, counting applied and skipped ones from 1."""
    updates: int
    skips: int
    loss: float
    """The mean loss over the point's updates; NaN if it has none."""
    grad_norm: float
    """The largest norm over the point's updates, so that spikes stay visible; NaN if it has none."""
    loss_scale: float
    """The loss scale that the point's last window used."""
    lr: float
    """The first parameter group's learning rate in the point's last window."""


class History(Hook, Attachable):
    """Records loss, gradient norm, loss scale, learning rate and skips of a whole run, in at most `max_points` points.

    When they are used up, neighbours are merged and each point covers twice as many windows from then on.
    """

    def __init__(self, max_points: int = 1000) -> None:
        self._max_points = whole_number("max_points", max_points, least=2)
        self._points: list[HistoryPoint] = []
        self._stride = 1
        self._lr: float | None = None

    def __attach__(self, context: HookContext) -> None:
        self._context = context

    @property
    def points(self) -> tuple[HistoryPoint, ...]:
        """The record so far, oldest first."""
        return tuple(self._points)

    def log_grad_norm(self, step: OptimizerStep, norms: dict[str, float]) -> None:
        # By after_update the scheduler has moved on to the next update's rate.
        self._lr = self._current_lr()

    def _current_lr(self) -> float:
        lr = self._context.parts.parameters.groups[0].get("lr")
        return math.nan if lr is None else float(lr)

    @edits_no_weights
    def after_update(self, step: OptimizerStep, result: StepResult) -> None:
        assert result.loss is not None and result.grad_norm is not None and self._lr is not None
        window = step.updates + step.skips
        self._add(HistoryPoint(window, 1, 0, result.loss, result.grad_norm, result.loss_scale, self._lr))

    def on_skip(self, step: OptimizerStep, result: StepResult) -> None:
        window = step.updates + step.skips
        self._add(HistoryPoint(window, 0, 1, math.nan, math.nan, result.loss_scale, self._current_lr()))

    def _add(self, point: HistoryPoint) -> None:
        points = self._points
        if points and points[-1].updates + points[-1].skips < self._stride:
            point = _merged(points.pop(), point)
        points.append(point)
        while len(self._points) > self._max_points:
            points = self._points
            pairs = [_merged(*pair) for pair in zip(points[::2], points[1::2], strict=False)]
            self._points, self._stride = pairs + points[2 * len(pairs) :], 2 * self._stride

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draws the curves, saves them if `path` is given, and returns the figure. Needs the extra `plot`."""
        return plot_histories({"": self}, path)

    def state_dict(self) -> dict[str, Any]:
        """The record, as plain numbers."""
        return {"points": [list(astuple(point)) for point in self._points], "stride": self._stride}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned."""
        self._points, self._stride = [HistoryPoint(*point) for point in state["points"]], state["stride"]


def _merged(early: HistoryPoint, late: HistoryPoint) -> HistoryPoint:
    applied = [point for point in (early, late) if point.updates]
    updates = early.updates + late.updates
    loss = sum(point.loss * point.updates for point in applied) / updates if applied else math.nan
    norm = max((point.grad_norm for point in applied), default=math.nan)
    return HistoryPoint(late.window, updates, early.skips + late.skips, loss, norm, late.loss_scale, late.lr)


def new_figure() -> Figure:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plotting needs matplotlib. Install it, or ampstep's extra 'plot'.") from error
    # pyplot is avoided, since it keeps every figure and wants a display.
    return Figure(figsize=(10, 6.5), layout="constrained")


def plot_histories(histories: Mapping[str, History], path: str | os.PathLike[str] | None) -> Figure:
    figure = new_figure()
    (loss, norm), (scale, lr) = figure.subplots(2, 2, sharex=True)
    for index, (label, history) in enumerate(histories.items()):
        # Runs that agree lie on top of each other; each is drawn thinner than the last, so all stay visible.
        style: dict[str, Any] = {"color": f"C{index}", "linewidth": 0.9 + 0.6 * (len(histories) - 1 - index)}
        applied = [point for point in history.points if point.updates]
        reached = dict(zip(history.points, accumulate(point.updates for point in history.points), strict=True))
        updates = [reached[point] for point in applied]
        loss.plot(updates, [point.loss for point in applied], label=label or None, **style)
        norm.plot(updates, [point.grad_norm for point in applied], **style)
        lr.plot(updates, [point.lr for point in applied], **style)
        scale.step([reached[p] for p in history.points], [p.loss_scale for p in history.points], where="post", **style)
        skipped = [point for point in history.points if point.skips]
        scale.plot([reached[p] for p in skipped], [p.loss_scale for p in skipped], "x", color=style["color"])
    titles = {loss: "Loss", norm: "Gradient norm, before clipping", scale: "Loss scale (× skip)", lr: "Learning rate"}
    for axes, title in titles.items():
        axes.set_title(title)
        axes.grid(alpha=0.3)
    if any(point.grad_norm > 0 for history in histories.values() for point in history.points):
        norm.set_yscale("log")
    scale.set_yscale("log", base=2)
    scale.set_xlabel("update")
    lr.set_xlabel("update")
    if any(histories):
        loss.legend()
    if path is not None:
        figure.savefig(path, dpi=110)
    return figure
