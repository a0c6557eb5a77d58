"""torch's own optimizers with `fused=True`: what they can do for the torch engine, and where they go wrong."""

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from ampstep import torch_internals
from ampstep.engines.base import Update
from ampstep.engines.layout import is_dense, same_order
from ampstep.gradients import Gradients
from ampstep.parameters import ParameterSet
from ampstep.torch_internals import local


def make_safe(parameters: ParameterSet, gradients: Gradients) -> set[int]:
    """Returns the groups that must do without their fused kernel in this update.

    On a CPU those kernels walk raw memory and check no strides, so gradients and state are put into the parameter's
    memory format first. And fused SGD crashes when only some parameters have a momentum buffer yet.
    """
    fused = [group.get("fused") for group in parameters.groups]
    unfused: set[int] = set()
    if not any(fused):
        return unfused
    has_momentum: dict[int, bool] = {}
    for index, slot in enumerate(gradients.slots):
        if not fused[slot.group]:
            continue
        state, gradient = parameters.state_of(slot), gradients.tensors[index]
        started = state.get("momentum_buffer") is not None
        if has_momentum.setdefault(slot.group, started) != started:
            unfused.add(slot.group)
        if gradient.is_sparse or _all_contiguous(slot.parameter, gradient, *state.values()):
            continue
        weight = local(slot.parameter)
        if not is_dense(weight):
            unfused.add(slot.group)
            continue
        if not same_order(gradient, weight):
            gradients.tensors[index] = torch.empty_like(weight, dtype=gradient.dtype).copy_(gradient)
        for key, value in state.items():
            if (
                isinstance(value, Tensor)
                and value.shape == slot.parameter.shape
                and not same_order(local(value), weight)
            ):
                state[key] = torch.empty_like(slot.parameter, dtype=value.dtype).copy_(value)
    return unfused


def _all_contiguous(*values: object) -> bool:
    try:
        return all(map(Tensor.is_contiguous, values))  # type: ignore[arg-type]
    except TypeError:  # State that is no tensor.
        return False


def grad_scale(update: Update) -> Tensor | None:
    """The factor as torch's `grad_scale`, if every optimizer can divide by it inside its own kernel."""
    factor, parameters, tensors = update.factors[0], update.parameters, update.gradients.tensors
    if factor == 1 or update.limit is not None or any(other != factor for other in update.factors) or not tensors:
        return None
    if not all(group.get("fused") for group in parameters.groups):
        return None
    for optimizer in parameters.optimizers:
        # Hooks and overrides must see true gradients.
        if type(optimizer) not in (Adam, AdamW, SGD) or torch_internals.step_is_replaced(optimizer):
            return None
        if torch_internals.has_step_hooks(optimizer):
            return None
    # grad_scale is fp32, which would cost an fp64 model its digits.
    if any(tensor.dtype is not torch.float32 for tensor in tensors):
        return None
    return torch.full((), 1 / factor, dtype=torch.float32, device=tensors[0].device)


def step_with_grad_scale(optimizer: Optimizer, scale: Tensor) -> None:
    vars(optimizer).update(grad_scale=scale, found_inf=None)
    try:
        optimizer.step()
    finally:
        del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
