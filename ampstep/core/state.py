"""The open window, and whether a call is under way. The step's methods are not re-entrant."""

from ampstep.core.window import Window
from ampstep.errors import AmpStepError


class StepState:
    """Holds the open window, and says whether a call may touch it now."""

    def __init__(self) -> None:
        self.window = Window()
        self.busy = False
        """A micro-batch or an update is under way."""

    def window_is_open(self) -> bool:
        return self.window.pending > 0

    def check_not_busy(self, action: str, error: type[AmpStepError] = AmpStepError) -> None:
        if self.busy:
            raise error(
                f"{action} was called in the middle of a micro-batch or an update. Call it from after_update or "
                "on_skip, or set a flag and call it from the loop."
            )
