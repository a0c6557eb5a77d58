"""What the ready-made hooks can see of their step. Users' hooks get only `Hook`, so none of this is public."""

import weakref
from dataclasses import dataclass
from typing import Any, TypeVar

from ampstep.distributed.base import Ranks
from ampstep.errors import AmpStepError
from ampstep.gradients.step_state import StepState
from ampstep.weights.model_weights import ModelWeights
from ampstep.weights.parameters import ParameterSet

Method = TypeVar("Method")


def edits_no_weights(after_update: Method) -> Method:
    """Marks an `after_update` that edits no weights, which saves a search for edits. An override loses the mark."""
    vars(after_update)["edits_no_weights"] = True
    return after_update


@dataclass(eq=False)
class HookContext:
    """A hook's view of its step. It does not keep the step alive, so dropping the step frees its memory at once."""

    parameters: ParameterSet
    weights: ModelWeights
    ranks: Ranks
    state: StepState
    step: "weakref.ref[Any] | None"

    def check_owner(self, step: object, hook: str) -> None:
        """Raises if the hook, which can serve only one step, has since been given to another."""
        if self.step is None or self.step() is not step:
            raise AmpStepError(f"This {hook} has since been given to another step. Give each step its own.")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"step": self.step and self.step()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, step=None if state["step"] is None else weakref.ref(state["step"]))


class Attachable:
    """A hook that needs its step before the first call.

    The methods have special names, so that they neither join a hook's public interface nor clash with a subclass's.
    """

    def __check__(self, parameters: ParameterSet) -> None:
        """Refuses a step that the hook cannot serve. It must change nothing, since the constructor may yet fail."""

    def __attach__(self, context: HookContext) -> None:
        """Called once the step has been built."""

    def __moved__(self) -> None:
        """Called when the model has gone to another device, so that the hook's copies can follow it."""

    def __discarded__(self) -> None:
        """Called when a window was dropped by `discard()` or by an exception."""
