"""The ranks of a drop-in optimizer on DTensors. The loop has reduced the gradients, so only their norm is left."""

import math
from collections.abc import Sequence
from functools import cached_property, partial

import torch
import torch.distributed as dist
from torch import Tensor

from ampstep.distributed import collectives, host
from ampstep.distributed.base import Common, Ranks
from ampstep.distributed.fsdp import mesh_group
from ampstep.distributed.replicas import shard_of
from ampstep.engines.choice import Largest
from ampstep.gradients.closed_window import Gradients, real_values_of
from ampstep.gradients.norms import ScaledNorms, as_tensor
from ampstep.gradients.power_sums import power_sums
from ampstep.gradients.window import Totals, Window
from ampstep.tensors.transfers import Measured, joined, read, upload
from ampstep.weights.parameters import Slot


class LoopShards(Ranks):
    """Sums one number over the ranks, so they may list their parameters in any order."""

    def __init__(self, common: Common) -> None:
        super().__init__(common.parameters, common.meter)
        self._group, device_type = mesh_group(common.parameters)
        self._device = torch.device(device_type)
        self.rank, self.size = dist.get_rank(self._group), dist.get_world_size(self._group)
        self._shares: tuple[list[Slot], Tensor] | None = None

    @cached_property
    def largest(self) -> Largest:
        return partial(host.largest, group=self._group, device=self._device, may_make_group=False)

    def reduce(self, window: Window) -> Gradients:
        return window.take(self.slots)

    def numbers_to_read(self, window: Window, gradients: Gradients) -> Sequence[Measured]:
        assert window.loss_sum is not None
        total = self._own_part(gradients, self._meter.measure(gradients))
        numbers = joined([total, as_tensor(window.loss_sum, self._device), total.new_full((1,), window.overflowed)])
        collectives.all_reduce(numbers, self._group)
        return [numbers]

    def _own_part(self, gradients: Gradients, squares: Measured) -> Tensor:
        """This rank's part of the sum of squares. An element that several ranks hold counts once in all."""
        squares = as_tensor(squares, self._device)
        if self._shares is None or self._shares[0] != gradients.slots:
            shares = [shard_of(slot).total / self.size for slot in gradients.slots]
            self._shares = list(gradients.slots), upload(shares, squares.dtype, self._device)
        return (squares * self._shares[1]).sum(0, keepdim=True)

    def forecast(self, window: Window, gradients: Gradients, numbers: Sequence[Tensor]) -> None:
        return None

    def _interpret(
        self, window: Window, gradients: Gradients, values: list[float]
    ) -> tuple[Gradients, ScaledNorms, Totals]:
        total, loss, overflowed = values
        return gradients, self._norms(gradients, total), Totals(1.0, 1.0, loss / self.size, bool(overflowed))

    def _read_norms(self, gradients: Gradients, measured: Measured) -> ScaledNorms:
        return self._norms(gradients, self._summed(self._own_part(gradients, measured)))

    def _norms(self, gradients: Gradients, total: float) -> ScaledNorms:
        """Gives each tensor an equal part of the norm. Finite gradients can overflow fp32's squares, but not fp64's."""
        if is_huge := total == math.inf:
            total = self._summed(self._own_part(gradients, power_sums(list(map(real_values_of, gradients.tensors)), 2)))
        count = len(gradients.slots)
        return ScaledNorms([math.sqrt(total / count)] * count, [], is_huge)

    def _summed(self, number: Tensor) -> float:
        collectives.all_reduce(number, self._group)
        return read(number)[0]

    def on_any(self, condition: bool) -> bool:
        return self.largest([condition])[0] > 0
