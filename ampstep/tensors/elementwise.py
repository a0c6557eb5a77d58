"""Support for functions of one element, which torch can call and numba and Triton can compile."""

from collections.abc import Mapping
from types import FunctionType
from typing import Any, TypeAlias

import torch

Number: TypeAlias = Any
"""A value in such a function: one number under numba, a block of them under Triton, and a tensor under torch."""


def where(condition: Number, if_true: Number, if_false: Number) -> Number:
    return torch.where(condition, if_true, if_false)


def with_globals(function: Any, replacements: Mapping[str, Any]) -> FunctionType:
    """A copy of `function` in which some global names, such as `where`, mean an engine's own operations."""
    return FunctionType(function.__code__, {**function.__globals__, **replacements}, closure=function.__closure__)
