"""Each rank's numbers about a window, in a table that one all-reduce shows to every rank.

The device condenses the table into a summary, so the host's work does not grow with the number of ranks.
"""

import math
import weakref
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from ampstep.engines.selection import Engines
from ampstep.errors import AmpStepError
from ampstep.gradients.norms import ANY_NUMBER, FINITE, Bounds
from ampstep.gradients.window import Totals, Window
from ampstep.policies.loss_scale import Scale, to_fp32
from ampstep.policies.skipping import SkipPolicy
from ampstep.tensors.devices import widest_float
from ampstep.tensors.transfers import moved, upload_into
from ampstep.weights.parameters import ParameterSet
from ampstep.weights.step_weights import StepWeights

# These are the table's columns. The host knows all but the last two.
REFERENCE, WEIGHT, LIGHTEST, HEAVIEST, UNEVEN, SCALE, UPDATES, RATES, DRIFT, DRIFT_COUNT = range(10)
OVERFLOWED, NEW_LOW_BITS, CODE_AROUND_STEP, SHARE, LOSS, PENALTY, COLUMNS = range(10, 17)
# A summary has the total share, loss and weight, then each column's highest number, then each one's lowest.
_TOTALS = 3
SUMMARY_LENGTH = _TOTALS + 2 * COLUMNS

_MUST_AGREE = {
    UPDATES: ("number of updates", "Load the same checkpoint on every rank."),
    SCALE: ("loss scale", "Give every rank the same loss_scale, and load the same checkpoint on all."),
    RATES: (
        "learning rate, summed over the groups",
        "Give every rank the same lr and scheduler. A schedule that goes by the loader's length or by a metric needs "
        "the same number on all of them.",
    ),
}


class Weights(NamedTuple):
    """How the weights of a window's micro-batches compare."""

    alike: bool
    """Whether all ranks had the same weights, as far as the table shows."""
    even: bool
    """Whether every micro-batch of every rank had the same weight."""


class TotalsTable:
    """Writes this rank's row, and makes sense of the table once it has been reduced."""

    def __init__(
        self, parameters: ParameterSet, scale: Scale, skips: SkipPolicy, engines: Engines, weights: StepWeights
    ) -> None:
        self._weights = weakref.proxy(weights)  # They refer to the ranks, and a cycle would outlast the step.
        self._parameters, self._scale, self._skips, self._engines = parameters, scale, skips, engines

    def write(self, window: Window, rank: int, size: int, device: torch.device) -> Tensor:
        """The table with zeros in all but this rank's row, so that a sum over ranks gathers the rows."""
        is_uneven = window.lightest != window.heaviest or window.share != window.pending
        weights = window.reference, window.weight, window.lightest, window.heaviest, is_uneven
        progress = window.scale, self._skips.updates, self._rates(), *self._scale.drift()
        news = window.overflowed, self._weights.has_new_low_bits(), bool(self._engines.code_around_step())
        table = torch.zeros(size, COLUMNS, dtype=widest_float(device), device=device)
        row = table[rank]
        upload_into(row[:LOSS], torch.tensor([*weights, *progress, *news, window.share], dtype=row.dtype, device="cpu"))
        for column, value in ((LOSS, window.loss_sum), (PENALTY, window.penalty_overflow)):
            if value is not None:
                row[column].copy_(moved(value, device).reshape(()))
        return table

    def _rates(self) -> float:
        """The sum of the learning rates, rounded to ignore a last bit. A rate on a GPU is left out, to avoid a wait."""
        rates = [group.get("lr") for group in self._parameters.groups]
        known = (rate for rate in rates if isinstance(rate, Real) or (isinstance(rate, Tensor) and rate.is_cpu))
        return to_fp32(math.fsum(map(float, known)))

    @staticmethod
    def summary(table: Tensor) -> Tensor:
        """Condenses the reduced table. The total share and loss are relative to the largest reference weight."""
        highest = table.amax(0)
        # No scale is 0, so a row with scale 0 was never written, as in a dry run on torch's fake process group.
        lowest = (table + torch.where(table[:, SCALE : SCALE + 1] > 0, 0.0, math.inf)).amin(0)
        ratios = (table[:, REFERENCE : REFERENCE + 1] / highest[REFERENCE]).nan_to_num_(0.0)
        share_and_loss = (table[:, SHARE : LOSS + 1] * ratios).sum(0)
        return torch.cat([share_and_loss, table[:, WEIGHT : WEIGHT + 1].sum(0), highest, lowest])

    def ordinary(self, window: Window) -> list[Bounds]:
        """Bounds on the summary, within which the ranks agree, have some weight and a finite loss, and set no flag."""
        row = [ANY_NUMBER] * COLUMNS
        for column, own in ((SCALE, window.scale), (UPDATES, self._skips.updates), (RATES, self._rates())):
            row[column] = own, own
        row[OVERFLOWED] = row[NEW_LOW_BITS] = row[CODE_AROUND_STEP] = 0, 0
        return [(torch.finfo(torch.float32).tiny, math.inf), FINITE, ANY_NUMBER, *row, *row]

    def read(self, summary: Sequence[float]) -> tuple[Totals, Weights]:
        """Refuses ranks that disagree, and brings their scales in line."""
        share, loss, weight = summary[:_TOTALS]
        highest, lowest = summary[_TOTALS : _TOTALS + COLUMNS], summary[_TOTALS + COLUMNS :]
        for column, (name, fix) in _MUST_AGREE.items():
            if lowest[column] < highest[column]:
                raise AmpStepError(
                    f"The ranks disagree on the {name}: {[lowest[column], highest[column]]}. Nothing was updated. {fix}"
                )
        self._scale.align(lowest[DRIFT], lowest[DRIFT_COUNT])
        alike = all(lowest[column] == highest[column] for column in (REFERENCE, WEIGHT, LIGHTEST, HEAVIEST))
        flags = (bool(highest[column]) for column in (OVERFLOWED, PENALTY, NEW_LOW_BITS, CODE_AROUND_STEP))
        totals = Totals(share, weight, loss / share if share else math.nan, *flags)
        return totals, Weights(alike, alike and not highest[UNEVEN])
