"""What the step needs to know about an optimizer that it did not write."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from ampstep.compat import torch_internals
from ampstep.errors import UnsupportedError

STEPS_IN_BACKWARD = "It would apply gradients that are still scaled, and before they are summed and checked."


def listed_optimizers(optimizer: object) -> list[Any]:
    optimizers: list[Any] = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    if not optimizers:
        raise ValueError("optimizer is an empty sequence. Pass at least one torch.optim.Optimizer.")
    return optimizers


def checked_optimizers(optimizers: list[Any]) -> list[Optimizer]:
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise TypeError(
                f"optimizer must be a torch.optim.Optimizer or a sequence of them, got {type(each).__name__}."
            )
        if torch_internals.overlaps_with_ddp(each):
            raise UnsupportedError(
                "optimizer has overlap_with_ddp=True and would update before the gradients are checked. Turn it off."
            )
        if why := _why_unsupported(each):
            raise UnsupportedError(f"{type(each).__name__} cannot work with the step: {why}")
    return optimizers


def _why_unsupported(optimizer: Optimizer) -> str | None:
    for each in with_inner(optimizer):
        if hasattr(each, "fused_backward"):  # LOMO and AdaLomo.
            return f"it steps inside the backward pass. {STEPS_IN_BACKWARD} Use another optimizer."
        if type(each).__name__ == "CPUOffloadOptimizer":
            return f"it takes the gradients inside the backward pass. {STEPS_IN_BACKWARD} Use one on the device."
        if hasattr(each, "set_closure"):  # GSAM.
            return "it runs backward passes of its own, without the loss scale. Use a SAM that takes a closure."
        if getattr(each, "is_second_order", False) or "hessian" in inspect.signature(type(each).step).parameters:
            return (
                "it needs gradients from backward(create_graph=True), and the step sums plain ones. Use a plain loop."
            )
    if not hasattr(optimizer, "param_groups"):
        return "it has no param_groups. Pass the optimizer that it wraps."
    for group in optimizer.param_groups:
        if type(optimizer).__name__ == "DeMo" and any(each.element_size() == 2 for each in group["params"]):
            return "its constructor makes tables in the weights' 16-bit dtype, and masters are fp32. Use fp32 weights."
        if group.get("gradient_release"):
            return f"with gradient_release=True it steps inside the backward pass. {STEPS_IN_BACKWARD} Turn that off."
        if any(map(torch_internals.has_optimizer_in_backward, group["params"])):
            return f"a parameter has one that steps inside the backward pass. {STEPS_IN_BACKWARD} Leave that out."
    return None


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether the optimizer's `step()` requires a closure, as LBFGS's does."""
    for each in reversed(with_inner(optimizer)):
        closure = inspect.signature(type(each).step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            return True
    return False


def is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def ignores_order(optimizer: Optimizer) -> bool:
    """Whether the state is known to be valid in any order of a group's parameters. LBFGS joins them in one vector."""
    return is_torchs(optimizer) and not needs_closure(optimizer)


def with_inner(optimizer: Optimizer, in_containers: bool = True) -> list[Optimizer]:
    """`optimizer`, then those that it wraps: SAM's base optimizer, ZeRO's local one, a framework's original.

    With `in_containers`, the result also has those that it keeps in a list, a tuple or a dict.
    """
    found = [optimizer]
    for outer in found:
        for name, value in vars(outer).items():
            # `state` has an entry for each parameter, and never holds an optimizer.
            is_container = in_containers and name != "state" and isinstance(value, list | tuple | dict)
            for each in (value.values() if isinstance(value, dict) else value) if is_container else [value]:
                if isinstance(each, Optimizer) and not any(each is known for known in found):
                    found.append(each)
    return found


def state_holders(optimizer: Optimizer, in_containers: bool = True) -> list[Optimizer]:
    """The optimizers of `with_inner` that own a `state`.

    If several share a `state`, the innermost is its owner. One in a container never takes over from its wrapper, since
    it has only some of the parameters.
    """
    owners = {id(each.state): each for each in with_inner(optimizer, False) if hasattr(each, "state")}
    for each in with_inner(optimizer) if in_containers else ():
        if hasattr(each, "state") and each not in owners.values():
            owners.setdefault(id(each.state), each)
    return list(owners.values())
