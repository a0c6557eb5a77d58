"""Each rank's numbers about a window, in a table that one all-reduce shows to every rank."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ampstep.core.window import Window
from ampstep.errors import AmpStepError
from ampstep.policies.loss_scale import Scale

REFERENCE, SHARE, WEIGHT, LIGHTEST, HEAVIEST, SCALE, UPDATES, OVERFLOWED, DRIFT, DRIFT_COUNT, LOSS, PENALTY = range(12)
COLUMNS = 12


def own_table(window: Window, scale: Scale, updates: int, rank: int, size: int, device: torch.device) -> Tensor:
    """Zeros but for this rank's row, so that a sum over ranks gathers the rows."""
    weights = (window.reference, window.share, window.weight, window.lightest, window.heaviest)
    table = torch.zeros(size, COLUMNS, dtype=torch.float64)
    row = (*weights, window.scale, updates, window.overflowed, *scale.drift())
    table[rank, :LOSS] = torch.tensor(row, dtype=torch.float64)
    table = table.to(device)
    if window.loss_sum is not None:
        table[rank, LOSS] = window.loss_sum[0]
    if window.penalty_overflow is not None:
        table[rank, PENALTY] = window.penalty_overflow
    return table


@dataclass(slots=True)
class Totals:
    """A window over all ranks. `share` is relative to the largest of their references."""

    share: float
    weight: float
    loss: float
    lightest: float
    heaviest: float
    ranks_alike: bool
    """All had the same weights, as far as the table shows."""
    overflowed: bool
    penalty_overflowed: bool


def settle(values: Sequence[float], scale: Scale) -> Totals:
    """Adds up a table that has been read, and brings the scales in line. Every rank computes the same."""
    columns = [values[column::COLUMNS] for column in range(COLUMNS)]
    for name, column in (("number of updates", UPDATES), ("loss scale", SCALE)):
        if len(set(columns[column])) > 1:
            raise AmpStepError(
                f"The ranks disagree on the {name}: {list(columns[column])}. Build the step with the same arguments "
                "on every rank, and load the same checkpoint on all."
            )
    scale.align(min(columns[DRIFT]), min(columns[DRIFT_COUNT]))
    largest = max(columns[REFERENCE])
    ratios = [reference / largest if largest else 0.0 for reference in columns[REFERENCE]]
    share = sum(ratio * each for ratio, each in zip(ratios, columns[SHARE], strict=True))
    loss = sum(ratio * each for ratio, each in zip(ratios, columns[LOSS], strict=True))
    return Totals(
        share=share,
        weight=sum(columns[WEIGHT]),
        loss=loss / share if share else math.nan,
        lightest=min(columns[LIGHTEST]),
        heaviest=max(columns[HEAVIEST]),
        ranks_alike=all(len(set(columns[column])) == 1 for column in (REFERENCE, WEIGHT, LIGHTEST)),
        overflowed=any(columns[OVERFLOWED]),
        penalty_overflowed=any(columns[PENALTY]),
    )
