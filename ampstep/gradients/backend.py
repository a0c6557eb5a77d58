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

    def rescale(self, window: Window, factor: float) -> None:
        self._accumulator.rescale(window, factor)

    def check(self) -> None:
        """Raises if the user has changed something since the last call that this backend cannot handle."""

    @abstractmethod
    def backward(
        self, loss: Tensor, factor: float, window: Window, retain_graph: bool, buckets: EarlyBuckets | None = None
    ) -> None:
        """Adds `factor · ∇loss` to the window's sums. No parameter has a `.grad` before the call or after it.

        DDP passes `buckets` in the last pass of a window, so that they are sent while it runs.
        """

    def custom_backward(self, function: Callable[[float], T], factor: float, window: Window) -> T:
        """Adds to the window's sums whatever reaches `.grad` during `function(factor)`."""
        raise NotImplementedError

    def check_custom_backward(self) -> None:
        """Raises if this backend cannot run `custom_backward`."""

    def keep_safe(self, window: Window) -> None:
        """Copies the sums that a later backward pass of this window could overwrite."""
        self._accumulator.keep_safe(window)

    def own_arithmetic(self) -> AbstractContextManager[None]:
        """A block in which torch's functions compute in the dtypes that they are given, without apex's casts."""
        return _NOTHING

    def deliver(self, window: Window) -> None:
        """Moves a complete window's sums to where the optimizer's parameters are."""

    def after_update(self) -> None:
        """Gets the new weights back to the model that the loss is computed with."""
