"""`torch.autograd.grad` under a loss scale."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ampstep.compat.torch_internals import local
from ampstep.gradients.closed_window import values_of
from ampstep.gradients.window import Window
from ampstep.tensors.precision import at_least_fp32


def scaled_grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Iterable[Tensor],
    scale: float,
    retain_graph: bool | None,
    create_graph: bool,
    window: Window | None,
) -> tuple[Tensor, ...]:
    """Returns the unscaled gradients, and notes in `window` whether the scale made one overflow. It never waits."""
    outputs, inputs = _tensors("outputs", outputs), _tensors("inputs", inputs)
    seeds = [torch.full_like(output, scale, dtype=at_least_fp32(output.dtype)) for output in outputs]
    with torch.autocast(outputs[0].device.type, enabled=False):
        scaled = torch.autograd.grad(outputs, inputs, seeds, retain_graph, create_graph)
    if window is not None:
        window.note_penalty(_all_finite(outputs) & ~_all_finite(scaled).to(outputs[0].device))
    # The gradients are widened first, because unscaling in 16 bits would lose the small values that the scale has
    # saved.
    return tuple(grad.to(at_least_fp32(grad.dtype)) / scale for grad in scaled)


def _tensors(name: str, given: object) -> list[Tensor]:
    tensors: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, Tensor) else [given]
    if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
        found = ", ".join(sorted({type(each).__name__ for each in tensors})) or "none"
        raise TypeError(f"{name} must be a tensor or a non-empty sequence of tensors, got {found}.")
    return tensors


def _all_finite(tensors: Sequence[Tensor]) -> Tensor:
    flags = [values_of(local(tensor.detach())).isfinite().all() for tensor in tensors]
    return torch.stack([flag.to(flags[0].device) for flag in flags]).all()
