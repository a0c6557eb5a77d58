"""Autocast on every type of device that a model has parameters on. torch's is for one type."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch


def autocast(device_types: Sequence[str], dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Autocast to `dtype` on all of `device_types`. With `dtype=None` it turns autocast off."""
    if len(device_types) == 1:
        return torch.autocast(device_types[0], dtype, enabled=dtype is not None)
    return _on_each(device_types, dtype)


@contextmanager
def _on_each(device_types: Sequence[str], dtype: torch.dtype | None) -> Iterator[None]:
    with ExitStack() as stack:
        for device_type in device_types:
            stack.enter_context(autocast([device_type], dtype))
        yield
