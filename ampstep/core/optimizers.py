"""What the step needs to know about an optimizer that it did not write."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from ampstep.core import torch_internals
from ampstep.errors import UnsupportedError


def checked_optimizers(optimizer: object) -> list[Optimizer]:
    optimizers: list[Any] = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    if not optimizers:
        raise ValueError("optimizer is an empty sequence. Pass at least one torch.optim.Optimizer.")
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise TypeError(
                f"optimizer must be a torch.optim.Optimizer or a sequence of them, got {type(each).__name__}."
            )
        if _has_own_scaler(each):
            raise ValueError(
                "optimizer is wrapped by Accelerate, Fabric or Lightning with a GradScaler of its own, so the loss "
                "would be scaled twice. Turn mixed precision off there, and pass precision='fp16' here."
            )
        if torch_internals.overlaps_with_ddp(each):
            raise UnsupportedError(
                "optimizer has overlap_with_ddp=True and would update before the gradients are checked. Turn it off."
            )
    return optimizers


def _has_own_scaler(optimizer: Optimizer) -> bool:
    strategy = getattr(optimizer, "_strategy", None)
    owners = (optimizer, getattr(strategy, "precision", None), getattr(strategy, "precision_plugin", None))
    scalers: list[Any] = [getattr(owner, "scaler", None) for owner in owners]
    return any(hasattr(scaler, "is_enabled") and scaler.is_enabled() for scaler in scalers)


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether `step` has no default for `closure`, as in LBFGS."""
    for each in reversed(with_inner(optimizer)):
        closure = inspect.signature(type(each).step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            return True
    return False


def with_inner(optimizer: Optimizer) -> list[Optimizer]:
    """`optimizer`, then those that it wraps: SAM's base optimizer, ZeRO's local one, a framework's original."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            if isinstance(value, Optimizer) and not any(value is known for known in found):
                found.append(value)
    return found


def state_holders(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers of `with_inner` that own a `state`. Of several that share one, the innermost."""
    return list({id(each.state): each for each in with_inner(optimizer) if hasattr(each, "state")}.values())
