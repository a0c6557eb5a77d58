"""The loss scale, as a state machine that knows nothing of optimizers."""

import ctypes
import math
from dataclasses import dataclass, replace
from typing import Any

from torch.amp.grad_scaler import GradScaler

from ampstep._validation import positive_number, whole_number
from ampstep.compat import torch_internals


@dataclass(frozen=True)
class LossScale:
    """Settings of a dynamic loss scale. Its state lives in the step, so one object can configure many.

    The scale is multiplied by `growth_factor` after `growth_interval` updates in a row, and by `backoff_factor` at
    each overflow from the `hysteresis`-th in a row on. It never moves beyond `min_scale` or `max_scale`. Between those
    bounds and with `hysteresis=1` it moves exactly as `torch.amp.GradScaler` does.
    """

    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    hysteresis: int = 1
    min_scale: float = 1.0
    max_scale: float = 2.0**32

    def __post_init__(self) -> None:
        _fp32_scale("init_scale", self.init_scale)
        _fp32_scale("min_scale", self.min_scale)
        whole_number("growth_interval", self.growth_interval)
        whole_number("hysteresis", self.hysteresis)
        if positive_number("growth_factor", self.growth_factor) <= 1:
            raise ValueError(f"growth_factor must be above 1, got {self.growth_factor}.")
        if positive_number("backoff_factor", self.backoff_factor) >= 1:
            raise ValueError(f"backoff_factor must be below 1, got {self.backoff_factor}.")
        if positive_number("max_scale", self.max_scale, allow_inf=True) < self.min_scale:
            raise ValueError(f"max_scale ({self.max_scale}) must not be below min_scale ({self.min_scale}).")


class Scale:
    """A scale that never moves; with `value=None`, no scale at all."""

    in_gradients = True
    """Whether the step applies the scale itself."""

    def __init__(self, value: float | None = None) -> None:
        self.in_use = value is not None
        self._value = 1.0 if value is None else value

    @property
    def value(self) -> float:
        return self._value

    def describe(self) -> str:
        """A text that says how the scale moves, for the ranks to compare. They compare its value in every window."""
        return "a scale that the step does not move" if self.in_use else "no scale"

    def open_window(self) -> float:
        """The scale of the window that starts now. It holds for the whole window."""
        return self.value

    def record_update(self) -> None:
        pass

    def record_overflow(self, used: float) -> bool:
        """Notes that a window under the scale `used` overflowed. Returns whether a lower scale can still cure that."""
        return False

    def forget_window(self) -> None:
        """Notes that the window ended in a way that says nothing about the scale."""

    def drift(self) -> tuple[float, float]:
        """State that moves on each rank by itself. Every rank gets the lowest of each number through `align`."""
        return 0.0, 0.0

    def align(self, value: float, good_updates: float) -> None:
        pass

    def state_dict(self) -> dict[str, Any] | None:
        return None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class DynamicScale(Scale):
    def __init__(self, settings: LossScale) -> None:
        super().__init__(to_fp32(settings.init_scale))
        self._settings = settings
        self._good_updates = 0
        self._overflows = 0

    def describe(self) -> str:
        # `init_scale` is left out, since it has no more effect once there is a current value.
        rules = ", ".join(f"{name}={value:g}" for name, value in vars(self._settings).items() if name != "init_scale")
        return f"a dynamic scale with {rules}, after {self._good_updates} good updates and {self._overflows} overflows"

    def record_update(self) -> None:
        self._overflows = 0
        self._good_updates += 1
        if self._good_updates >= self._settings.growth_interval:
            self._good_updates = 0
            grown = to_fp32(min(self._value * self._settings.growth_factor, self._settings.max_scale))
            if self._value < grown < math.inf:
                self._value = grown

    def record_overflow(self, used: float) -> bool:
        self._good_updates = 0
        self._overflows += 1
        lowered = to_fp32(max(used * self._settings.backoff_factor, self._settings.min_scale))
        if self._overflows >= self._settings.hysteresis:
            # Another step on the same GradScaler may have lowered it since this window opened.
            self._value = min(self._value, lowered)
        return lowered < used

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "good_updates": self._good_updates, "overflows": self._overflows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._value, self._good_updates, self._overflows = state["value"], state["good_updates"], state["overflows"]


class MirroredScale(DynamicScale):
    """A dynamic scale that is kept in the user's GradScaler, which may be loaded, edited or shared at any time."""

    def __init__(self, scaler: GradScaler) -> None:
        super().__init__(LossScale())
        self._scaler = scaler
        self._seen: tuple[object, ...] = ()
        self._pull()

    @property
    def value(self) -> float:
        self._pull()
        return self._value

    def describe(self) -> str:
        self._pull()
        return super().describe()

    def record_update(self) -> None:
        self._pull()
        super().record_update()
        self._push()

    def record_overflow(self, used: float) -> bool:
        self._pull()
        curable = super().record_overflow(used)
        self._push()
        return curable

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pull()
        super().load_state_dict(state)
        self._push()

    def _pull(self) -> None:
        fingerprint = torch_internals.scaler_fingerprint(self._scaler)
        if fingerprint != self._seen:
            state = self._scaler.state_dict()
            self._value = _fp32_scale("The GradScaler's scale", state["scale"])
            self._good_updates = state["_growth_tracker"]
            self._settings = replace(self._settings, **{key: state[key] for key in _SCALER_SETTINGS})
            self._seen = fingerprint

    def _push(self) -> None:
        # `scaler.update(new_scale)` would lose the growth tracker.
        settings = {key: getattr(self._settings, key) for key in _SCALER_SETTINGS}
        self._scaler.load_state_dict({**settings, "scale": self._value, "_growth_tracker": self._good_updates})
        self._seen = torch_internals.scaler_fingerprint(self._scaler)


_SCALER_SETTINGS = ("growth_factor", "backoff_factor", "growth_interval")


class LoopsScale(Scale):
    """The loop's own GradScaler, if it has one. That lowers its scale after an overflow, so one is routine."""

    def record_overflow(self, used: float) -> bool:
        return True


def make_scale(loss_scale: float | LossScale | GradScaler | None, *, computes_in_fp16: bool) -> Scale:
    if loss_scale is None:
        return DynamicScale(LossScale()) if computes_in_fp16 else Scale()
    if isinstance(loss_scale, LossScale):
        return DynamicScale(loss_scale)
    if isinstance(loss_scale, GradScaler):
        return MirroredScale(loss_scale) if loss_scale.is_enabled() else Scale()
    try:
        return Scale(_fp32_scale("loss_scale", loss_scale))
    except TypeError:
        raise TypeError(
            f"loss_scale must be None, a number, a LossScale or a torch.amp.GradScaler, got {loss_scale!r}."
        ) from None


def to_fp32(value: float) -> float:
    """Rounds as GradScaler's fp32 tensor does. A value that is too large becomes infinite."""
    return ctypes.c_float(value).value


def _fp32_scale(name: str, value: object) -> float:
    rounded = to_fp32(positive_number(name, value))
    if not 0 < rounded < math.inf:
        raise ValueError(f"{name} must fit in fp32, got {value!r}.")
    return rounded
