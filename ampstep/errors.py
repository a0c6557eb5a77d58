"""The library's errors. A bad argument is a plain ValueError or TypeError."""

from collections.abc import Sequence


class AmpStepError(RuntimeError):
    """Base class of every error that ampstep raises, other than for a bad argument."""


class BackwardError(AmpStepError):
    """A backward pass was not where it belongs.

    An `on_backward` hook contradicted itself or another hook, `step.backward` was called outside one, or there was a
    gradient from a backward pass outside any step.
    """


class CheckpointError(AmpStepError):
    """A state cannot be saved now, or does not fit the step that it was given to. Nothing was changed."""


class NonFiniteError(AmpStepError):
    """Under `on_nonfinite="raise"`: a NaN or infinity that a dynamic loss scale cannot cure.

    The window was dropped. `parameters` names those whose gradients were not finite.
    """

    def __init__(self, message: str, parameters: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.parameters = tuple(parameters)


class StalledError(AmpStepError):
    """`max_consecutive_skips` windows in a row were skipped.

    `parameters` names those whose gradients were not finite in the last of them.
    """

    def __init__(self, message: str, parameters: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.parameters = tuple(parameters)


class TrainingCheckError(AmpStepError, AssertionError):
    """A check of the `AssertTrained` hook failed."""


class UnsupportedError(AmpStepError, ValueError):
    """An engine, an optimizer, apex or a wrapper cannot serve this set-up. The message names the cause and the fix."""


def list_names(names: Sequence[str], most: int = 8) -> str:
    """Names for a message, cut short when a whole model is affected."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
