"""What DDP and sharded models have in common."""

import math
import zlib
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ampstep.distributed import collectives, host, replicas
from ampstep.distributed.base import Common, Ranks
from ampstep.distributed.comparison import is_same_everywhere
from ampstep.distributed.reference import SharedReference
from ampstep.distributed.totals import Weights
from ampstep.engines.choice import Largest
from ampstep.errors import UnsupportedError, list_names
from ampstep.gradients.closed_window import Gradients
from ampstep.gradients.norms import Bounds, ScaledNorms, as_tensor
from ampstep.gradients.window import Totals, Window
from ampstep.tensors.transfers import Measured, sendable, upload
from ampstep.weights import low_bits
from ampstep.weights.parameters import Slot


class MultiRank(Ranks):
    """The ranks of one process group, which share their numbers through a `TotalsTable`."""

    def __init__(self, common: Common, group: Any, device: torch.device) -> None:
        super().__init__(common.parameters, common.meter)
        self._table, self._log = common.table, common.log
        self._group, self._device = group, device
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._reference = SharedReference(group, device)
        self._outsiders: list[Slot] = []
        self._outsiders_of: int | None = None
        self._compared: set[Slot] = set()
        self._facts: tuple[list[tuple[int, int, int]], tuple[Tensor, ...]] | None = None
        self._last_used: set[Slot] = set()
        """The slots that some rank gave a gradient in the last window. The next window is expected to use the same."""

    @property
    def slots(self) -> list[Slot]:
        # Sums over tensors depend on their order in the last bits, and flags are matched by their place.
        return self._parameters.in_model_order

    @cached_property
    def largest(self) -> Largest:
        # This is too rare to be worth a gloo group, which a cluster that has only ever used NCCL may fail to make.
        return partial(host.largest, group=self._group, device=self._device, may_make_group=False)

    @abstractmethod
    def _inside(self) -> set[Tensor]:
        """The wrapped model's parameters."""

    def outsiders(self) -> list[Slot]:
        if self._outsiders_of != self._parameters.generation:
            wrapped = self._inside()
            self._outsiders = [slot for slot in self.slots if not slot.sharded and slot.in_model not in wrapped]
            self._outsiders_of = self._parameters.generation
        return self._outsiders

    def check_outsiders(self) -> None:
        if new := [slot for slot in self.outsiders() if slot.in_model.requires_grad and slot not in self._compared]:
            self._compare_outsiders(new)
            self._compared.update(new)

    def _compare_outsiders(self, slots: list[Slot]) -> None:
        """Refuses `slots` if their values differ between ranks, since the step is going to average their gradients."""
        shapes, values = [(tuple(slot.in_model.shape), slot.in_model.dtype) for slot in slots], 0
        for slot in slots:
            values = zlib.crc32(
                slot.in_model.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data, values
            )
        same_shapes, same_values = (is_same_everywhere(str(each), self.largest) for each in (shapes, values))
        names = list_names([slot.name for slot in slots])
        if not (same_shapes and same_values):
            raise UnsupportedError(
                f"The optimizer has {names} outside the wrapped model, with other "
                f"{'values' if same_shapes else 'shapes'} on other ranks, and the step would average "
                "their gradients. Put them into the model before wrapping it, or if each rank is to have its own, give "
                "them a step of their own."
            )
        self._log.warn_once(
            "outside the wrapper",
            f"The optimizer has {names} outside the wrapped model. Their gradients are averaged over the ranks "
            "like all others. If each rank is to have its own, give them a step of their own.",
        )

    def align_masters(self) -> None:
        """DDP sends rank 0's weights to all ranks, but only their 16 bits. With other low bits replicas would part."""
        stored = {
            s: each
            for s in self.slots
            if s.in_model.requires_grad and s.master and (each := s.master.stored) is not None
        }
        sums = replicas.checksums({slot: [each] for slot, each in stored.items()})
        if not is_same_everywhere(str([sums[slot] for slot in stored if not slot.sharded]), self.largest):
            for each in (each for slot, each in stored.items() if not slot.sharded):
                sent = sendable(each).to(self._device, copy=True).contiguous()
                collectives.broadcast(sent, self._group)
                each.data.copy_(sent)
        if replicas.shards_differ({slot: sums[slot] for slot in stored if slot.sharded}, self.size, self.largest):
            for slot in (slot for slot in stored if slot.sharded):
                low_bits.drop_low_bits(slot.parameter)

    def _as_last_time(self, slots: Sequence[Slot], gradients: Gradients) -> tuple[list[Bounds], Gradients]:
        """Expects the last window's slots to be used again.

        Returns bounds on the number of ranks that use each of `slots`, and the gradients that are then to be applied.
        """
        bounds = [(1.0, math.inf) if slot in self._last_used else (0.0, 0.0) for slot in slots]
        return bounds, gradients.select([slot in self._last_used for slot in gradients.slots])

    def _own_table(self, window: Window) -> Tensor:
        return self._table.write(window, self.rank, self.size, self._device)

    def _read_summary(self, summary: Sequence[float]) -> tuple[Totals, Weights]:
        totals, weights = self._table.read(summary)
        self._reference.close_window(weights.even)
        return totals, weights

    def forget_window(self) -> None:
        self._reference.forget_window()

    def state_dict(self) -> dict[str, Any]:
        return self._reference.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reference.load_state_dict(state)

    def _all_reduce(self, values: list[float]) -> list[float]:
        tensor = upload(values, torch.float64, self._device)
        collectives.all_reduce(tensor, self._group)
        return tensor.tolist()

    def on_any(self, condition: bool) -> bool:
        return self._all_reduce([condition])[0] > 0

    def _copies(self, slot: Slot) -> int:
        """The number of ranks that hold each element of the slot's gradient."""
        return self.size

    def _read_norms(self, gradients: Gradients, measured: Measured) -> ScaledNorms:
        # The norms are reduced under DDP too, because all ranks must skip if a hook has made a NaN on one.
        contribution = self._contribution(gradients, measured)
        collectives.all_reduce(contribution, self._group)
        return self._norms_from(self._condensed(contribution).tolist(), gradients)

    def _contribution(self, gradients: Gradients, measured: Measured) -> Tensor:
        """This rank's part of the norms, with a place for every slot, so that a sum over the ranks gives the whole."""
        count, order = len(gradients.slots), self._meter.order
        measured = as_tensor(measured, self._device)
        places, groups, copies = self._facts_about(gradients.slots)
        # The first row has the sums of squares. Another norm adds a row of powers, but the infinity norm does not.
        rows = 1 if order in (None, math.inf) else 2
        own = measured[: rows * count].view(rows, count) / copies
        sums = measured.new_zeros(rows, len(self.slots)).index_copy_(1, places, own).view(-1)
        if order != math.inf:
            return sums
        # Maxima do not add, so each rank has a row of its own. Clipping needs them only per group.
        peaks = measured.new_zeros(self.size, len(self._group_places()))
        peaks[self.rank].scatter_reduce_(0, groups, measured[count:], "amax")
        return torch.cat([sums, peaks.view(-1)])

    def _facts_about(self, slots: Sequence[Slot]) -> tuple[Tensor, ...]:
        """Each slot's position, its group's position and its number of copies, as tensors that stay on the device."""
        group_places = self._group_places()
        facts = [(slot.position, group_places[slot.group], self._copies(slot)) for slot in slots]
        if self._facts is None or self._facts[0] != facts:
            self._facts = facts, upload(facts, torch.int64, self._device).reshape(-1, 3).unbind(1)
        return self._facts[1]

    def _group_places(self) -> dict[int, int]:
        """For each parameter group, its place in the order that all ranks share."""
        return {group: place for place, group in enumerate(dict.fromkeys(slot.group for slot in self.slots))}

    def _condensed(self, summed: Tensor) -> Tensor:
        """The ranks' summed contributions, with one row of peaks in place of a row for each rank."""
        if self._meter.order != math.inf:
            return summed
        count = len(self.slots)
        return torch.cat([summed[:count], summed[count:].view(self.size, -1).amax(0)])

    def _norms_from(self, condensed: list[float], gradients: Gradients) -> ScaledNorms:
        squares, rest = [condensed[slot.position] for slot in gradients.slots], condensed[len(self.slots) :]
        if self._meter.order == math.inf:
            places = self._group_places()
            statistics = [rest[places[slot.group]] for slot in gradients.slots]
        else:
            statistics = [rest[slot.position] for slot in gradients.slots] if rest else []
        suspects = [slot for slot, square in zip(gradients.slots, squares, strict=True) if square == math.inf]

        def combine(sums: list[float]) -> list[float]:
            return self._all_reduce([total / self._copies(slot) for total, slot in zip(sums, suspects, strict=True)])

        return ScaledNorms.of(squares + statistics, gradients, combine)
