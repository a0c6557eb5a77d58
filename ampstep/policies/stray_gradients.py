"""Gradients that another backward pass has left on the step's parameters."""

from itertools import repeat
from operator import attrgetter, is_not

from ampstep._log import Log
from ampstep._validation import one_of
from ampstep.compat.torch_internals import local
from ampstep.errors import BackwardError, list_names
from ampstep.gradients.closed_window import values_of
from ampstep.weights.parameters import ParameterSet

ACTIONS = ("warn", "drop", "raise")

_grad = attrgetter("grad")


class StrayGradients:
    """Drops stray gradients, which carry neither the loss scale nor a weight, and reports as `on_stray_grad` asks."""

    advice = (
        "If they belong to the loss, run that pass inside step.custom_backward. If not, as in a GAN, pass "
        "on_stray_grad='drop'."
    )
    """The end of the message. A framework in which the user does not call the step has other advice."""

    def __init__(self, parameters: ParameterSet, on_stray_grad: str, log: Log) -> None:
        self._parameters, self._log = parameters, log
        self._action = one_of("on_stray_grad", on_stray_grad, ACTIONS)

    def drop(self) -> None:
        parameters = self._parameters
        if not any(map(is_not, map(_grad, parameters.sources), repeat(None))):
            return
        names = []
        if self._action != "drop":
            # Gradients of all zeros are not reported, because `zero_grad(set_to_none=False)` leaves those.
            strays = [(slot.name, grad) for slot in parameters.slots if (grad := slot.in_model.grad) is not None]
            names = [name for name, grad in strays if values_of(local(grad)).any()]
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
