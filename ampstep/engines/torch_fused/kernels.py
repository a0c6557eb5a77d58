"""Which of torch's fused kernels runs a rule, and with what arguments."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ampstep.compat import torch_internals
from ampstep.engines.base import Update
from ampstep.engines.rules import adagrad, adam, sgd
from ampstep.engines.rules.base import Formula, Rule
from ampstep.tensors import multi_tensor

# The kernels' names for a rule's options after `lr`.
_OPTIONS = {
    adam.RULE: ("beta1", "beta2", "eps"),
    sgd.RULE: ("momentum", "dampening", "nesterov"),
    adagrad.RULE: ("lr_decay", "eps"),
}


@cache
def why_missing(rule: Rule, device_type: str) -> str | None:
    if rule in _OPTIONS and torch_internals.has_fused_optimizer(rule.name, device_type):
        return None
    return f"torch has no fused kernel for {rule.optimizers[0].__name__} on {device_type}"


class Kind(NamedTuple):
    """What a tensor's `Settings` depend on."""

    group: int
    decays: bool
    is_fresh: bool
    has_infinity: bool


class Settings(NamedTuple):
    """The arguments of a kernel that are not lists. Tensors that have the same share a launch."""

    formula: Formula
    lr: Any
    """A float, or the user's tensor on a GPU."""
    options: tuple[float, ...]
    decay: float
    decouples: bool
    decays_apart: bool
    """Whether the decay takes a launch of its own, before the optimizer's kernel."""
    maximize: bool
    is_first: bool
    scale: int
    """Which of the update's `grad_scale`s applies."""

    @staticmethod
    def of(update: Update, formula: Formula, kind: Kind, scale: int) -> "Settings":
        group, rule = update.parameters.groups[kind.group], formula.rule
        lr, *options = rule.options(group)
        if update.decay is None:
            decay, decouples = float(group["weight_decay"]), rule.decouples_decay(update.optimizers[0], group)
        else:
            decay, decouples = update.decay[kind.group] if kind.decays else 0.0, True
        return Settings(
            formula,
            lr if isinstance(lr, Tensor) and lr.is_cuda else float(lr),
            tuple(map(float, options)),
            decay,
            decouples,
            bool(decay) and decouples and (rule is not adam.RULE or kind.has_infinity),
            bool(group["maximize"]),
            kind.is_fresh and not rule.counts_steps,
            scale,
        )


class Lists(NamedTuple):
    """A kernel's lists of dense fp32 tensors on one device. Layouts must match by position; a CPU does not check."""

    weights: list[Tensor]
    gradients: list[Tensor]
    state: Sequence[list[Tensor]]
    """A list of tensors for each state key of the formula."""
    counts: list[Tensor]
    """The step counts, with this update included."""


def run(settings: Settings, lists: Lists, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
    """Divides the gradients by `grad_scale` in place, and updates. With `found_inf` at 1 it does neither."""
    rule, (weights, gradients, state, counts) = settings.formula.rule, lists
    lr = settings.lr
    if isinstance(lr, Tensor):
        lr = lr.detach().reshape(()).to(weights[0].device, torch.float32)
    arguments: dict[str, Any] = dict(zip(_OPTIONS[rule], settings.options, strict=True))
    arguments.update(lr=lr, weight_decay=settings.decay, maximize=settings.maximize)
    arguments.update(grad_scale=grad_scale, found_inf=found_inf)
    if settings.decays_apart:
        kept = 1 - lr * settings.decay
        multi_tensor.mul_(weights, kept if found_inf is None else torch.where(found_inf == 1, found_inf, kept))
        arguments.update(weight_decay=0.0)
    if rule is adam.RULE:
        kernel, amsgrad = torch_internals.fused_optimizer("adamw" if settings.decouples else "adam"), len(state) == 3
        kernel(weights, gradients, *state[:2], state[2] if amsgrad else [], counts, amsgrad=amsgrad, **arguments)
    elif rule is sgd.RULE:
        arguments.update(nesterov=bool(arguments["nesterov"]), is_first_step=settings.is_first and bool(state))
        torch_internals.fused_optimizer("sgd")(weights, gradients, state[0] if state else [], **arguments)
    else:
        torch_internals.fused_optimizer("adagrad")(weights, gradients, state[0], counts, **arguments)
