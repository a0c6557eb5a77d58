"""Whether a window is applied, and what follows when it is not."""

import math

from ampstep._log import Log
from ampstep._validation import one_of, whole_number
from ampstep.errors import AmpStepError, NonFiniteError, StalledError, list_names
from ampstep.gradients.norms import Measurement
from ampstep.policies.loss_scale import Scale
from ampstep.result import SkipReason, StepResult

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

    def __init__(self, on_nonfinite: str, max_consecutive_skips: int | None, scale: Scale, log: Log) -> None:
        self._raises = one_of("on_nonfinite", on_nonfinite, ("skip", "raise")) == "raise"
        self._patience = max_consecutive_skips
        if max_consecutive_skips is not None:
            whole_number("max_consecutive_skips", max_consecutive_skips)
        self._scale, self._log = scale, log
        self.updates = self.skips = self.skips_in_a_row = 0

    def reason_to_skip(self, measurement: Measurement) -> SkipReason | None:
        totals = measurement.totals
        if totals.weight == 0:
            return "zero_weight"
        if not math.isfinite(totals.loss):
            return "overflow" if totals.penalty_overflowed else "nonfinite_loss"
        if totals.overflowed:
            return "overflow"
        if not math.isfinite(measurement.norms.total):
            return "overflow" if self._scale.in_use else "nonfinite_grad"
        return None

    def count_update(self) -> None:
        self._scale.record_update()
        self.updates += 1
        self.skips_in_a_row = 0

    def count_skip(self, result: StepResult) -> AmpStepError | None:
        """Counts a skip and moves the scale. Returns the error, if any, to raise once the hooks have run."""
        assert result.reason is not None
        self.skips += 1
        self.skips_in_a_row += 1
        if result.reason == "overflow":
            routine = self._scale.record_overflow(result.loss_scale)
        else:
            routine = False
            self._scale.forget_window()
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
