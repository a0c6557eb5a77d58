"""FSDP2 and tensor parallelism. They reduce in the backward pass; the step adds one norm and one decision."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ampstep.compat import distributed_internals
from ampstep.distributed import collectives
from ampstep.distributed.base import BackwardPlan, Common
from ampstep.distributed.buckets import DEFAULT_BUCKET_BYTES, BucketPlan, Reduction
from ampstep.distributed.deferred import DeferredSums
from ampstep.distributed.exchanges import adding_nothing
from ampstep.distributed.multi_rank import MultiRank
from ampstep.distributed.replicas import shard_of
from ampstep.distributed.totals import COLUMNS, SUMMARY_LENGTH
from ampstep.errors import UnsupportedError
from ampstep.gradients.accumulator import Accumulator
from ampstep.gradients.closed_window import Gradients
from ampstep.gradients.norms import Forecast, ScaledNorms
from ampstep.gradients.window import Totals, Window
from ampstep.tensors.transfers import Measured, upload
from ampstep.weights.names import model_names
from ampstep.weights.parameters import ParameterSet, Slot


def check_fsdp(modules: Sequence[nn.Module]) -> None:
    if distributed_internals.fsdp_is_finalized_by_hand(modules):
        raise UnsupportedError(
            "FSDP's set_manual_backward_finalization cannot work with the step, which takes the gradients as soon as "
            "the backward pass returns. Remove that call."
        )
    if distributed_internals.fsdp_divides_by_another_factor(modules):
        raise UnsupportedError(
            "FSDP's set_gradient_divide_factor cannot work with the step, unless the factor is the number of "
            "data-parallel ranks. Remove that call, and weight the losses with step(loss, weight=...)."
        )


def check_dtypes(modules: Sequence[nn.Module], parameters: ParameterSet) -> None:
    """Refuses mixed dtypes in one FSDP group. FSDP's own assertion would name neither a parameter nor a fix."""
    for group in distributed_internals.fsdp_parameters_by_group(modules):
        by_dtype = {each.dtype: each for each in reversed(group) if each.requires_grad}
        if len(by_dtype) > 1:
            names = model_names(parameters.model)
            narrow, *_, wide = sorted(by_dtype, key=lambda dtype: dtype.itemsize)
            raise UnsupportedError(
                f"{names.get(by_dtype[narrow], 'A parameter')} is {narrow} and {names.get(by_dtype[wide], 'another')} "
                f"is {wide}, as after cast_model, but FSDP needs one dtype among the trained parameters of each "
                f"fully_shard call. Call fully_shard on each {wide} module before its parent. Or, as where a framework "
                f"does the sharding, cast them all before it: for p in model.parameters(): p.data = p.data.to({narrow})"
            )


def check_averaging(modules: Sequence[nn.Module], parameters: ParameterSet) -> None:
    """Refuses a model in which some sharded gradient is not the mean over the ranks that the step takes it for."""
    sizes = distributed_internals.fsdp_data_ranks(modules)
    if len(sizes) > 1:
        raise UnsupportedError(
            f"fully_shard was applied with meshes of {sorted(sizes)} ranks, so gradients are means over different "
            "batches. Give every call the same mesh."
        )
    if max(sizes, default=1) > 1:
        averaged = distributed_internals.fsdp_parameters(modules)
        for slot in parameters.slots:
            if slot.sharded and slot.in_model.requires_grad and slot.in_model not in averaged:
                raise UnsupportedError(
                    f"{slot.name} is a DTensor that FSDP does not manage, so nothing averages its gradient over the "
                    "data-parallel ranks. Apply fully_shard to its module too."
                )


def mesh_group(parameters: ParameterSet) -> tuple[Any, str]:
    """The process group over which the parameters are spread, and its device type."""
    meshes = {slot.parameter.device_mesh for slot in parameters.slots if slot.sharded}  # type: ignore[attr-defined]
    widest = max(meshes, key=lambda mesh: mesh.size())
    if len({rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}) == widest.size():
        if widest.size() == dist.get_world_size():
            return dist.group.WORLD, widest.device_type
        if widest.ndim == 1:
            return widest.get_group(), widest.device_type
    raise UnsupportedError(
        "The parameters' device meshes must lie within one that covers all ranks or has one dimension. Pipeline "
        "parallelism is not supported."
    )


