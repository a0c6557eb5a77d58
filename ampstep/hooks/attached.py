"""What the ready-made hooks can see of their step. Users' hooks get only `Hook`, so none of this is public."""

import weakref
from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from ampstep._log import Log
from ampstep.distributed.base import Ranks
from ampstep.engines.torch import engine as torch_engine
from ampstep.errors import AmpStepError
from ampstep.gradients.step_state import StepState
from ampstep.tensors.precision import Precision
from ampstep.weights.parameters import ParameterSet
from ampstep.weights.step_weights import StepWeights

Method = TypeVar("Method")


def edits_no_weights(after_update: Method) -> Method:
    """Marks an `after_update` that edits no weights, which saves a search for edits. An override loses the mark."""
    vars(after_update)["edits_no_weights"] = True
    return after_update


class StepParts(NamedTuple):
    parameters: ParameterSet
    weights: StepWeights
    ranks: Ranks | None
    state: StepState


class HookContext:
    """A hook's view of its step. It does not keep the step alive, so dropping the step frees its memory at once."""

    def __init__(self, step: object, parts: StepParts) -> None:
        self._step: Callable[[], Any] = weakref.ref(step)
        self.parts = parts

    @cached_property
    def parts(self) -> StepParts:
        """A copy finds them at its first use: in its step, or if that is gone, in the model and the optimizers."""
        copied = vars(self).pop("_copied")
        if (step := self._step()) is not None:
            return step.__parts__()  # type: ignore[no-any-return]
        parameters = ParameterSet(copied.optimizers, copied.model, None, vars(copied).get("pairs", {}).copy)
        weights = StepWeights(parameters, torch_engine, Precision.FP32, Log())
        return StepParts(parameters, weights, None, StepState(None, False))

    def check_owner(self, step: object, hook: str) -> None:
        """Raises if the hook, which can serve only one step, has since been given to another."""
        if self._step() is not step:
            raise AmpStepError(f"This {hook} has since been given to another step. Give each step its own.")

    def __getstate__(self) -> dict[str, Any]:
        parameters = self.parts.parameters
        pairs = {slot.parameter: slot.in_model for slot in parameters.slots if slot.parameter is not slot.in_model}
        copied = SimpleNamespace(optimizers=parameters.optimizers, model=parameters.model, pairs=pairs)
        return {"step": self._step(), "parameters": copied}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._step = type(None) if state["step"] is None else weakref.ref(state["step"])
        vars(self)["_copied"] = state["parameters"]


class Attachable:
    """A hook that needs its step before the first call.

    The methods have special names, so that they neither join a hook's public interface nor clash with a subclass's.
    """

    def __check__(self, parameters: ParameterSet) -> None:
        """Refuses a step that the hook cannot serve. It must change nothing, since the constructor may yet fail."""

    def __attach__(self, context: HookContext) -> None:
        """Called once the step has been built. A hook keeps no other part of the step, so that it can be pickled."""

    def __moved__(self) -> None:
        """Called when the model has gone to another device, so that the hook's copies can follow it."""

    def __discarded__(self) -> None:
        """Called when a window was dropped by `discard()` or by an exception."""
