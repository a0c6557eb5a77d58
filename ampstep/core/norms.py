"""The result of the first pass, and the one read from the device that fetches it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ampstep.core.gradients import Gradients, real_values_of, values_of
from ampstep.core.window import Totals, widest_float

Measured = Tensor | list[float]
"""The result of the first pass: a 1-D tensor on the device, or plain numbers from an engine that runs on the host."""

NORM_EPSILON = 1e-6
"""What `torch.nn.utils.clip_grad_norm_` adds to the norm that it divides by."""

# Brings the squares of fp64 values that overflowed back into range.
_FP64_SHRINK = 2.0**-520
_BLOCK = 2**20


@dataclass(slots=True)
class ScaledNorms:
    """What the first pass found, for each slot of the `Gradients` that were measured."""

    each: list[float]
    """L2 norms."""
    statistics: Sequence[float]
    """For a norm of another order: the sum of the powers, or the largest magnitude."""
    beyond_fp32: bool = False
    """A sum of squares was infinite at first sight."""

    @staticmethod
    def of(
        measured: Sequence[float], gradients: Gradients, combine: Callable[[list[float]], list[float]] = list
    ) -> "ScaledNorms":
        """An infinite sum of squares is looked at again in fp64: finite gradients can give one.

        `combine` adds up the ranks' second looks, where tensors are shards.
        """
        count = len(gradients.slots)
        norms = ScaledNorms(list(map(math.sqrt, measured[:count])), measured[count:])
        if math.inf in norms.each:
            norms.beyond_fp32 = True
            suspects = [index for index, norm in enumerate(norms.each) if norm == math.inf]
            tensors = [real_values_of(gradients.tensors[index]) for index in suspects]
            shrinks = [_FP64_SHRINK if tensor.dtype == torch.float64 else 1.0 for tensor in tensors]
            again = read(*(power_sum(tensor, 2, shrink) for tensor, shrink in zip(tensors, shrinks, strict=True)))
            for index, total, shrink in zip(suspects, combine(again), shrinks, strict=True):
                norms.each[index] = math.sqrt(total) / shrink
        return norms


@dataclass(slots=True)
class Norms:
    """Norms of the true gradient, one per slot of the `Gradients` that were measured."""

    each: list[float]
    other: list[float]
    """Norms of the order that the clipper asked for, if it did."""
    total: float
    beyond_fp32: bool


@dataclass(slots=True)
class Measurement:
    """A closed window, over all ranks: all that the decision rests on."""

    gradients: Gradients
    norms: Norms
    totals: Totals


@dataclass(slots=True)
class NormMeter:
    """Queues the first pass: a sum of squares per tensor, then a statistic per tensor for a norm of another `order`."""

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
            squares = as_tensor(self.first_pass(gradients, False), tensors[0].device)
            return torch.cat([squares, *(power_sum(tensor, self.order).to(squares.device) for tensor in tensors)])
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
    return torch.as_tensor(measured, dtype=widest_float(device), device=device)


def read(first: Measured, *rest: Tensor) -> list[float]:
    """Fetches 1-D tensors with one transfer."""
    if isinstance(first, list):
        return first + read(*rest) if rest else first
    if not rest:
        return first.tolist()
    parts, device = (first, *rest), rest[-1].device
    return torch.cat([part if part.device == device else part.to(device) for part in parts]).tolist()


def power_sum(tensor: Tensor, power: float, factor: float = 1.0) -> Tensor:
    """`Σ |factor · x|^power` in fp64, as a one-element tensor. Works in blocks, to need no full-size copy."""
    dtype = widest_float(tensor.device)
    total = torch.zeros(1, dtype=dtype, device=tensor.device)
    for block in values_of(tensor).reshape(-1).split(_BLOCK):
        total += block.abs().to(dtype).mul_(factor).pow_(power).sum()
    return total
