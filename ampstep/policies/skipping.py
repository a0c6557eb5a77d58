"""Whether a window is applied, and what follows when it is not."""

import math
from dataclasses import dataclass

from ampstep.core.log import Log
from ampstep.core.norms import Measurement
from ampstep.core.validation import one_of, whole_number
from ampstep.engines.base import Update
from ampstep.errors import AmpStepError, NonFiniteError, StalledError, list_names
from ampstep.policies.loss_scale import Scale
from ampstep.result import SkipReason, StepResult


@dataclass(slots=True)
class Decision:
    """A measured window with either an `update` to apply, or a `reason` to skip it."""

    loss: float
    grad_norm: float
    weight: float
    update: Update | None = None
    clipped: bool = False
    reason: SkipReason | None = None
    culprits: tuple[str, ...] = ()
    peak_norm: float = 0.0
    """With an optimizer that re-evaluates, the largest norm of any evaluation."""

    @staticmethod
    def to_skip(measurement: Measurement, reason: SkipReason) -> "Decision":
        named = zip(measurement.gradients.slots, measurement.norms.each, strict=True)
        culprits = tuple(slot.name for slot, norm in named if not math.isfinite(norm))
        # After an overflow, apex's gradients are garbage that can look finite.
        norm = math.inf if measurement.overflowed else measurement.norms.total
        return Decision(measurement.loss, norm, measurement.weight, reason=reason, culprits=culprits)

    def result(self, loss_scale: float) -> StepResult:
        return StepResult(
            updated=self.reason is None,
            skipped=self.reason is not None,
            reason=self.reason,
            loss=self.loss,
            grad_norm=self.grad_norm,
            clipped=self.clipped,
            loss_scale=loss_scale,
            weight=self.weight,
            nonfinite_parameters=self.culprits,
        )


def reason_to_skip(measurement: Measurement, scale_in_use: bool) -> SkipReason | None:
    if measurement.weight == 0:
        return "zero_weight"
    if not math.isfinite(measurement.loss):
        return "overflow" if measurement.penalty_overflowed else "nonfinite_loss"
    if measurement.overflowed:
        return "overflow"
    if not math.isfinite(measurement.norms.total):
        return "overflow" if scale_in_use else "nonfinite_grad"
    return None


_EXPLANATIONS: dict[SkipReason, str] = {
    "overflow": "gradients are not finite at a loss scale of {scale:g}, which cannot go lower. Use a lower or a "
    "dynamic scale, or bf16; if that does not help, the backward pass itself makes NaN",
    "nonfinite_grad": "gradients are not finite although the loss is. torch.autograd.detect_anomaly() finds the "
    "operation, unless a hook or the clip function did it",
    "nonfinite_loss": "the loss is {loss}. No loss scale can cure that: check the batch and the learning rate, and "
    "try bf16 if fp16 activations overflow",
    "spike": "the gradient norm of {norm:.4g} is a spike",
    "zero_weight": "the weights of its micro-batches add up to 0",
}


class SkipPolicy:
    """Counts updates and skips, moves the loss scale, and decides when a skip is worth a warning or an error."""

    def __init__(self, on_nonfinite: str, max_consecutive_skips: int | None, log: Log) -> None:
        self._raises = one_of("on_nonfinite", on_nonfinite, ("skip", "raise")) == "raise"
        self._patience = max_consecutive_skips
        if max_consecutive_skips is not None:
            whole_number("max_consecutive_skips", max_consecutive_skips)
        self._log = log
        self.updates = self.skips = self.skips_in_a_row = 0

    def count_update(self, scale: Scale) -> None:
        scale.record_update()
        self.updates += 1
        self.skips_in_a_row = 0

    def count_skip(self, result: StepResult, scale: Scale) -> AmpStepError | None:
        """Returns the error to raise once the hooks have run."""
        assert result.reason is not None
        self.skips += 1
        self.skips_in_a_row += 1
        if result.reason == "overflow":
            routine = scale.record_overflow(result.loss_scale)
        else:
            routine = False
            scale.forget_window()
        why = _EXPLANATIONS[result.reason].format(scale=result.loss_scale, loss=result.loss, norm=result.grad_norm)
        if routine:
            why = f"gradients overflowed at a loss scale of {result.loss_scale:g}"
        names = result.nonfinite_parameters
        message = f"({result.reason}): {why}." + (f" Gradients not finite: {list_names(names)}." if names else "")
        if self._raises and not routine and result.reason not in ("spike", "zero_weight"):
            return NonFiniteError(f"Dropped the window after update {self.updates} {message}", names)
        if not routine:
            self._log.warn_once(
                result.reason,
                f"Skipped the window after update {self.updates} {message} Further skips of this kind are not logged.",
            )
        if self._patience is not None and self.skips_in_a_row >= self._patience:
            return StalledError(
                f"{self.skips_in_a_row} windows in a row were skipped (max_consecutive_skips). The last {message}",
                names,
            )
        return None
