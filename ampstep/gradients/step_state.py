"""The state that a step keeps from one call to the next about its open window."""

from ampstep._validation import whole_number
from ampstep.errors import AmpStepError
from ampstep.gradients.window import Window


class StepState:
    """The open window, how long it may become, and whether a call is under way. The step is not re-entrant."""

    def __init__(self, accumulation_steps: int | None, reevaluates: bool) -> None:
        self.reevaluates = reevaluates
        """Whether the optimizer calls the closure itself. A window is then always one micro-batch."""
        self.accumulation_steps = self.checked_length(accumulation_steps)
        self.window = Window()
        self.busy = False
        """Whether a micro-batch or an update is under way."""

    def checked_length(self, steps: int | None) -> int | None:
        steps = None if steps is None else whole_number("accumulation_steps", steps)
        if self.reevaluates and steps != 1:
            raise ValueError(
                f"accumulation_steps={steps} cannot work with an optimizer that re-evaluates the loss. Use "
                "accumulation_steps=1, and sum the micro-batches inside the closure."
            )
        return steps

    @property
    def next_closes(self) -> bool:
        return self.accumulation_steps is not None and self.window.pending + 1 >= self.accumulation_steps

    def check_not_busy(self, action: str, error: type[AmpStepError] = AmpStepError) -> None:
        if self.busy:
            raise error(
                f"{action} was called in the middle of a micro-batch or an update. Call it from after_update or "
                "on_skip, or set a flag and call it from the loop."
            )
