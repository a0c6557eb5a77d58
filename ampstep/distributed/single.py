"""One process."""

import math

from ampstep.core.gradients import Gradients
from ampstep.core.norms import Measured, ScaledNorms, read
from ampstep.core.window import Totals, Window
from ampstep.distributed.base import Ranks


class SingleProcess(Ranks):
    """Has nothing to reduce: the window's sums are the gradient."""

    is_alone = True

    def reduce(self, window: Window) -> Gradients:
        return window.take(self._parameters.slots)

    def _read(self, window: Window, gradients: Gradients, measured: Measured) -> tuple[Gradients, ScaledNorms, Totals]:
        if window.loss_sum is None:
            return Gradients([], []), ScaledNorms([], []), Totals(0.0, 0.0, math.nan)
        flags = () if window.penalty_overflow is None else (window.penalty_overflow.reshape(1),)
        values = read(measured, *flags, window.loss_sum)
        loss = values.pop() / window.share
        totals = Totals(window.share, window.weight, loss, window.overflowed, bool(flags and values.pop()))
        return gradients, ScaledNorms.of(values, gradients), totals

    def _read_norms(self, gradients: Gradients, measured: Measured) -> ScaledNorms:
        return ScaledNorms.of(read(measured), gradients)

    def on_any(self, condition: bool) -> bool:
        return condition
