"""Each rank's numbers about a window, in a table that one all-reduce shows to every rank."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ampstep.core.norms import ANY_NUMBER, FINITE, Bounds
from ampstep.core.transfers import moved, upload
from ampstep.core.window import Totals, Window
from ampstep.engines.choice import EngineChoice
from ampstep.errors import AmpStepError
from ampstep.policies.loss_scale import Scale
from ampstep.policies.skipping import SkipPolicy

REFERENCE, SHARE, WEIGHT, LIGHTEST, HEAVIEST, SCALE, UPDATES, OVERFLOWED, DRIFT, DRIFT_COUNT = range(10)
ENGINE_FAILED, LOSS, PENALTY, COLUMNS = range(10, 14)


class TotalsTable:
    """Writes this rank's row, and adds up all rows once the table has been reduced and read."""

    def __init__(self, scale: Scale, skips: SkipPolicy, engine: EngineChoice) -> None:
        self._scale, self._skips, self._engine = scale, skips, engine

    def write(self, window: Window, rank: int, size: int, device: torch.device) -> Tensor:
        """Zeros but for this rank's row, so that a sum over ranks gathers the rows."""
        weights = (window.reference, window.share, window.weight, window.lightest, window.heaviest)
        rows = [[0.0] * COLUMNS for _ in range(size)]
        progress = window.scale, self._skips.updates, window.overflowed, *self._scale.drift()
        rows[rank][:LOSS] = *weights, *progress, self._engine.failure is not None
        table = upload(rows, torch.float64, device)
        for column, value in ((LOSS, window.loss_sum), (PENALTY, window.penalty_overflow)):
            if value is not None:
                table[rank, column].copy_(moved(value, device).reshape(()))
        return table

    def ordinary(self, window: Window, size: int) -> list[Bounds]:
        """Bounds on the flattened table, within which the ranks agree, no engine has failed, and no loss is bad."""
        row, updates = [ANY_NUMBER] * COLUMNS, self._skips.updates
        row[SCALE], row[UPDATES], row[OVERFLOWED], row[LOSS] = (window.scale,) * 2, (updates, updates), (0, 0), FINITE
        row[ENGINE_FAILED] = 0, 0
        return row * size

    @staticmethod
    def share_on_device(table: Tensor) -> Tensor:
        """As `add_up` gives it, but NaN for 0."""
        references = table[:, REFERENCE]
        return (references / references.max()).mul_(table[:, SHARE]).sum()

    def add_up(self, values: Sequence[float]) -> tuple[Totals, bool]:
        """Brings the scales in line, and also returns whether all ranks had the same weights, as far as it shows.

        The share is relative to the largest of the ranks' references.
        """
        columns = [values[column::COLUMNS] for column in range(COLUMNS)]
        for name, column in (("number of updates", UPDATES), ("loss scale", SCALE)):
            if len(set(columns[column])) > 1:
                raise AmpStepError(
                    f"The ranks disagree on the {name}: {list(columns[column])}. Build the step with the same "
                    "arguments on every rank, and load the same checkpoint on all."
                )
        self._scale.align(min(columns[DRIFT]), min(columns[DRIFT_COUNT]))
        largest = max(columns[REFERENCE])
        ratios = [reference / largest if largest else 0.0 for reference in columns[REFERENCE]]
        share = sum(ratio * each for ratio, each in zip(ratios, columns[SHARE], strict=True))
        loss = sum(ratio * each for ratio, each in zip(ratios, columns[LOSS], strict=True))
        mean = loss / share if share else math.nan
        alike = all(len(set(columns[column])) == 1 for column in (REFERENCE, WEIGHT, LIGHTEST, HEAVIEST))
        flags = (any(columns[column]) for column in (OVERFLOWED, PENALTY, ENGINE_FAILED))
        return Totals(share, sum(columns[WEIGHT]), mean, *flags), alike
