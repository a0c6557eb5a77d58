"""What the ready-made hooks get beyond `Hook`. Users' hooks have only that, so none of this is public."""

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
    """Spares this hook and the next a pass over the weights in search of edits. An override does not inherit it."""
    vars(after_update)["edits_no_weights"] = True
    return after_update


@dataclass(eq=False)
class HookContext:
    """A hook's view of its step. It does not keep the step alive, so dropping that frees the memory at once."""

    parameters: ParameterSet
    weights: ModelWeights
    ranks: Ranks
    state: StepState
    step: "weakref.ref[Any] | None"

    def check_owner(self, step: object, hook: str) -> None:
        """For a hook that can serve only one step."""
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
        """Refuses a step that it cannot serve, and changes nothing: the constructor may yet fail."""

    def __attach__(self, context: HookContext) -> None:
        """The step has been built."""

    def __moved__(self) -> None:
        """The model has gone to another device, and the hook's copies are to follow it now."""

    def __discarded__(self) -> None:
        """A window was dropped by `discard()` or by an exception."""
