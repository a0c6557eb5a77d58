"""The optimizers that fused engines run themselves: their state and their options, as torch defines them."""

import math

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from ampstep.core import torch_internals
from ampstep.core.layout import same_order
from ampstep.core.parameters import Group, ParameterSet, Slot
from ampstep.engines.base import Update

PLAIN_SGD, MOMENTUM, ADAM, AMSGRAD = range(4)

# Per rule, the state tensors of the parameter's shape. Adam has a "step" besides.
MOMENTS: dict[int, tuple[str, ...]] = {
    PLAIN_SGD: (),
    MOMENTUM: ("momentum_buffer",),
    ADAM: ("exp_avg", "exp_avg_sq"),
    AMSGRAD: ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
}

# Columns of the table of options, a flat list with a row per group. SGD's momentum and dampening share Adam's betas.
FACTOR, LIMIT, KEEP, L2, LR, BETA1, BETA2, EPS, NESTEROV = range(9)
OPTION_COLUMNS = 9


def optimizer_obstacle(parameters: ParameterSet) -> str | None:
    """Why a kernel cannot stand in for `optimizer.step()`, if it cannot."""
    for optimizer in parameters.optimizers:
        if type(optimizer) not in (AdamW, Adam, SGD):
            return f"it runs exactly torch.optim.AdamW, Adam and SGD, not {type(optimizer).__name__}"
        if torch_internals.has_step_hooks(optimizer):
            return "the optimizer has step hooks, which only optimizer.step() calls"
        if torch_internals.step_is_replaced(optimizer):
            return "optimizer.step was replaced"
    for group in parameters.groups:
        if group.get("differentiable"):
            return "the optimizer is differentiable"
    return None


def rule_of(optimizer: Optimizer, group: Group) -> int:
    if type(optimizer) is SGD:
        return MOMENTUM if group["momentum"] else PLAIN_SGD
    return AMSGRAD if group["amsgrad"] else ADAM


def options(update: Update) -> list[float]:
    """The kernel computes `g = clamp(FACTOR · grad, ±LIMIT)`, `p *= KEEP`, `g += L2 · p`, and then the rule."""
    rows: list[float] = []
    limit = math.inf if update.limit is None else update.limit
    for index, (optimizer, group) in enumerate(zip(update.parameters.owners, update.parameters.groups, strict=True)):
        lr, rate = float(group["lr"]), float(group["weight_decay"])
        if update.decay is not None:
            keep, l2 = update.decay[index], 0.0
        elif group.get("decoupled_weight_decay", type(optimizer) is AdamW):
            keep, l2 = 1 - lr * rate, 0.0
        else:
            keep, l2 = 1.0, rate
        own: tuple[float, ...]
        if type(optimizer) is SGD:
            own = (group["momentum"], group["dampening"], 0.0, group["nesterov"])
        else:
            own = (*group["betas"], group["eps"], False)
        factor = -update.factors[index] if group["maximize"] else update.factors[index]
        rows += (factor, limit, keep, l2, lr, *map(float, own))
    return rows


def state_obstacle(parameters: ParameterSet, slot: Slot, rule: int) -> str | None:
    state, target = parameters.state_of(slot), torch_internals.local(slot.target)
    if not has_state(state, rule):
        return None
    for key in MOMENTS[rule]:
        moment = state.get(key)
        moment = torch_internals.local(moment) if isinstance(moment, Tensor) else None
        if moment is None or moment.is_sparse or _facts(moment) != _facts(target):
            return f"the optimizer's {key} for {slot.name} is not a dense fp32 tensor of its shape on its device"
        if moment.is_cpu and moment.is_shared() and not same_order(moment, target):
            return f"the optimizer's shared {key} for {slot.name} has another memory format than the parameter"
    step = state.get("step")
    if rule >= ADAM and not (
        isinstance(step, Tensor)
        and (step.dtype, step.numel()) == (torch.float32, 1)
        and (step.is_cpu or step.device == target.device)
    ):
        return f"the optimizer's step count for {slot.name} is not an fp32 tensor"
    return None


def _facts(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.device


def has_state(state: dict[str, object], rule: int) -> bool:
    return rule == PLAIN_SGD or (state.get("momentum_buffer") is not None if rule == MOMENTUM else bool(state))


def new_state(slot: Slot, group: Group, rule: int) -> dict[str, Tensor]:
    """What torch's optimizer would create at its first step."""
    state = {}
    if rule >= ADAM:
        on_device = group.get("fused") or group.get("capturable")
        state["step"] = torch.zeros((), dtype=torch.float32, device=slot.target.device if on_device else "cpu")
    return state | {key: torch.zeros_like(slot.target) for key in MOMENTS[rule]}
