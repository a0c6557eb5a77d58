"""One process. This is also the interface that the classes for several ranks fill in."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from ampstep.core.gradients import Gradients, measurable
from ampstep.core.norms import Measurement, NormMeter, Norms, raw_norms, read
from ampstep.core.parameters import ParameterSet, Slot
from ampstep.core.precision import at_least_fp32
from ampstep.core.window import Window

_NOTHING = nullcontext()


class SingleProcess:
    rank, size, is_alone = 0, 1, True
    never_skips_backward = False
    """Other ranks wait for this one inside the backward pass, so it runs even for weight 0."""
    device_type: str | None = None
    """Where the forward pass runs, if that can differ from where the parameters are."""

    def __init__(self, parameters: ParameterSet) -> None:
        self._parameters = parameters

    def check(self) -> None:
        """Refuses what the user has changed on a wrapper since the last call, if it cannot be right."""

    def reference(self, weight: float, window: Window) -> float:
        """What this micro-batch's weight is divided by."""
        return max(window.reference, weight)

    def during_backward(
        self, window: Window, weight: float, closes: bool, one_pass: bool
    ) -> AbstractContextManager[None]:
        """Surrounds a micro-batch's backward passes. `one_pass`: no hook can add a second."""
        return _NOTHING

    def measurement(self, window: Window, meter: NormMeter) -> Measurement:
        """Empties the window, reduces across ranks, and measures, with one read from the device."""
        gradients = window.take(self._parameters.slots)
        if window.loss_sum is None:
            return Measurement(gradients, Norms([], [], 0.0), math.nan, 0.0)
        gradients.unscale = 1 / (window.scale * window.share)
        flags = () if window.penalty_overflow is None else (window.penalty_overflow.reshape(1),)
        values = read(meter(gradients), *flags, window.loss_sum)
        loss = values.pop() / window.share
        penalty_overflowed = bool(flags and values.pop())
        norms = norms_from(values, gradients, meter)
        return Measurement(gradients, norms, loss, window.weight, window.overflowed, penalty_overflowed)

    def norms(self, gradients: Gradients, meter: NormMeter) -> Norms:
        """Measures gradients that were reduced already, after user code has had them."""
        return norms_from(read(meter(gradients)), gradients, meter)

    def gradient_so_far(self, window: Window, slot: Slot) -> Tensor | None:
        total, share = window.sums.get(slot), self._share_so_far(window, slot)
        if total is None or share == 0:
            return None
        total = measurable(total)
        return slot.distributed(total.to(at_least_fp32(total.dtype)) / (window.scale * share))

    def _share_so_far(self, window: Window, slot: Slot) -> float:
        return window.share

    def on_any(self, condition: bool) -> bool:
        """Whether `condition` holds on some rank."""
        return condition

    def before_weights_change(self) -> None:
        pass

    def after_window(self) -> None:
        pass

    def forget_window(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """`state` may come from another kind of wrapper."""


def norms_from(measured: list[float], gradients: Gradients, meter: NormMeter) -> Norms:
    count = len(gradients.slots)
    return Norms.of(raw_norms(measured[:count], gradients), measured[count:], meter.order, gradients.unscale)
