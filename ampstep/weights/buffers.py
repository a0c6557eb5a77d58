"""Naming a model's buffers, and putting them back after changes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ampstep.compat.signals import Uninterrupted
from ampstep.compat.torch_internals import local, persistent_buffers
from ampstep.weights.names import stable_names


def named_buffers(model: nn.Module | None) -> dict[str, Tensor]:
    """The buffers that are in the model's `state_dict()`, by name."""
    if model is None:
        return {}
    names = stable_names(model, model.named_buffers())
    return {names[buffer]: buffer for _, _, buffer in _located(model)}


@contextmanager
def preserved(model: nn.Module | None) -> Iterator[None]:
    """Undoes, at the end of the block, whatever was done to the model's buffers inside it.

    A non-persistent buffer that was replaced, such as a rotary cache that grew, stays: its module has the new length.
    """
    places = _located(model)
    buffers = [] if model is None else [buffer for buffer in model.buffers() if not is_lazy(buffer)]
    kept = [(buffer, buffer.detach().clone()) for buffer in buffers]
    try:
        yield
    finally:
        with Uninterrupted():
            for module, name, buffer in places:
                setattr(module, name, buffer)
            for buffer, values in kept:
                if buffer.shape != values.shape:
                    buffer.data = values
                # Most buffers are untouched, and some cannot be written, such as an expanded range of positions.
                elif not _is_unchanged(buffer, values):
                    buffer.detach().copy_(values)


def _is_unchanged(buffer: Tensor, values: Tensor) -> bool:
    return buffer.is_meta or (buffer.layout is torch.strided and torch.equal(local(buffer), local(values)))


def _located(model: nn.Module | None) -> list[tuple[nn.Module, str, Tensor]]:
    places = () if model is None else persistent_buffers(model)
    found = [(module, name, getattr(module, name)) for module, name in places]
    return [place for place in found if not is_lazy(place[2])]
