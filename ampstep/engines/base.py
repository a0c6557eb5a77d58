"""The `Update` that every engine is given, and the constants that engines share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor
from torch.optim import Optimizer

from ampstep.gradients.closed_window import Gradients
from ampstep.tensors.transfers import unread
from ampstep.weights.parameters import Group, ParameterSet

ENGINE_VARIABLE = "AMPSTEP_ENGINE"
"""The environment variable that `engine="auto"` obeys."""
TINY_FACTOR = 2.0**-100
"""Factors reach the kernels as fp32. A smaller one than this is split in two, or it would zero a huge gradient."""
HUGE_NORM = 2.0**63
"""Beyond this norm a square may overflow fp32, and torch's fused Adam for CUDA then makes the weight NaN."""


class TrialFailed(Exception):
    """A kernel does not work on this device. No tensor of the user's has been touched."""


@dataclass(slots=True)
class Update:
    """One update, fully decided: multiply each gradient by its group's factor, clamp it, decay, run the optimizers."""

    parameters: ParameterSet
    optimizers: Sequence[Optimizer]
    gradients: Gradients
    factors: Sequence[float]
    """For each parameter group, one number that unscales, averages and clips."""
    limit: float | None = None
    decay: Sequence[float] | None = None
    """Per group, the decoupled decay of the slots that decay. It replaces the optimizer's own."""
    is_huge: bool = False
    """Whether the gradient's norm is HUGE_NORM or more."""
    seed: int = 0
    """The seed of compact storage's rounding noise. It differs between updates, and between steps."""

    def only(self, optimizers: Sequence[Optimizer]) -> "Update":
        """The part of this update that concerns `optimizers`."""
        if len(optimizers) == len(self.optimizers):
            return self
        groups = self.parameters.groups_of(optimizers)
        gradients = self.gradients.select([slot.group in groups for slot in self.gradients.slots])
        return replace(self, optimizers=optimizers, gradients=gradients)


def kept_share(group: Group, rate: float) -> float | Tensor:
    """What decoupled decay multiplies a weight by."""
    return 1 - unread(group["lr"]) * rate if rate else 1.0
