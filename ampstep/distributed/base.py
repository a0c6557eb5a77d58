"""The interface between the step and the ranks that it runs on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ampstep._log import Log
from ampstep.distributed.totals import TotalsTable
from ampstep.engines.choice import Largest
from ampstep.gradients.arrival import EarlyBuckets
from ampstep.gradients.closed_window import Gradients, measurable
from ampstep.gradients.norms import Forecast, Measurement, NormMeter, Norms, ScaledNorms
from ampstep.gradients.window import Totals, Window
from ampstep.storage.sums import decoded
from ampstep.tensors.precision import at_least_fp32
from ampstep.tensors.transfers import Measured
from ampstep.weights.parameters import ParameterSet, Slot

_NOTHING = nullcontext()


class Common(NamedTuple):
    """What every kind of wrapper needs of the step."""

    parameters: ParameterSet
    meter: NormMeter
    table: TotalsTable
    log: Log


@dataclass(slots=True)
class BackwardPlan:
    """How one micro-batch's backward pass is to run on this rank."""

    weight: float
    reference: float
    """The weight that this one is divided by, so that large weights cause no overflow."""
    runs: bool
    """Whether the backward pass runs. With weight 0 it does only if other ranks wait for this one inside it."""
    loss: Tensor | None
    counts: bool = True
    """Whether the micro-batch counts. It does not if the ranks have found that all of them have weight 0."""


class Ranks(ABC):
    """Turns each rank's window into one gradient, one norm and one loss. The other methods do nothing by default."""

    rank, size = 0, 1
    device_type: str | None = None
    """The type of device that the forward pass runs on, if the parameters may be kept on another."""

    def __init__(self, parameters: ParameterSet, meter: NormMeter) -> None:
        self._parameters, self._meter = parameters, meter

    @property
    def slots(self) -> list[Slot]:
        """All slots, in the order in which a closed window lists their gradients."""
        return self._parameters.slots

    def peak_in_backward(self, arriving: int, waiting: int, tied: set[Tensor]) -> int:
        """The bytes that a backward pass needs beyond what is stored, for `print(step)`.

        Gradients of `arriving` bytes are summed at a time, and those of `waiting` bytes when the pass has ended.
        """
        return arriving + waiting

    # These methods are called before the first micro-batch.

    def settings(self) -> dict[str, object]:
        """The wrapper's settings that must be the same on all ranks, by name."""
        return {}

    def outsiders(self) -> list[Slot]:
        """The slots whose parameters are not in the wrapped model."""
        return []

    def check_outsiders(self) -> None:
        """Checks that parameters outside the wrapped model are equal on all ranks. It is a collective if any is new."""

    # A window is closed by `reduce`, `numbers_to_read`, perhaps `forecast`, and after the read by `interpret`.

    @abstractmethod
    def reduce(self, window: Window) -> Gradients:
        """Empties the window, and sums its gradients over the ranks."""

    @abstractmethod
    def numbers_to_read(self, window: Window, gradients: Gradients) -> Sequence[Measured]:
        """Queues the measuring pass, and returns the numbers for the decision. It does not wait for the device."""

    @abstractmethod
    def forecast(self, window: Window, gradients: Gradients, numbers: Sequence[Tensor]) -> Forecast | None:
        """The bounds within which a device may apply the update by itself, or `None` if the host must decide."""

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
        """A collective that takes maxima over the ranks, for rare agreements in an update. One process has none."""
        return None

    # These methods are called while a window is open.

    def check(self) -> None:
        """Raises if the user has changed something on a wrapper since the last call that the step cannot handle."""

    def plan_backward(self, window: Window, loss: Tensor | None, weight: float) -> BackwardPlan:
        """Plans a micro-batch before it changes anything. `loss` is `None` if the backward pass is the user's."""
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
        total = decoded(measurable(total))
        return slot.distributed(total.to(at_least_fp32(total.dtype)) * window.unscale(share))

    def _share_so_far(self, window: Window, slot: Slot) -> float:
        return window.share

    # These methods are called as a window ends, and for checkpoints.

    def before_weights_change(self) -> None:
        pass

    def align_masters(self) -> None:
        """Gives all replicas of each weight the same low bits. It is a collective."""

    def after_window(self) -> None:
        pass

    def forget_window(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Loads what `state_dict` returned, perhaps under another kind of wrapper."""
