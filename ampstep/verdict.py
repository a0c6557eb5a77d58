"""Whether a window is applied, and what follows when it is not."""

import math
from dataclasses import dataclass

from ampstep.engines.base import Update
from ampstep.errors import AmpStepError, NonFiniteError, StalledError, list_names
from ampstep.measurement import Survey
from ampstep.notices import Notices
from ampstep.result import SkipReason, StepResult
from ampstep.scaling import Scale
from ampstep.validation import one_of, whole_number


@dataclass(slots=True)
class Verdict:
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
    def to_skip(survey: Survey, reason: SkipReason) -> "Verdict":
        named = zip(survey.gradients.slots, survey.norms.each, strict=True)
        culprits = tuple(slot.name for slot, norm in named if not math.isfinite(norm))
        # After an overflow, apex's gradients are garbage that can look finite.
        norm = math.inf if survey.overflowed else survey.norms.total
        return Verdict(survey.loss, norm, survey.weight, reason=reason, culprits=culprits)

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


def reason_to_skip(survey: Survey, scale_in_use: bool) -> SkipReason | None:
    if survey.weight == 0:
        return "zero_weight"
    if not math.isfinite(survey.loss):
        return "overflow" if survey.penalty_overflowed else "nonfinite_loss"
    if survey.overflowed:
        return "overflow"
    if not math.isfinite(survey.norms.total):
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


class Tally:
    """Counts updates and skips, moves the loss scale, and decides when a skip is worth a warning or an error."""

    def __init__(self, on_nonfinite: str, max_consecutive_skips: int | None, notices: Notices) -> None:
        self._raises = one_of("on_nonfinite", on_nonfinite, ("skip", "raise")) == "raise"
        self._patience = max_consecutive_skips
        if max_consecutive_skips is not None:
            whole_number("max_consecutive_skips", max_consecutive_skips)
        self._notices = notices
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
            self._notices.warn_once(
                result.reason,
                f"Skipped the window after update {self.updates} {message} Further skips of this kind are not logged.",
            )
        if self._patience is not None and self.skips_in_a_row >= self._patience:
            return StalledError(
                f"{self.skips_in_a_row} windows in a row were skipped (max_consecutive_skips). The last {message}",
                names,
            )
        return None
