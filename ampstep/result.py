"""What a call of the step reports."""

from dataclasses import dataclass
from typing import Literal

SkipReason = Literal["overflow", "nonfinite_grad", "nonfinite_loss", "spike", "zero_weight"]


@dataclass(frozen=True, slots=True, kw_only=True)
class StepResult:
    """The outcome of `step(loss)` or `step.flush()`. Read-only, and true exactly when `updated` is."""

    updated: bool = False
    """The window closed and was applied."""
    skipped: bool = False
    """The window closed and was dropped."""
    reason: SkipReason | None = None
    """Why the window was dropped."""
    loss: float | None = None
    """The window's weighted mean loss over all ranks: NaN if its weight is 0, `None` while it is open."""
    grad_norm: float | None = None
    """The L2 norm of the true gradient before clipping. `None` while the window is open."""
    clipped: bool = False
    """Whether clipping changed the gradient."""
    loss_scale: float = 1.0
    """The loss scale that this window used."""
    weight: float | None = None
    """The sum of the window's weights over all ranks. `None` while it is open."""
    nonfinite_parameters: tuple[str, ...] = ()
    """On a skip, the names of the parameters whose gradients were not finite."""

    def __bool__(self) -> bool:
        return self.updated
