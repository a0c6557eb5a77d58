"""The ranks of a run that has only one process."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from ampstep.distributed.base import Ranks
from ampstep.errors import UnsupportedError
from ampstep.gradients.closed_window import Gradients
from ampstep.gradients.norms import ANY_NUMBER, FINITE, Forecast, NormMeter, ScaledNorms
from ampstep.gradients.window import Totals, Window
from ampstep.tensors.transfers import Measured, read
from ampstep.weights.parameters import ParameterSet


class SingleProcess(Ranks):
    """One process has nothing to reduce, so the window's sums are the gradient."""

    def __init__(
        self, parameters: ParameterSet, meter: NormMeter, wrappers_around: Callable[[list[Tensor]], Sequence[object]]
    ) -> None:
        super().__init__(parameters, meter)
        self._wrappers_around: Callable[[list[Tensor]], Sequence[object]] | None = wrappers_around

    def check(self) -> None:
        if self._wrappers_around is not None and self._wrappers_around(self._parameters.sources):
            raise UnsupportedError(
                "The model was wrapped for several ranks after the step was built, so the ranks would weight, clip and "
                "skip each in their own way. Build the step after wrapping the model."
            )
        self._wrappers_around = None

    def reduce(self, window: Window) -> Gradients:
        return window.take(self._parameters.slots, may_be_borrowed=True)

    def numbers_to_read(self, window: Window, gradients: Gradients) -> Sequence[Measured]:
        if window.loss_sum is None:
            return [[]]
        flags = () if window.penalty_overflow is None else (window.penalty_overflow.reshape(1),)
        return self._meter.measure(gradients), *flags, window.loss_sum

    def forecast(self, window: Window, gradients: Gradients, numbers: Sequence[Tensor]) -> Forecast:
        gradients.unscale = window.unscale(window.share)
        return Forecast(numbers, gradients.slots, [*[ANY_NUMBER] * (len(numbers) - 2), FINITE], gradients)

    def _interpret(
        self, window: Window, gradients: Gradients, values: list[float]
    ) -> tuple[Gradients, ScaledNorms, Totals]:
        if window.loss_sum is None:
            return Gradients([], []), ScaledNorms([], []), Totals(0.0, 0.0, math.nan)
        loss = values.pop() / window.share
        penalty_overflowed = window.penalty_overflow is not None and bool(values.pop())
        totals = Totals(window.share, window.weight, loss, window.overflowed, penalty_overflowed)
        return gradients, ScaledNorms.of(values, gradients), totals

    def _read_norms(self, gradients: Gradients, measured: Measured) -> ScaledNorms:
        return ScaledNorms.of(read(measured), gradients)

    def on_any(self, condition: bool) -> bool:
        return condition
