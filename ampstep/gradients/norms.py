"""The norms that the measuring pass finds, both while they are on the device and once the host has read them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ampstep.gradients.closed_window import Gradients, real_values_of, values_of
from ampstep.gradients.power_sums import power_sum, power_sums
from ampstep.gradients.window import Totals
from ampstep.tensors.devices import widest_float
from ampstep.tensors.transfers import Measured, joined, moved, read, upload
from ampstep.weights.parameters import Slot

NORM_EPSILON = 1e-6
"""What `torch.nn.utils.clip_grad_norm_` adds to the norm that it divides by."""

# This factor brings the squares of huge fp64 values back into range.
_FP64_SHRINK = 2.0**-520


@dataclass(slots=True)
class ScaledNorms:
    """The norms of the gradients while they are still scaled, with one entry for each slot that was measured."""

    each: list[float]
    """The L2 norm of each gradient."""
    statistics: Sequence[float]
    """If clipping uses another norm than L2, each gradient's sum of powers or its largest magnitude."""
    beyond_fp32: bool = False
    """Whether some sum of squares was infinite before it was computed again in fp64."""

    @staticmethod
    def of(
        measured: Sequence[float], gradients: Gradients, combine: Callable[[list[float]], list[float]] = list
    ) -> "ScaledNorms":
        """Turns sums of squares into norms. An infinite sum is computed again in fp64: finite gradients can give one.

        If the tensors are shards, `combine` adds up those fp64 sums over the ranks.
        """
        count = len(gradients.slots)
        norms = ScaledNorms(list(map(math.sqrt, measured[:count])), measured[count:])
        if math.inf in norms.each:
            norms.beyond_fp32 = True
            suspects = [index for index, norm in enumerate(norms.each) if norm == math.inf]
            tensors = [real_values_of(gradients.tensors[index]) for index in suspects]
            shrinks = [_FP64_SHRINK if tensor.dtype == torch.float64 else 1.0 for tensor in tensors]
            if _FP64_SHRINK in shrinks:
                again = read(*(power_sum(tensor, 2, shrink) for tensor, shrink in zip(tensors, shrinks, strict=True)))
            else:
                again = read(power_sums(tensors, 2))
            for index, total, shrink in zip(suspects, combine(again), shrinks, strict=True):
                norms.each[index] = math.sqrt(total) / shrink
        return norms


@dataclass(slots=True)
class Norms:
    """Norms of the true gradient, one per slot of the `Gradients` that were measured."""

    each: list[float]
    other: list[float]
    """Each gradient's norm of the order that the clipper uses. It is empty if the clipper asked for no other."""
    total: float
    beyond_fp32: bool


@dataclass(slots=True)
class Measurement:
    """The gradients, norms and totals of a closed window over all ranks, from which the step decides what to do."""

    gradients: Gradients
    norms: Norms
    totals: Totals


class NormLimit(NamedTuple):
    """The settings of clipping by norm, as plain numbers that a kernel can take."""

    max_norm: float
    order: float
    per_group: bool


Bounds = tuple[float, float]
ANY_NUMBER, FINITE = (-math.inf, math.inf), (-1e300, 1e300)


@dataclass(slots=True)
class Forecast:
    """The bounds that an ordinary window's numbers lie within. A device applies the update by itself only then."""

    numbers: Sequence[Tensor]
    """The tensors that the host is going to read. They begin with the measuring pass's result for `slots`."""
    slots: Sequence[Slot]
    bounds: Sequence[Bounds]
    """The lowest and highest ordinary value of each number after the measuring pass's result. NaN fits no bounds."""
    gradients: Gradients
    """The gradients that the update would apply."""
    divisor: Tensor | None = None
    """What the gradients must be divided by, if only the device knows that yet. Otherwise their `unscale` is used."""


@dataclass(slots=True)
class NormMeter:
    """Queues the measuring pass. It gives each tensor's sum of squares, and a statistic if `order` is another norm."""

    first_pass: Callable[[Gradients, bool], Measured]
    order: float | None
    complex_as_pairs: bool
    """Whether the largest magnitude is that of real and imaginary parts, rather than the modulus."""

    def measure(self, gradients: Gradients) -> Measured:
        tensors = gradients.tensors
        if not tensors:
            return []
        if self.order is None:
            return self.first_pass(gradients, False)
        if math.isfinite(self.order):
            squares = self.first_pass(gradients, False)
            squares = squares if isinstance(squares, Tensor) else as_tensor(squares, tensors[0].device)
            return joined([squares, power_sums(tensors, self.order)])
        if not self.complex_as_pairs and any(tensor.is_complex() for tensor in tensors):
            gradients = Gradients(gradients.slots, [values_of(t).abs() if t.is_complex() else t for t in tensors])
        return self.first_pass(gradients, True)

    def unscaled(self, norms: ScaledNorms, unscale: float) -> Norms:
        each, other = [norm * unscale for norm in norms.each], []
        if self.order is not None:
            exponent = 1.0 if math.isinf(self.order) else 1 / self.order
            other = [value**exponent * unscale for value in norms.statistics]
        return Norms(each, other, math.hypot(*each), norms.beyond_fp32)


def as_tensor(measured: Measured, device: torch.device) -> Tensor:
    dtype = widest_float(device)
    return upload(measured, dtype, device) if isinstance(measured, list) else moved(measured, device).to(dtype)
