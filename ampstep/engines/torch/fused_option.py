"""torch's own optimizers with `fused=True`: where they go wrong, and what the torch engine does about it."""

from collections.abc import Sequence
from itertools import chain
from operator import itemgetter

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from ampstep.compat.torch_internals import local
from ampstep.engines.base import Update
from ampstep.gradients.closed_window import Gradients, any_sparse
from ampstep.tensors.layout import is_dense, same_order
from ampstep.weights.parameters import states_of


def make_safe(update: Update) -> set[int]:
    """Returns the groups that must do without their fused kernel in this update.

    On a CPU those kernels walk raw memory and check no strides, so gradients and state are put into the parameter's
    memory format first. And fused SGD crashes when only some parameters have a momentum buffer yet. For
    fused Adam on CUDA, see HUGE_NORM.
    """
    parameters, gradients = update.parameters, update.gradients
    fused = [group.get("fused") for group in parameters.groups]
    unfused: set[int] = set()
    if update.is_huge:
        unfused = {slot.group for slot in gradients.slots if fused[slot.group] and slot.parameter.is_cuda}
        unfused = {index for index in unfused if isinstance(parameters.owners[index], Adam | AdamW)}
    if not any(fused) or _plainly_safe(update.optimizers, gradients):
        return unfused
    has_momentum: dict[int, bool] = {}
    for index, slot in enumerate(gradients.slots):
        if not fused[slot.group]:
            continue
        state, gradient = parameters.state_of(slot), gradients.tensors[index]
        started = state.get("momentum_buffer") is not None
        if has_momentum.setdefault(slot.group, started) != started:
            unfused.add(slot.group)
        if gradient.is_sparse:
            continue
        weight = local(slot.parameter)
        if not is_dense(weight):
            unfused.add(slot.group)
            continue
        if not same_order(gradient, weight):
            gradients.tensors[index] = torch.empty_like(weight, dtype=gradient.dtype).copy_(gradient)
        for key, value in state.items():
            is_moment = isinstance(value, Tensor) and value.shape == slot.parameter.shape
            if is_moment and not same_order(local(value), weight):
                state[key] = slot.empty(value.dtype, weight.device).copy_(value)
    return unfused


def _plainly_safe(optimizers: Sequence[Optimizer], gradients: Gradients) -> bool:
    """A quick test for the common case: every parameter has the same kinds of state, and all is contiguous."""
    for optimizer in optimizers:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        states = states_of(optimizer, weights)
        if len(set(map(len, states))) > 1:
            return False
        try:
            shaped = chain.from_iterable(map(itemgetter(key), states) for key in states[0] if key != "step")
            if not all(map(Tensor.is_contiguous, chain(weights, shaped))):
                return False
        except (IndexError, KeyError, RuntimeError, TypeError):  # There are no parameters, or state is not dense.
            return False
    return not any_sparse(gradients.tensors) and all(map(Tensor.is_contiguous, gradients.tensors))
