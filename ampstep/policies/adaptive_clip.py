"""Clipping to a threshold that is learned from the run."""

import math
import statistics
import sys
from collections.abc import Sequence
from typing import Any, Literal

from ampstep.core.norms import Norms
from ampstep.core.parameters import Slot
from ampstep.core.validation import one_of, positive_number, whole_number
from ampstep.policies.clipping import NO_CLIPPING, Clipper, Clipping, norm_factor

# A norm within a few tens of percent of the usual one is no spike, however steady the run has been.
_LEAST_DEVIATION = 0.1
# The standard deviation of a normal distribution, in median absolute deviations.
_MAD_TO_DEVIATION = 1.4826
_HIGHEST_LEVEL = math.log(sys.float_info.max)


class AdaptiveClip(Clipper):
    """Clips or skips a gradient whose norm is a spike among the recent ones. It needs no tuning.

    A spike lies more than `z_threshold` standard deviations above the running mean, as in ZClip (Kumar, Owen, Roy
    Chowdhury and Güra, 2025, arXiv:2504.02507). Here the statistics are those of the norm's logarithm. Each
    step needs an object of its own.

    Args:
        z_threshold: The distance from the mean at which a spike begins.
        smoothing: The share of the running statistics that each update keeps.
        warmup: Updates that are only observed. Their median starts the statistics, so spikes among them do no harm.
        on_spike: `"clip"` to the threshold, or `"skip"` the window with `reason="spike"`.
        patience: That many spikes in a row, or norms as far below the mean, are a new level, and the mean moves there.
    """

    def __init__(
        self,
        *,
        z_threshold: float = 3.0,
        smoothing: float = 0.97,
        warmup: int = 25,
        on_spike: Literal["clip", "skip"] = "clip",
        patience: int = 5,
    ) -> None:
        self._z_threshold = positive_number("z_threshold", z_threshold)
        self._smoothing = positive_number("smoothing", smoothing)
        if self._smoothing >= 1:
            raise ValueError(f"smoothing must be below 1, got {smoothing}.")
        self._warmup = whole_number("warmup", warmup)
        self._on_spike = one_of("on_spike", on_spike, ("clip", "skip"))
        self._patience = whole_number("patience", patience)
        self._mean: float | None = None
        self._variance = 0.0
        self._recent: list[float] = []  # The warm-up so far; after it, the current run of outliers on one side.

    @property
    def threshold(self) -> float | None:
        """The norm above which the next gradient is a spike. `None` during the warm-up."""
        return None if self._mean is None else math.exp(min(self._mean + self._reach(), _HIGHEST_LEVEL))

    def _reach(self) -> float:
        return self._z_threshold * max(math.sqrt(self._variance), _LEAST_DEVIATION)

    def _decide(self, norms: Norms, slots: Sequence[Slot], groups: int) -> Clipping:
        threshold = self.threshold
        if threshold is None or norms.total <= threshold:
            return NO_CLIPPING
        if self._on_spike == "skip":
            return Clipping(skip=True)
        return Clipping([norm_factor(threshold, norms.total)] * groups, clipped=True)

    def _observe(self, norm: float) -> None:
        if norm == 0:
            return
        level = math.log(norm)
        if self._mean is None:
            self._recent.append(level)
            if len(self._recent) >= self._warmup:
                self._mean = median = statistics.median(self._recent)
                self._variance = (_MAD_TO_DEVIATION * statistics.median(abs(x - median) for x in self._recent)) ** 2
                self._recent = []
            return
        offset, reach = level - self._mean, self._reach()
        if abs(offset) <= reach:
            self._recent = []
        elif self._recent and (self._recent[-1] > self._mean) == (offset > 0):
            self._recent.append(level)
        else:
            self._recent = [level]
        if len(self._recent) >= self._patience:
            self._mean, self._recent = statistics.median(self._recent), []
        elif offset <= reach:
            # A freak low norm would inflate the variance as surely as a spike.
            offset = max(offset, -reach)
            self._mean += (1 - self._smoothing) * offset
            self._variance = self._smoothing * (self._variance + (1 - self._smoothing) * offset**2)

    def state_dict(self) -> dict[str, Any]:
        """The running statistics. The step saves them with its own state."""
        return {"mean": self._mean, "variance": self._variance, "recent": list(self._recent)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned."""
        self._mean, self._variance, self._recent = state["mean"], state["variance"], list(state["recent"])

    def __repr__(self) -> str:
        return f"AdaptiveClip(on_spike={self._on_spike!r}, threshold={self.threshold})"
