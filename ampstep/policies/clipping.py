"""Clipping policies. They turn norms into factors, and never touch a tensor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ampstep.core.norms import NORM_EPSILON, Norms
from ampstep.core.parameters import Slot
from ampstep.core.validation import positive_number

ClipFunction = Callable[[list[Tensor]], object]


@dataclass(slots=True)
class Clipping:
    """What to do to the true gradient."""

    factors: Sequence[float] | None = None
    """One per parameter group."""
    limit: float | None = None
    clipped: bool = False
    skip: bool = False


NO_CLIPPING = Clipping()


class Clipper:
    """Clips nothing; the base of the policies."""

    @property
    def _order(self) -> float | None:
        """The norm that the first pass must measure besides L2."""
        return None

    def _decide(self, norms: Norms, slots: Sequence[Slot], groups: int) -> Clipping:
        """Changes no state: the update may yet fail."""
        return NO_CLIPPING

    def _observe(self, norm: float) -> None:
        """Learns from a finite window that was applied, or skipped as a spike."""


def norm_factor(max_norm: float, norm: float) -> float:
    """The formula of `torch.nn.utils.clip_grad_norm_`."""
    return min(1.0, max_norm / (norm + NORM_EPSILON)) if norm else 1.0


@dataclass(frozen=True)
class ClipNorm(Clipper):
    """Multiplies the gradient by `min(1, max_norm / (norm + 1e-6))`, as `clip_grad_norm_` does.

    `norm_type` is the norm's order, or `math.inf`. With `per_group`, each parameter group is clipped by its own norm.
    """

    max_norm: float
    norm_type: float = 2.0
    per_group: bool = False

    def __post_init__(self) -> None:
        order: Any = self.norm_type
        object.__setattr__(self, "max_norm", positive_number("max_norm", self.max_norm, allow_inf=True))
        order = positive_number("norm_type", math.inf if order == "inf" else order, allow_inf=True)
        object.__setattr__(self, "norm_type", order)

    @property
    def _order(self) -> float | None:
        return None if self.norm_type == 2 else self.norm_type

    def _decide(self, norms: Norms, slots: Sequence[Slot], groups: int) -> Clipping:
        each = norms.each if self.norm_type == 2 else norms.other
        if self.per_group:
            members: list[list[float]] = [[] for _ in range(groups)]
            for slot, norm in zip(slots, each, strict=True):
                members[slot.group].append(norm)
            factors = [norm_factor(self.max_norm, self._combined(group)) for group in members]
        else:
            factors = [
                norm_factor(self.max_norm, norms.total if self.norm_type == 2 else self._combined(each))
            ] * groups
        return Clipping(factors, clipped=min(factors) < 1)

    def _combined(self, norms: Sequence[float]) -> float:
        largest = max(norms, default=0.0)
        if largest == 0 or math.isinf(self.norm_type):
            return largest
        return largest * float(sum((norm / largest) ** self.norm_type for norm in norms) ** (1 / self.norm_type))


@dataclass(frozen=True)
class ClipValue(Clipper):
    """Clamps each element of the gradient to `[-limit, limit]`; real and imaginary parts each on their own."""

    limit: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "limit", positive_number("limit", self.limit, allow_inf=True))

    @property
    def _order(self) -> float:
        return math.inf

    def _decide(self, norms: Norms, slots: Sequence[Slot], groups: int) -> Clipping:
        return Clipping(limit=self.limit, clipped=True) if max(norms.other, default=0.0) > self.limit else NO_CLIPPING


def make_clipper(clip: object, max_grad_norm: float | None) -> tuple[Clipper, ClipFunction | None]:
    """The policy, and the user's function if that is what was given."""
    if max_grad_norm is not None:
        if clip is not None:
            raise ValueError("Both clip and max_grad_norm were given. Keep one: the latter is short for ClipNorm.")
        return ClipNorm(positive_number("max_grad_norm", max_grad_norm, allow_inf=True)), None
    if isinstance(clip, Clipper):
        return clip, None
    if clip is None or (callable(clip) and not isinstance(clip, type)):
        return Clipper(), clip
    raise TypeError(
        f"clip must be ClipNorm(...), ClipValue(...), AdaptiveClip(...) or a function of the parameters, got {clip!r}. "
        "For a plain norm limit, use max_grad_norm."
    )
