"""Checks of the arguments and losses that users pass in."""

import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ampstep.compat import torch_internals
from ampstep.tensors.devices import has_fp64
from ampstep.tensors.precision import at_least_fp32

Loss = Tensor | Sequence[Tensor] | Mapping[Any, Tensor]
T = TypeVar("T")


def real_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    return float(value)


def positive_number(name: str, value: object, *, allow_inf: bool = False) -> float:
    number = real_number(name, value)
    if not number > 0 or (math.isinf(number) and not allow_inf):
        raise ValueError(f"{name} must be a {'' if allow_inf else 'finite '}number above 0, got {value!r}.")
    return number


def nonnegative_number(name: str, value: object) -> float:
    number = real_number(name, value)
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be a finite number that is 0 or more, got {value!r}.")
    return number


def whole_number(name: str, value: Any, least: int = 1) -> int:
    message = f"{name} must be an integer that is {least} or more, got {value!r}."
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise (ValueError if isinstance(value, float) else TypeError)(message)
    if operator.index(value) < least:
        raise ValueError(message)
    return operator.index(value)


def flag(name: str, value: object) -> bool:
    """`value` as a bool. Unlike `bool()`, this refuses a string such as "no", which would count as true."""
    # `item` unwraps a numpy scalar, or an array or tensor of one element.
    plain = value.item() if hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1 else value
    if plain is None or (isinstance(plain, numbers.Real) and plain in (0, 1)):
        return bool(plain)
    raise TypeError(f"{name} must be True or False, got {value!r}. Pass {name}=True or {name}=False.")


def one_of(name: str, value: T, choices: Sequence[T]) -> T:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return value


def usable_device(name: str | None) -> torch.device:
    """The device that a command's `--device` names, checked to work. The default is CUDA, if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.ones(1, device=name).item()
    except Exception as error:  # torch raises a different kind for each missing backend.
        reason = str(error).splitlines()[0].split(". ")[0][:100]
        raise ValueError(f"--device {name} cannot be used ({reason}). Try --device cpu.") from None
    return torch.device(name)


def checked_weight(weight: float | Tensor) -> float:
    if isinstance(weight, Tensor):
        if weight.numel() != 1:
            raise ValueError(f"weight must be one number, got a tensor of shape {tuple(weight.shape)}. Sum it first.")
        weight = weight.item()
    return nonnegative_number("weight", int(weight) if isinstance(weight, bool) else weight)


def checked_loss(loss: object, *, may_be_constant: bool = False) -> Tensor:
    """One scalar tensor from a loss, or from a list, tuple or dict of losses."""
    if isinstance(loss, Tensor):
        total = _scalar("loss", loss)
    elif may_be_constant and isinstance(loss, numbers.Real) and not isinstance(loss, bool):
        total = torch.tensor(float(loss), dtype=torch.float64, device="cpu")
    elif isinstance(loss, Mapping | list | tuple):
        items = loss.items() if isinstance(loss, Mapping) else enumerate(loss)
        terms = [_scalar(f"loss[{key!r}]", term) for key, term in items]
        if not terms:
            raise ValueError("loss is empty. Pass at least one tensor.")
        with torch.enable_grad():
            # The sum is at least fp32, since two finite fp16 losses can overflow.
            wide = [_as_addend(term, terms[0].device) for term in terms]
            total = sum(wide[1:], wide[0])
    else:
        raise TypeError(
            f"loss must be a tensor, a list, tuple or dict of tensors, or a closure, got {type(loss).__name__}. "
            "Pass the tensor itself, not loss.item()."
        )
    if not (total.requires_grad or may_be_constant):
        raise ValueError(
            "loss does not require grad. Compute it from the model's output outside torch.no_grad(), "
            "and do not detach it. For a batch that is to add nothing, pass weight=0."
        )
    return total


def _as_addend(term: Tensor, device: torch.device) -> Tensor:
    return term.to(at_least_fp32(term.dtype) if has_fp64(device) else torch.float32).to(device)


def _scalar(name: str, term: object) -> Tensor:
    if not isinstance(term, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(term).__name__}.")
    if term.is_complex():
        raise TypeError(f"{name} is complex. Pass a real loss, such as its abs().")
    if term.ndim == 0 and type(term) is Tensor:
        return term
    if term.numel() != 1:
        raise ValueError(
            f"{name} must have one element, got shape {tuple(term.shape)}. Reduce it with .mean() or .sum()."
        )
    with torch.enable_grad():
        return torch_internals.gathered(term).reshape(())
