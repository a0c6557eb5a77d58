"""Gradients that a backward pass outside any step has left on the step's parameters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import repeat
from operator import attrgetter, is_not

from torch import Tensor

from ampstep._log import Log
from ampstep._validation import one_of
from ampstep.compat.torch_internals import local, version
from ampstep.errors import BackwardError, list_names
from ampstep.gradients.closed_window import values_of
from ampstep.weights.parameters import ParameterSet

ACTIONS = ("warn", "drop", "raise")

# A gradient that is no stray has its version under this name. Any pass that adds to it then raises the version.
_EXCUSED = "_ampstep_excused_version"
_NOTHING = nullcontext()
_grad = attrgetter("grad")


class StrayGradients:
    """Drops stray gradients, which carry neither the loss scale nor a weight, and reports as `on_stray_grad` asks.

    Those of another step's backward pass are no strays, nor those that a parameter had before it came to this step.
    """

    advice = (
        "If they belong to the loss, add that loss to the one that the step gets, or run that pass inside "
        "step.custom_backward. If not, call zero_grad() after it, or pass on_stray_grad='drop'."
    )
    """The end of the message. A framework in which the user does not call the step has other advice."""

    def __init__(self, parameters: ParameterSet, on_stray_grad: str, log: Log) -> None:
        self._parameters, self._log = parameters, log
        self._action = one_of("on_stray_grad", on_stray_grad, ACTIONS)
        self._known = parameters.sources
        _excuse(self._known)

    def drop(self) -> None:
        parameters, known = self._parameters, self._known
        if known is not parameters.sources:
            self._known = parameters.sources
            _excuse(set(self._known).difference(known))
        if not _any_gradient(parameters.sources):
            return
        strays = [] if self._action == "drop" else [slot for slot in parameters.slots if _has_stray(slot.in_model)]
        # Gradients of all zeros are not reported, because `zero_grad(set_to_none=False)` leaves those.
        names = [slot.name for slot in strays if values_of(local(_grad(slot.in_model))).any()]
        parameters.clear_model_grads()
        if not names:
            return
        message = (
            f"A backward pass outside the step left gradients on {list_names(names)}, and they were dropped. "
            f"{self.advice}"
        )
        if self._action == "raise":
            raise BackwardError(message)
        self._log.warn_once("stray gradients", message)
        self._action = "drop"  # Later ones are dropped unseen, since reading their values waits for the device.


def own_passes(parameters: ParameterSet) -> AbstractContextManager[None]:
    """A block for one step's backward passes, which may reach other steps' parameters, as a generator's do in a GAN."""
    others = parameters.of_other_steps()
    return _excusing([each.sources for each in others]) if others else _NOTHING


@contextmanager
def _excusing(lists: list[list[Tensor]]) -> Iterator[None]:
    earlier = {each for sources in filter(_any_gradient, lists) for each in filter(_has_stray, sources)}
    try:
        yield
    finally:
        for sources in filter(_any_gradient, lists):
            _excuse(each for each in sources if each not in earlier)


def _any_gradient(sources: list[Tensor]) -> bool:
    return any(map(is_not, map(_grad, sources), repeat(None)))


def _has_stray(source: Tensor) -> bool:
    return (grad := source.grad) is not None and getattr(grad, _EXCUSED, None) != version(grad)


def _excuse(sources: Iterable[Tensor]) -> None:
    for grad in map(_grad, sources):
        if grad is not None:
            setattr(grad, _EXCUSED, version(grad))
