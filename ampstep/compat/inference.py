"""Leaving the user's modes that the step cannot work in.

Tensors made under `torch.inference_mode()` can never be written outside it. `torch.compile` would trace the step's own
code, and may then free or replace an object whose address a kernel has been given.
"""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from ampstep.compat.torch_internals import never_traced

P = ParamSpec("P")
T = TypeVar("T")


def outside_inference_mode(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function that makes tensors to keep. Under inference mode, it runs as under `no_grad` instead.

    In a compiled function it is a graph break, and runs as it does outside.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_dynamo_compiling():
            return _untraced(call, *args, **kwargs)
        if not torch.is_inference_mode_enabled():
            return function(*args, **kwargs)
        with torch.inference_mode(False), torch.no_grad():
            return function(*args, **kwargs)

    return call


@never_traced
def _untraced(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    return function(*args, **kwargs)
