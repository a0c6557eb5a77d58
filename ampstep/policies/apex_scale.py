"""The loss scale under `apex.amp`, which keeps its own."""

import copy
from typing import Any

from ampstep.compat import apex
from ampstep.policies.loss_scale import Scale
from ampstep.tensors.precision import HALF_DTYPES
from ampstep.weights.parameters import ParameterSet

_SCALER = "loss_scaler0"  # A default `scale_loss` uses this one of apex's scalers.
_MIN_SCALE = 1.0


class ApexScale(Scale):
    """apex's own loss scale. apex moves it at each micro-batch, and this undoes the moves that should not count."""

    in_gradients = False

    def __init__(self, parameters: ParameterSet) -> None:
        super().__init__()
        self._at_opening: dict[str, Any] | None = None
        # O0 is the one level with neither fp16 weights nor a scale.
        self.in_use = self.value != 1 or any(slot.in_model.dtype in HALF_DTYPES for slot in parameters.slots)

    @property
    def value(self) -> float:
        return float(apex.amp().state_dict()[_SCALER]["loss_scale"])

    def open_window(self) -> float:
        if self._at_opening is None:
            self._at_opening = copy.deepcopy(apex.amp().state_dict()[_SCALER])
        return self.value

    def record_update(self) -> None:
        self._at_opening = None

    def record_overflow(self, used: float) -> bool:
        self._at_opening = None
        self.in_use = True
        # apex has no floor of its own, and would halve the scale down to 0.
        if self.value < min(used, _MIN_SCALE):
            self.align(min(used, _MIN_SCALE), 0)
        return self.value < used

    def forget_window(self) -> None:
        if self._at_opening is not None:
            self.align(self._at_opening["loss_scale"], self._at_opening["unskipped"])
            self._at_opening = None

    def drift(self) -> tuple[float, float]:
        return self.value, apex.amp().state_dict()[_SCALER]["unskipped"]

    def align(self, value: float, good_updates: float) -> None:
        state = apex.amp().state_dict()
        state[_SCALER] = {"loss_scale": value, "unskipped": int(good_updates)}
        apex.amp().load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        value, good_updates = self.drift()
        return {"value": value, "good_updates": good_updates, "overflows": 0, "apex": copy.copy(self._at_opening)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.align(state["value"], state["good_updates"])
        self._at_opening = copy.copy(state.get("apex"))
