"""An optimizer's own state, as the fused engines need it and as torch would create it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ampstep.core import multi_tensor
from ampstep.core.layout import same_order
from ampstep.core.parameters import Group, Slot
from ampstep.core.torch_internals import local
from ampstep.engines.rules.base import Formula


def is_missing(state: dict[str, Any], formula: Formula) -> bool:
    """Whether this is the parameter's first update. torch's SGD may hold `None` until then."""
    keys = ("step", *formula.state) if formula.rule.counts_steps else formula.state
    return bool(keys) and all(state.get(key) is None for key in keys)


def new_states(optimizer: Optimizer, missing: Sequence[tuple[Slot, Group, Formula]]) -> dict[Slot, dict[str, Tensor]]:
    states: dict[Slot, dict[str, Tensor]] = {}
    zeros = []
    for slot, group, formula in missing:
        state, initial = states.setdefault(slot, {}), formula.rule.initial_state(optimizer)
        if formula.rule.counts_steps:
            on_device = group.get("fused") or group.get("capturable")
            state["step"] = torch.empty((), dtype=torch.float32, device=slot.target.device if on_device else "cpu")
        for key in formula.state:
            state[key] = (
                torch.full_like(slot.target, initial[key]) if initial.get(key) else torch.empty_like(slot.target)
            )
        zeros += [local(tensor) for key, tensor in state.items() if not initial.get(key)]
    multi_tensor.zero_(zeros)
    return states


def why_unsupported(state: dict[str, Any], slot: Slot, formula: Formula) -> str | None:
    if is_missing(state, formula):
        return None
    target = local(slot.target)
    for key in formula.state:
        tensor = state.get(key)
        tensor = local(tensor) if isinstance(tensor, Tensor) else None
        if tensor is None or tensor.is_sparse or _facts(tensor) != _facts(target):
            return f"the optimizer's {key} for {slot.name} is not a dense fp32 tensor of its shape on its device"
        if tensor.is_cpu and tensor.is_shared() and not same_order(tensor, target):
            return f"the optimizer's shared {key} for {slot.name} has another memory format than the parameter"
    step = state.get("step")
    if formula.rule.counts_steps and not (
        isinstance(step, Tensor)
        and (step.dtype, step.numel()) == (torch.float32, 1)
        and (step.is_cpu or step.device == target.device)
    ):
        return f"the optimizer's step count for {slot.name} is not an fp32 tensor"
    return None


def _facts(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.device
