"""Autocast on every type of device that a model has parameters on. torch's is for one type."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from ampstep.compat.torch_internals import compiling_backward_without_autocast


def autocast(device_types: Sequence[str], dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Autocast to `dtype` on all of `device_types`. With `dtype=None` it turns autocast off."""
    if len(device_types) == 1:
        return torch.autocast(device_types[0], dtype, enabled=dtype is not None)
    return _in_all([autocast([each], dtype) for each in device_types])


def for_forward_pass(device_types: Sequence[str], dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """`autocast`, for a forward pass whose backward pass the step is going to run."""
    setting = None if dtype is None else compiling_backward_without_autocast()
    return autocast(device_types, dtype) if setting is None else _in_all([setting, autocast(device_types, dtype)])


@contextmanager
def _in_all(blocks: Sequence[AbstractContextManager[Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block)
        yield
