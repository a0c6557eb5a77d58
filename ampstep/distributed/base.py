"""The interface between the step and the ranks that it runs on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ampstep.engines.choice import Largest
from ampstep.gradients.arrival import EarlyBuckets
from ampstep.gradients.closed_window import Gradients, measurable
from ampstep.gradients.norms import Forecast, Measurement, NormMeter, Norms, ScaledNorms
from ampstep.gradients.window import Totals, Window
from ampstep.tensors.precision import at_least_fp32
from ampstep.tensors.transfers import Measured
from ampstep.weights.parameters import ParameterSet, Slot

_NOTHING = nullcontext()


@dataclass(slots=True)
class BackwardPlan:
    """How one micro-batch's backward pass is to run on this rank."""

    weight: float
    reference: float
    """What the weight is divided by."""
    runs: bool
    """With weight 0 it runs only if other ranks wait for this one inside it."""
    loss: Tensor | None
    counts: bool = True
    """False if the ranks have found that none of them has any weight."""


class Ranks(ABC):
    """Turns each rank's window into one gradient, one norm and one loss. The other methods do nothing by default."""

    rank, size = 0, 1
    device_type: str | None = None
    """Where the forward pass runs, if that can differ from where the parameters are."""

    def __init__(self, parameters: ParameterSet, meter: NormMeter) -> None:
        self._parameters, self._meter = parameters, meter

    @property
    def slots(self) -> list[Slot]:
        """In the order in which the gradients of a closed window come."""
        return self._parameters.slots

    # Before the first micro-batch.

    def settings(self) -> dict[str, object]:
        """Those of the wrapper that must be the same on all ranks, by name."""
        return {}

    def outsiders(self) -> list[Slot]:
        """The slots whose parameters are not in the wrapped model."""
        return []

    def check_outsiders(self) -> None:
        """A collective, if some of them are new."""

    # Closing a window: `reduce`, `numbers_to_read`, perhaps `forecast`, and after the read `interpret`.

    @abstractmethod
    def reduce(self, window: Window) -> Gradients:
        """Empties the window, and sums its gradients over the ranks."""

    @abstractmethod
    def numbers_to_read(self, window: Window, gradients: Gradients) -> Sequence[Measured]:
        """Queues the first pass, and returns all that the decision needs. It does not wait for the device."""

    @abstractmethod
    def forecast(self, window: Window, gradients: Gradients, numbers: Sequence[Tensor]) -> Forecast | None:
        """`None` if the host must see the numbers before anything is applied."""

    def interpret(self, window: Window, gradients: Gradients, values: list[float]) -> Measurement:
        gradients, norms, totals = self._interpret(window, gradients, values)
        gradients.unscale = window.unscale(totals.share)
        return Measurement(gradients, self._meter.unscaled(norms, gradients.unscale), totals)

    @abstractmethod
    def _interpret(
        self, window: Window, gradients: Gradients, values: list[float]
    ) -> tuple[Gradients, ScaledNorms, Totals]:
        """The gradients that some rank has used, their norms, and the window's numbers."""

    def norms(self, gradients: Gradients) -> Norms:
        """Measures gradients that were reduced already, after user code has had them."""
        return self._meter.unscaled(self._read_norms(gradients, self._meter.measure(gradients)), gradients.unscale)

    @abstractmethod
    def _read_norms(self, gradients: Gradients, measured: Measured) -> ScaledNorms: ...

    @abstractmethod
    def on_any(self, condition: bool) -> bool:
        """Whether `condition` holds on some rank."""

    @property
    def largest(self) -> Largest | None:
        """A collective for the rare things that the ranks settle while a window closes. `None` on one process."""
        return None

    # While it is open.

    def check(self) -> None:
        """Refuses what the user has changed on a wrapper since the last call, if it cannot be right."""

    def plan_backward(self, window: Window, loss: Tensor | None, weight: float) -> BackwardPlan:
        """Comes before the micro-batch changes anything. `loss` is `None` if the backward pass is the user's."""
        return BackwardPlan(weight, max(window.reference, weight), weight > 0, loss)

    def during_backward(
        self, window: Window, plan: BackwardPlan, closes: bool, one_pass: bool
    ) -> AbstractContextManager[EarlyBuckets | None]:
        """A block around a micro-batch's backward passes. It gives the buckets that may be sent during them, if any.

        `one_pass` is true if no user code can add a second pass.
        """
        return _NOTHING

    def settle(self, window: Window) -> None:
        """Brings into the window's sums whatever a wrapper has put off reducing. It is a collective."""

    def gradient_so_far(self, window: Window, slot: Slot) -> Tensor | None:
        self.settle(window)
        total, share = window.sums.get(slot), self._share_so_far(window, slot)
        if total is None or share == 0:
            return None
        total = measurable(total)
        return slot.distributed(total.to(at_least_fp32(total.dtype)) * window.unscale(share))

    def _share_so_far(self, window: Window, slot: Slot) -> float:
        return window.share

    # Around it.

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
