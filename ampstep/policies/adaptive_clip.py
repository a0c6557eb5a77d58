"""Clipping to a threshold that is learned from the run."""

import math
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from ampstep._validation import one_of, positive_number, whole_number
from ampstep.gradients.norms import Norms
from ampstep.policies.clipper import NO_CLIPPING, Clipper, Clipping, norm_factor
from ampstep.weights.parameters import Slot

# A norm within a few tens of percent of the usual one is no spike, however steady the run has been.
_LEAST_DEVIATION = 0.1
# The standard deviation of a normal distribution, in median absolute deviations.
_MAD_TO_DEVIATION = 1.4826
_HIGHEST_LEVEL = math.log(sys.float_info.max)


class AdaptiveClip:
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
        z_threshold, smoothing = positive_number("z_threshold", z_threshold), positive_number("smoothing", smoothing)
        if smoothing >= 1:
            raise ValueError(f"smoothing must be below 1, got {smoothing}.")
        warmup, patience = whole_number("warmup", warmup), whole_number("patience", patience)
        self._statistics = NormStatistics(z_threshold, smoothing, warmup, patience)
        self._on_spike = one_of("on_spike", on_spike, ("clip", "skip"))

    @property
    def threshold(self) -> float | None:
        """The norm above which the next gradient is a spike. `None` during the warm-up."""
        return self._statistics.threshold

    def __clipper__(self) -> Clipper:
        """The special name keeps this method out of the public interface."""
        return SpikeClipper(self, self._statistics, skips=self._on_spike == "skip")

    def state_dict(self) -> dict[str, Any]:
        """The running statistics. The step saves them with its own state."""
        kept = self._statistics
        return {"mean": kept.mean, "variance": kept.variance, "recent": list(kept.recent)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned."""
        kept = self._statistics
        kept.mean, kept.variance, kept.recent = state["mean"], state["variance"], list(state["recent"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_statistics" not in state:  # Release 0.1.0 pickled the statistics as attributes of this object.
            self._statistics = NormStatistics(*(state[f"_{each.name}"] for each in fields(NormStatistics)))

    def __repr__(self) -> str:
        return f"AdaptiveClip(on_spike={self._on_spike!r}, threshold={self.threshold})"


@dataclass
class NormStatistics:
    """The running mean and variance of the logarithm of the gradient norm, which spikes stay out of."""

    z_threshold: float
    smoothing: float
    warmup: int
    patience: int
    mean: float | None = None
    variance: float = 0.0
    recent: list[float] = field(default_factory=list)
    """The log norms of the warm-up so far, and after it those of the current run of outliers on one side."""

    @property
    def threshold(self) -> float | None:
        return None if self.mean is None else math.exp(min(self.mean + self._reach(), _HIGHEST_LEVEL))

    def _reach(self) -> float:
        return self.z_threshold * max(math.sqrt(self.variance), _LEAST_DEVIATION)

    def observe(self, norm: float) -> None:
        if norm == 0:
            return
        level = math.log(norm)
        if self.mean is None:
            self.recent.append(level)
            if len(self.recent) >= self.warmup:
                self.mean = median = statistics.median(self.recent)
                self.variance = (_MAD_TO_DEVIATION * statistics.median(abs(x - median) for x in self.recent)) ** 2
                self.recent = []
            return
        offset, reach = level - self.mean, self._reach()
        if abs(offset) <= reach:
            self.recent = []
        elif self.recent and (self.recent[-1] > self.mean) == (offset > 0):
            self.recent.append(level)
        else:
            self.recent = [level]
        if len(self.recent) >= self.patience:
            self.mean, self.recent = statistics.median(self.recent), []
        elif offset <= reach:
            # A freak low norm would inflate the variance as surely as a spike.
            offset = max(offset, -reach)
            self.mean += (1 - self.smoothing) * offset
            self.variance = self.smoothing * (self.variance + (1 - self.smoothing) * offset**2)


class SpikeClipper(Clipper):
    """Carries out an `AdaptiveClip`."""

    def __init__(self, settings: AdaptiveClip, statistics: NormStatistics, skips: bool) -> None:
        self._settings, self._statistics, self._skips = settings, statistics, skips

    def describe(self) -> str:
        return f"an AdaptiveClip that {'skips' if self._skips else 'clips'}, with {self._statistics}"

    def decide(self, norms: Norms, slots: Sequence[Slot], groups: int) -> Clipping:
        threshold = self._settings.threshold
        if threshold is None or norms.total <= threshold:
            return NO_CLIPPING
        if self._skips:
            return Clipping(skip=True)
        return Clipping([norm_factor(threshold, norms.total)] * groups, clipped=True)

    def observe(self, norm: float) -> None:
        self._statistics.observe(norm)
