"""When the step may be called. Its methods are not re-entrant, and they need the training weights in the model."""

from collections.abc import Iterator
from contextlib import contextmanager

from ampstep.core.window import Window
from ampstep.errors import AmpStepError


class StepState:
    """Holds the open window, and says whether a call may touch it now."""

    def __init__(self) -> None:
        self.window = Window()
        self.busy = False
        """A micro-batch or an update is under way."""
        self._blocker: str | None = None

    def window_is_open(self) -> bool:
        return self.window.pending > 0

    def check_not_busy(self, action: str, error: type[AmpStepError] = AmpStepError) -> None:
        if self.busy:
            raise error(
                f"{action} was called in the middle of a micro-batch or an update. Call it from after_update or "
                "on_skip, or set a flag and call it from the loop."
            )

    def check_free(self, action: str, error: type[AmpStepError] = AmpStepError) -> None:
        self.check_not_busy(action, error)
        if self._blocker is not None:
            raise error(f"{action} was called inside {self._blocker}. Leave that block first.")

    @contextmanager
    def blocked(self, blocker: str) -> Iterator[None]:
        outer, self._blocker = self._blocker, blocker
        try:
            yield
        finally:
            self._blocker = outer
