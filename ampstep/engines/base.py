"""What engines are given."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from ampstep.core.gradients import Gradients
from ampstep.core.parameters import ParameterSet

Measured = Tensor | list[float]
"""The result of the first pass: a 1-D tensor on the device, or plain numbers from an engine that runs on the host."""


@dataclass(slots=True)
class Update:
    """One update, fully decided: multiply each gradient by its group's factor, clamp it, decay, run the optimizer."""

    parameters: ParameterSet
    gradients: Gradients
    factors: Sequence[float]
    """Unscaling, averaging and clipping in one number per group."""
    limit: float | None = None
    decay: Sequence[float] | None = None
    """Per group, what the weights of slots that decay are multiplied by. It replaces the optimizer's own decay."""


class Merge(IntEnum):
    """Ways to bring a 16-bit tensor into an fp32 one of the same shape."""

    COPY = 0
    ADD = 1
    EDITS = 2
    """Copy the elements that differ from the rounded fp32 value, and so were edited."""
