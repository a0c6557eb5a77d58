"""The step inside Trainer, which takes over from that of the last `train()` and loads the best model's masters."""

from collections.abc import Mapping
from typing import Any

from ampstep.checkpoint.masters import MasterSection
from ampstep.compat.inference import outside_inference_mode
from ampstep.integrations.driven_step import DrivenStep


class TrainerStep(DrivenStep):
    """A step with further methods, which are for Trainer and are not public."""

    def take_scale_from(self, other: "TrainerStep") -> None:
        if (state := other.scale_state()) is not None:
            self._inner.scale.load_state_dict(state)

    def scale_state(self) -> dict[str, Any] | None:
        return self._inner.scale.state_dict()

    def set_counts(self, updates: int, skips: int) -> None:
        self._inner.skips.updates, self._inner.skips.skips = updates, skips

    @outside_inference_mode
    def load_masters(self, state: Mapping[str, Any]) -> None:
        """Takes only the masters from `state`. The model must have been loaded."""
        self._inner.parameters.refresh()
        self._inner.checkpointer.load_only(MasterSection, state)
        self._inner.weights.begin_update()  # No update follows, so this must warn of weights that are not those saved.
