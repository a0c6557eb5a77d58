"""The interface between the step and a way of running backward passes."""

from abc import ABC, abstractmethod

from torch import Tensor

from ampstep.backends.accumulator import Accumulator
from ampstep.core.parameters import ParameterSet
from ampstep.core.window import Window


class Backend(ABC):
    """Gets a loss's gradients into the window, and from there to the optimizer's parameters."""

    def __init__(self, parameters: ParameterSet, accumulator: Accumulator) -> None:
        self._parameters, self._accumulator = parameters, accumulator

    def make_editable(self, window: Window) -> None:
        self._accumulator.make_editable(window)

    def clear_grads(self) -> None:
        self._parameters.clear_grads()

    def check(self) -> None:
        """Refuses what the user has changed since the last call, if it cannot be right."""

    @abstractmethod
    def backward(self, loss: Tensor, factor: float, window: Window, retain_graph: bool) -> None:
        """Adds `factor · ∇loss` to the window's sums. No `.grad` counts from before, and none is left behind."""

    def deliver(self, window: Window) -> None:
        """Moves a complete window's sums to where the optimizer's parameters are."""

    def after_update(self) -> None:
        """Gets the new weights back to the model that the loss is computed with."""