class Sharded(MultiRank):
    """Takes the shards that FSDP or tensor parallelism have reduced, and itself reduces only plain parameters."""

    def __init__(self, common: Common, modules: Sequence[Any], accumulator: Accumulator | None) -> None:
        if (parameters := common.parameters).any_sharded:
            group, self.device_type = mesh_group(parameters)
        else:  # Only parameters that FSDP leaves alone are trained.
            group, self.device_type = dist.group.WORLD, parameters.slots[0].in_model.device.type
        super().__init__(common, group, torch.device(self.device_type))
        self._modules, self._accumulator, self._deferred = modules, accumulator, DeferredSums(modules)
        # Tensor-parallel ranks see the same batch, whose weight counts once.
        self._data_ranks = max(distributed_internals.fsdp_data_ranks(modules), default=1)
        self._plain: set[Slot] = set()
        self._used: list[bool] = []
        """For each slot, whether this rank gave it a gradient. `reduce` sets it."""
        self._copies_of: dict[Slot, int] = {}
        self._checked_generation = parameters.generation
        if self.size < dist.get_world_size():
            common.log.warn_once(
                "unknown ranks",
                f"There are {dist.get_world_size()} ranks, but the model's mesh has {self.size}, so the step acts on "
                "those alone. For data parallelism over the others, apply fully_shard on a 2-D mesh.",
            )

    def settings(self) -> dict[str, object]:
        dtypes = distributed_internals.fsdp_reduce_dtypes(self._modules)
        return {
            "the number of fully_shard calls that took parameters": len(dtypes),
            **{f"FSDP's reduce_dtype in group {index}": dtype for index, dtype in enumerate(dtypes)},
            "FSDP's set_requires_gradient_sync": not distributed_internals.fsdp_defers(self._modules),
        }

    def peak_in_backward(self, arriving: int, waiting: int, tied: set[Tensor]) -> int:
        groups = distributed_internals.fsdp_parameters_by_group(self._modules)
        if not groups:
            return arriving + waiting
        dtypes = distributed_internals.fsdp_compute_dtypes(self._modules)
        width = max((each or groups[0][0].dtype).itemsize for each in dtypes)
        sent = max(
            (each or groups[0][0].dtype).itemsize for each in distributed_internals.fsdp_reduce_dtypes(self._modules)
        )
        root, *layers = (sum(map(Tensor.numel, group)) for group in groups)
        shared, total = max((each.numel() for each in groups[0] if each in tied), default=0), root + sum(layers)
        peaks, done, last = [], 0, 0
        # The root's weights stay gathered. Each layer adds its own, its gradient, the next one's weights, and the last
        # one's gradient as it is sent.
        for layer, following in pairwise([*reversed(layers), 0]):
            peaks.append(width * (root + shared + 2 * layer + following) + sent * last + waiting * done // total)
            done, last = done + layer, layer
        at_root = max(2 * width * (root + shared), (width + sent) * root) + sent * last + waiting * done // total
        return arriving + max([*peaks, at_root])

    def _inside(self) -> set[Tensor]:
        return set() if self._parameters.model is None else set(self._parameters.model.parameters())

    def check(self) -> None:
        check_fsdp(self._modules)
        if self._checked_generation != self._parameters.generation:
            check_averaging(self._modules, self._parameters)
            self._checked_generation = self._parameters.generation

    def plan_backward(self, window: Window, loss: Tensor | None, weight: float) -> BackwardPlan:
        return self._reference.plan(window, loss, weight)

    @contextmanager
    def during_backward(self, window: Window, plan: BackwardPlan, closes: bool, one_pass: bool) -> Iterator[None]:
        self._plain.update(slot for slot in self._parameters.slots if not slot.sharded and slot.in_model.requires_grad)
        counted = self._deferred.parameters()
        with ExitStack() as stack:
            if plan.runs:
                stack.enter_context(self._deferred.lent(window.reference, may_defer=not closes, counts=plan.counts))
            else:
                distributed_internals.fsdp_forget_pass(self._modules)
            if plan.runs and plan.weight == 0:
                leaves = distributed_internals.fsdp_unsharded_parameters(self._modules) + self._parameters.sources
                add_leaves = stack.enter_context(adding_nothing(plan.loss, leaves))

                def hook_new_leaves(module: nn.Module, _: object) -> None:
                    add_leaves(distributed_internals.fsdp_unsharded_parameters([module]))

                # FSDP makes the leaves in a module's first forward pass, which `custom_backward` has yet to run.
                for module in self._modules if plan.loss is None else ():
                    stack.enter_context(module.register_forward_pre_hook(hook_new_leaves))
            yield
        self._count_as_used(window, counted)

    def _count_as_used(self, window: Window, parameters: set[Tensor]) -> None:
        """Counts `parameters` as used: their deferred sums have weight, even if the pass that reduced them had none."""
        if parameters:
            window.weightless = {slot for slot in window.weightless if slot.in_model not in parameters}

    def settle(self, window: Window) -> None:
        if not self._deferred:
            return
        assert self._accumulator is not None
        counted = self._deferred.parameters()
        self._parameters.clear_model_grads()
        self._accumulator.make_editable(window)
        self._deferred.reduce(window.reference)
        self._accumulator.collect(window, self._parameters.slots)
        self._count_as_used(window, counted)

    def _copies(self, slot: Slot) -> int:
        if slot not in self._copies_of:
            self._copies_of[slot] = self.size // shard_of(slot).total
        return self._copies_of[slot]

    def reduce(self, window: Window) -> Gradients:
        self.settle(window)
        self._used = [slot in window.sums and slot not in window.weightless for slot in self.slots]
        self._average_plain(window)
        return window.take(self.slots)

    def numbers_to_read(self, window: Window, gradients: Gradients) -> Sequence[Measured]:
        contribution = self._contribution(gradients, self._meter.measure(gradients))
        parts = contribution, upload(self._used, torch.float64, self._device), self._own_table(window).reshape(-1)
        everything = torch.cat(parts)
        collectives.all_reduce(everything, self._group)
        summed, used, table = everything.split_with_sizes(list(map(len, parts)))
        return self._condensed(summed), used, self._table.summary(table.view(self.size, COLUMNS))

    def forecast(self, window: Window, gradients: Gradients, numbers: Sequence[Tensor]) -> Forecast | None:
        if self._meter.order == math.inf:  # The infinity norm is reduced by group, and a forecast needs it by slot.
            return None
        used, expected = self._as_last_time(self.slots, gradients)
        divisor = (numbers[-1][0] / self.size).mul_(window.scale)
        return Forecast(numbers, self.slots, used + self._table.ordinary(window), expected, divisor)

    def _interpret(
        self, window: Window, gradients: Gradients, values: list[float]
    ) -> tuple[Gradients, ScaledNorms, Totals]:
        slots, table_start = self.slots, len(values) - SUMMARY_LENGTH
        flags_start = table_start - len(slots)
        totals, _ = self._read_summary(values[table_start:])
        totals.share /= self.size  # The sums are means over the ranks.
        totals.weight /= self.size // self._data_ranks
        self._last_used = {slot for slot, ranks in zip(slots, values[flags_start:table_start], strict=True) if ranks}
        gradients = gradients.select([slot in self._last_used for slot in gradients.slots])
        return gradients, self._norms_from(values[:flags_start], gradients), totals

    def _average_plain(self, window: Window) -> None:
        """Averages the gradients that FSDP has not reduced: those of plain parameters, such as its `ignored_params`."""
        wanted = self._plain | window.sums.keys()
        slots = [s for s in self.slots if not s.sharded and (s in wanted or s.in_model.requires_grad)]
        if slots:
            plan, size = BucketPlan(slots, self._parameters, DEFAULT_BUCKET_BYTES), self.size
            means, _ = Reduction(plan, self._group, lambda: 1 / size).finish(window.sums)
            window.sums.update(zip(slots, means, strict=True))

    def _share_so_far(self, window: Window, slot: Slot) -> float:
        return self._all_reduce([window.share])[0] / self.size if slot.sharded else window.share

    def before_weights_change(self) -> None:
        # A forward pass with no backward pass leaves unsharded copies, which would go stale.
        distributed_internals.fsdp_reshard(self._modules)

    def after_window(self) -> None:
        self._plain = set()

    def forget_window(self) -> None:
        super().forget_window()
        self._plain = set()
        self._deferred.clear()
        distributed_internals.fsdp_forget_pass(self._modules)
