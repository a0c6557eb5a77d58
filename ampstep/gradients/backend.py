"""The interface between the step and a way of running backward passes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from torch import Tensor

from ampstep.gradients.accumulator import Accumulator
from ampstep.gradients.arrival import EarlyBuckets
from ampstep.gradients.window import Window
from ampstep.weights.parameters import ParameterSet

T = TypeVar("T")
_NOTHING = nullcontext()


class Backend(ABC):
    """Gets a loss's gradients into the window, and from there to the optimizer's parameters."""

    def __init__(self, parameters: ParameterSet, accumulator: Accumulator) -> None:
        self._parameters, self._accumulator = parameters, accumulator

    def make_editable(self, window: Window) -> None:
        self._accumulator.make_editable(window)

    def check(self) -> None:
        """Refuses what the user has changed since the last call, if it cannot be right."""

    @abstractmethod
    def backward(
        self, loss: Tensor, factor: float, window: Window, retain_graph: bool, buckets: EarlyBuckets | None = None
    ) -> None:
        """Adds `factor · ∇loss` to the window's sums. There is no `.grad` before, and none after."""

    def custom_backward(self, function: Callable[[float], T], factor: float, window: Window) -> T:
        """The same for whatever reaches `.grad` during `function(factor)`."""
        raise NotImplementedError

    def check_custom_backward(self) -> None:
        """Refuses it if the backend has none."""

    def keep_safe(self, window: Window) -> None:
        """More passes are to run before the window closes."""
        self._accumulator.keep_safe(window)

    def own_arithmetic(self) -> AbstractContextManager[None]:
        """Inside, torch's functions compute in the dtypes that they are given."""
        return _NOTHING

    def deliver(self, window: Window) -> None:
        """Moves a complete window's sums to where the optimizer's parameters are."""

    def after_update(self) -> None:
        """Gets the new weights back to the model that the loss is computed with."""
