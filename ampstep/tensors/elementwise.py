"""What a function of one element needs, so that torch can call it and numba and Triton can compile it."""

from collections.abc import Mapping
from types import FunctionType
from typing import Any, TypeAlias

import torch

Number: TypeAlias = Any
"""It is one number under numba, a block of them under Triton, and a tensor under torch."""


def where(condition: Number, if_true: Number, if_false: Number) -> Number:
    return torch.where(condition, if_true, if_false)


def with_globals(function: Any, replacements: Mapping[str, Any]) -> FunctionType:
    """A copy of `function` in which some global names, such as `where`, mean an engine's own operations."""
    return FunctionType(function.__code__, {**function.__globals__, **replacements}, closure=function.__closure__)
