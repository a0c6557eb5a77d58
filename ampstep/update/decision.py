"""The decision to apply or to skip a closed window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ampstep.engines.base import Update
from ampstep.gradients.norms import Measurement
from ampstep.gradients.window import Window
from ampstep.result import SkipReason, StepResult
from ampstep.weights.parameters import Slot


@dataclass(slots=True)
class Decision:
    """The numbers of a measured window, and either its update or the `reason` to skip it."""

    loss: float
    grad_norm: float
    weight: float
    loss_scale: float
    update: Update | None = None
    """The update that is still to be applied. It is `None` after a skip, or if the device has applied it already."""
    clipped: bool = False
    used: Sequence[Slot] = ()
    """The slots that have a gradient."""
    reason: SkipReason | None = None
    culprits: tuple[str, ...] = ()
    peak_norm: float = 0.0
    """With an optimizer that re-evaluates, the largest norm of any evaluation."""

    @staticmethod
    def to_skip(window: Window, measurement: Measurement, reason: SkipReason) -> "Decision":
        named, totals = zip(measurement.gradients.slots, measurement.norms.each, strict=True), measurement.totals
        culprits = tuple(slot.name for slot, norm in named if not math.isfinite(norm))
        # After an overflow, apex's gradients are garbage that can look finite.
        norm = math.inf if totals.overflowed else measurement.norms.total
        return Decision(totals.loss, norm, totals.weight, window.loss_scale, reason=reason, culprits=culprits)

    def result(self) -> StepResult:
        return StepResult(
            updated=self.reason is None,
            skipped=self.reason is not None,
            reason=self.reason,
            loss=self.loss,
            grad_norm=self.grad_norm,
            clipped=self.clipped,
            loss_scale=self.loss_scale,
            weight=self.weight,
            nonfinite_parameters=self.culprits,
        )
