"""What DDP and sharded models have in common."""

import math
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ampstep.core.gradients import Gradients
from ampstep.core.log import Log
from ampstep.core.norms import Measured, NormMeter, ScaledNorms, as_tensor
from ampstep.core.parameters import ParameterSet, Slot
from ampstep.core.window import Totals, Window
from ampstep.distributed.base import Ranks
from ampstep.distributed.totals import Spread, TotalsTable

# In fp16, weights this far from the reference cost gradients their range.
_SAFE_RATIO = 2.0**8


class MultiRank(Ranks):
    """The ranks of one process group, which share their numbers through a `TotalsTable`."""

    def __init__(
        self,
        parameters: ParameterSet,
        meter: NormMeter,
        table: TotalsTable,
        log: Log,
        *,
        computes_in_fp16: bool,
        group: Any,
        device: torch.device,
    ) -> None:
        super().__init__(parameters, meter)
        self._table, self._log, self._computes_in_fp16 = table, log, computes_in_fp16
        self._group, self._device = group, device
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._last_heaviest, self._weights_were_equal = 0.0, False

    def __reduce__(self) -> NoReturn:
        raise TypeError("A step on several ranks cannot be copied or pickled. Save its state_dict() instead.")

    def reference(self, weight: float, window: Window) -> float:
        """Gradients that mix across ranks during the backward pass must all be relative to the same weight.

        The last window's largest serves, at no cost. Where there is none yet, or where weights vary and fp16 has no
        range to spare, the ranks agree on it for each micro-batch.
        """
        if not self.never_skips_backward:
            return super().reference(weight, window)
        if self._last_heaviest and (self._weights_were_equal or not self._computes_in_fp16):
            return self._last_heaviest
        return max(window.reference, self._all_reduce([weight], dist.ReduceOp.MAX)[0])

    def _own_table(self, window: Window) -> Tensor:
        return self._table.write(window, self.rank, self.size, self._device)

    def _add_up(self, table: list[float], window: Window) -> tuple[Totals, Spread]:
        totals, spread = self._table.add_up(table)
        if self.never_skips_backward and (heaviest := spread.heaviest):
            if self._computes_in_fp16 and not 1 / _SAFE_RATIO < heaviest / window.reference < _SAFE_RATIO:
                self._log.warn_once(
                    "weight jump",
                    f"Weights went from a steady {window.reference:g} to {heaviest:g}. With fp16 on a sharded "
                    "model, that one window ran as if the loss scale had changed by as much.",
                )
            self._weights_were_equal = spread.lightest == heaviest and self._last_heaviest in (0, heaviest)
            self._last_heaviest = heaviest
        return totals, spread

    def _all_reduce(self, values: list[float], operation: Any = dist.ReduceOp.SUM) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device=self._device)
        dist.all_reduce(tensor, operation, self._group)
        return tensor.tolist()

    def on_any(self, condition: bool) -> bool:
        return self._all_reduce([condition])[0] > 0

    def _copies(self, slot: Slot) -> int:
        """On how many ranks each element of the gradient lies."""
        return self.size

    def _read_norms(self, gradients: Gradients, measured: Measured) -> ScaledNorms:
        # Also under DDP: if a hook makes a NaN on one rank, all must skip.
        contribution = self._contribution(gradients, measured)
        dist.all_reduce(contribution, group=self._group)
        return self._norms_from(contribution.tolist(), gradients)

    def _contribution(self, gradients: Gradients, measured: Measured) -> Tensor:
        """This rank's part of the measurement, with a place for every slot, such that ranks add up."""
        slots, count = self._parameters.slots, len(gradients.slots)
        measured = as_tensor(measured, self._device)
        position = {slot: index for index, slot in enumerate(slots)}
        facts = [[position[slot], slot.group, self._copies(slot)] for slot in gradients.slots]
        places, groups, copies = torch.tensor(facts, dtype=torch.int64).reshape(-1, 3).to(self._device).unbind(1)
        parts = [measured.new_zeros(len(slots)).index_copy_(0, places, measured[:count] / copies)]
        if self._meter.order == math.inf:
            # Maxima do not add, so each rank has a row of its own. Clipping needs them only per group.
            peaks = measured.new_zeros(self.size, len(self._parameters.groups))
            peaks[self.rank].scatter_reduce_(0, groups, measured[count:], "amax")
            parts.append(peaks.reshape(-1))
        elif self._meter.order is not None:
            parts.append(measured.new_zeros(len(slots)).index_copy_(0, places, measured[count:] / copies))
        return torch.cat(parts)

    def _norms_from(self, summed: list[float], gradients: Gradients) -> ScaledNorms:
        slots, groups = self._parameters.slots, len(self._parameters.groups)
        position = {slot: index for index, slot in enumerate(slots)}
        squares, rest = [summed[position[slot]] for slot in gradients.slots], summed[len(slots) :]
        if self._meter.order == math.inf:
            peaks = [max(rest[group::groups]) for group in range(groups)]
            statistics = [peaks[slot.group] for slot in gradients.slots]
        else:
            statistics = [rest[position[slot]] for slot in gradients.slots] if rest else []
        suspects = [slot for slot, square in zip(gradients.slots, squares, strict=True) if square == math.inf]

        def combine(sums: list[float]) -> list[float]:
            return self._all_reduce([total / self._copies(slot) for total, slot in zip(sums, suspects, strict=True)])

        return ScaledNorms.of(squares + statistics, gradients, combine)

    def state_dict(self) -> dict[str, Any]:
        return {"last_heaviest": self._last_heaviest, "weights_were_equal": self._weights_were_equal}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last_heaviest = state.get("last_heaviest", 0.0)
        self._weights_were_equal = state.get("weights_were_equal", False)
