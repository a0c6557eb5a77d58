"""Clipping by norm, by value, by a function of the user's, or not at all."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ampstep._validation import flag, positive_number
from ampstep.gradients.norms import NormLimit, Norms
from ampstep.policies.adaptive_clip import AdaptiveClip
from ampstep.policies.clipper import NO_CLIPPING, ClipFunction, Clipper, Clipping, norm_factor
from ampstep.weights.parameters import Slot


@dataclass(frozen=True)
class ClipNorm:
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
        object.__setattr__(self, "per_group", flag("per_group", self.per_group))


@dataclass(frozen=True)
class ClipValue:
    """Clamps each element of the gradient to `[-limit, limit]`; real and imaginary parts each on their own."""

    limit: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "limit", positive_number("limit", self.limit, allow_inf=True))


class NoClipper(Clipper):
    """Leaves the gradient as it is."""

    @property
    def norm_limit(self) -> NormLimit:
        return NormLimit(math.inf, 2, False)

    def describe(self) -> str:
        return "no clipping"

    def decide(self, norms: Norms, slots: Sequence[Slot], groups: int) -> Clipping:
        return NO_CLIPPING


class NormClipper(Clipper):
    """Carries out a `ClipNorm`."""

    def __init__(self, settings: ClipNorm) -> None:
        self._settings = settings
        if settings.norm_type != 2:
            self.norm_type = settings.norm_type

    @property
    def norm_limit(self) -> NormLimit:
        return NormLimit(self._settings.max_norm, self._settings.norm_type, self._settings.per_group)

    def describe(self) -> str:
        return repr(self._settings)

    def decide(self, norms: Norms, slots: Sequence[Slot], groups: int) -> Clipping:
        max_norm, is_l2 = self._settings.max_norm, self.norm_type is None
        if self._settings.per_group:
            members: list[list[float]] = [[] for _ in range(groups)]
            for slot, norm in zip(slots, norms.each if is_l2 else norms.other, strict=True):
                members[slot.group].append(norm)
            factors = [norm_factor(max_norm, self._combined(group)) for group in members]
        else:
            factors = [norm_factor(max_norm, norms.total if is_l2 else self._combined(norms.other))] * groups
        return Clipping(factors, clipped=min(factors) < 1)

    def _combined(self, norms: Sequence[float]) -> float:
        largest, order = max(norms, default=0.0), self._settings.norm_type
        if largest == 0 or math.isinf(order):
            return largest
        return largest * float(sum((norm / largest) ** order for norm in norms) ** (1 / order))


class ValueClipper(Clipper):
    """Carries out a `ClipValue`."""

    norm_type, complex_as_pairs = math.inf, True

    def __init__(self, limit: float) -> None:
        self._limit = limit

    def describe(self) -> str:
        return repr(ClipValue(self._limit))

    def decide(self, norms: Norms, slots: Sequence[Slot], groups: int) -> Clipping:
        return Clipping(limit=self._limit, clipped=True) if max(norms.other, default=0.0) > self._limit else NO_CLIPPING


class FunctionClipper(Clipper):
    """Leaves the clipping to a function of the user's."""

    def __init__(self, function: ClipFunction) -> None:
        self._clipping = Clipping(function=function)

    def describe(self) -> str:
        return "a function"

    def decide(self, norms: Norms, slots: Sequence[Slot], groups: int) -> Clipping:
        return self._clipping


def make_clipper(clip: object, max_grad_norm: float | None) -> Clipper:
    if max_grad_norm is not None:
        if clip is not None:
            raise ValueError("Both clip and max_grad_norm were given. Keep one: the latter is short for ClipNorm.")
        clip = ClipNorm(positive_number("max_grad_norm", max_grad_norm, allow_inf=True))
    if clip is None:
        return NoClipper()
    if isinstance(clip, ClipNorm):
        return NormClipper(clip)
    if isinstance(clip, ClipValue):
        return ValueClipper(clip.limit)
    if isinstance(clip, AdaptiveClip):
        return clip.__clipper__()
    if callable(clip) and not isinstance(clip, type):
        _check_signature(clip)
        return FunctionClipper(clip)
    raise TypeError(
        f"clip must be ClipNorm(...), ClipValue(...), AdaptiveClip(...) or a function of the parameters, got {clip!r}. "
        "For a plain norm limit, use max_grad_norm."
    )


def _check_signature(function: Any) -> None:
    # Only torch's decorators, such as no_grad, are looked through: another decorator may supply the missing arguments.
    function = inspect.unwrap(function, stop=lambda wrapper: not _is_written_in_torch(wrapper))
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return
    try:
        signature.bind([])
    except TypeError as error:
        raise TypeError(
            f"clip is called with the list of parameters alone, which {getattr(function, '__name__', function)} cannot "
            f"take ({error}). Use max_grad_norm=1.0 to clip by norm, or clip=ClipValue(1.0) to clip by value. "
            "For another function, bind its other arguments by keyword with functools.partial."
        ) from None


def _is_written_in_torch(function: object) -> bool:
    return inspect.isfunction(function) and function.__globals__.get("__name__", "").startswith("torch.")
