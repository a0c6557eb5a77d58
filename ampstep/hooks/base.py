"""The base class of hooks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from ampstep.result import StepResult
from ampstep.weights.parameters import Slot

if TYPE_CHECKING:
    from ampstep.step import OptimizerStep

TOTAL_NORM_KEY = "grad_2.0_norm_total"
NORM_KEY_PREFIX = "grad_2.0_norm/"


class Hook:
    """Subclass this and override any of its methods. One that is not overridden costs nothing.

    A hook that has `state_dict` and `load_state_dict` is saved and restored with the step.
    """

    def on_backward(self, step: OptimizerStep, loss: Tensor, backward_called: bool) -> bool:
        """Called for each micro-batch with the unscaled loss, before the backward pass.

        To take that pass over, call `step.backward` once or more and return `True`. `backward_called` tells whether
        an earlier hook has done so; only one may.
        """
        return False

    def before_update(self, step: OptimizerStep) -> None:
        """Called for finite windows. `.grad` of `step.named_parameters()` is the true gradient, not yet clipped.

        Edits to it count, and are checked again.
        """

    def log_grad_norm(self, step: OptimizerStep, norms: dict[str, float]) -> None:
        """Called before clipping, with L2 norms under `grad_2.0_norm/<name>` and `grad_2.0_norm_total`."""

    def after_update(self, step: OptimizerStep, result: StepResult) -> None:
        """Called after an applied update and the scheduler."""

    def on_skip(self, step: OptimizerStep, result: StepResult) -> None:
        """Called after a skipped window."""


def named_norms(slots: Sequence[Slot], norms: Sequence[float], total: float) -> dict[str, float]:
    named = {NORM_KEY_PREFIX + slot.name: norm for slot, norm in zip(slots, norms, strict=True)}
    named[TOTAL_NORM_KEY] = total
    return named
