"""Noticing that a model has other parameters than before, for a small part of the cost of `named_parameters()`."""

from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from ampstep.compat import torch_internals

_requires_grad = attrgetter("requires_grad")


class ModelChanges:
    """Detects changes by keeping live views of each module's children and parameters, and what was in them."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        self._views: list[Any] | None = None
        self._members: list[object] = []
        self._frozen: list[Tensor] = []

    def remember(self, frozen: list[Tensor]) -> None:
        """Records the model as it is now. Unfreezing one of `frozen` will count as a change too."""
        modules = () if self._model is None else self._model.modules()
        self._views = [view for module in modules for view in torch_internals.member_views(module)]
        self._members, self._frozen = list(chain.from_iterable(self._views)), frozen

    def happened(self) -> bool:
        if self._views is None:
            return True
        members = list(chain.from_iterable(self._views))
        same = len(members) == len(self._members) and all(map(is_, members, self._members))
        return not same or any(map(_requires_grad, self._frozen))
