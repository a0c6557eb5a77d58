"""The backend for plain torch: fp32 parameters, and 16-bit ones with masters."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ampstep.backends.masters import Masters
from ampstep.core import torch_internals
from ampstep.core.gradients import Gradients, unshare, widened
from ampstep.core.parameters import ParameterSet, Slot
from ampstep.core.precision import HALF_DTYPES, at_least_fp32
from ampstep.core.window import Window
from ampstep.engines.base import Merge, Update
from ampstep.engines.selection import Engines
from ampstep.engines.torch import engine as torch_engine


class NativeBackend:
    def __init__(self, parameters: ParameterSet, engines: Engines, masters: Masters) -> None:
        self._parameters, self._engines, self.masters = parameters, engines, masters

    def check(self) -> None:
        """Refuses what the user has changed since the last call, if it cannot be right."""

    def master_of(self, slot: Slot) -> Tensor | None:
        """The fp32 weights that are in no `state_dict()` of the user's."""
        return slot.master

    def weight_dtype(self, slot: Slot) -> torch.dtype:
        """The dtype that the master is rounded to."""
        return slot.parameter.dtype

    def backward(self, loss: Tensor, factor: float, window: Window, retain_graph: bool) -> None:
        """Adds `factor · ∇loss` to the window's sums. No `.grad` counts from before, and none is left behind."""
        earlier = set(window.sums) if factor == 0 else None
        self._lend_sums(window)
        # Seeding the pass, rather than multiplying the loss, works under no_grad and adds nothing to the graph.
        dtype = at_least_fp32(loss.dtype)
        seed = None if factor == 1 else torch.full((), factor, dtype=dtype, device=loss.device)
        loss.backward(seed, retain_graph=retain_graph)
        reached = self.collect(window, self._parameters.slots)
        if earlier is not None:
            window.weightless.update(slot for slot in reached if slot not in earlier)
        elif window.weightless:
            window.weightless.difference_update(reached)

    def _lend_sums(self, window: Window) -> None:
        """Puts sums on `.grad` where autograd can add to them in place, so that no second set of gradients is alive."""
        sums = window.sums
        self.make_editable(window)
        if not sums or self._parameters.any_sharded:
            self._parameters.clear_model_grads()
            return
        for slot in self._parameters.slots:
            source, total = slot.source, sums.get(slot)
            source.grad = sums.pop(slot) if total is not None and total.dtype is source.dtype else None

    def collect(self, window: Window, slots: Sequence[Slot]) -> list[Slot]:
        """Moves `.grad` of `slots` into the window, and returns those that had one."""
        sums, reached = window.sums, []
        totals, additions = [], []
        for slot in slots:
            source = slot.source
            if (grad := source.grad) is None:
                continue
            source.grad = None
            reached.append(slot)
            if slot.sharded:
                grad = _local_shard(grad, source)
            total = sums.setdefault(slot, grad)
            if total is grad:
                continue
            if grad.is_sparse or total.is_sparse:
                grad = grad.to(total.dtype)
                sums[slot] = grad + total if total.is_sparse else total.add_(grad)
            elif grad.dtype in HALF_DTYPES:
                totals.append(total)
                additions.append(grad)
            else:
                total.add_(grad)
        self._engines.merge(Merge.ADD, totals, additions)
        return reached

    def make_editable(self, window: Window) -> None:
        """Widens 16-bit sums to fp32. That waits until a second gradient comes: a lone one is used as it is."""
        sums = window.sums
        if len(window.editable) == len(sums):
            return
        narrow: list[Slot] = []
        others: list[Slot] = []
        for slot, total in sums.items():
            if slot not in window.editable:
                (narrow if total.dtype in HALF_DTYPES and not total.is_sparse else others).append(slot)
        buffers = [_buffer(slot, sums[slot]) for slot in narrow]
        self._engines.merge(Merge.COPY, buffers, [sums[slot] for slot in narrow])
        tensors = [widened(sums[slot]) for slot in others]
        unshare(tensors)
        sums.update(zip(narrow + others, buffers + tensors, strict=True))
        window.editable = set(sums)

    def take(self, window: Window) -> Gradients:
        return window.take(self._parameters.slots)

    def expose(self, gradients: Gradients) -> None:
        """Puts the true gradients on `.grad` of what the optimizer updates, for user code."""
        self.masters.publish_edits()
        self.masters.refresh(gradients.slots)
        self.masters.reconcile()
        self.masters.watch()
        self._parameters.clear_grads()
        gradients.make_editable()
        gradients.multiply([gradients.unscale] * len(self._parameters.groups))
        gradients.attach([slot.target for slot in gradients.slots])

    def prepare(self, update: Update) -> Callable[[], None]:
        """Raises whatever can be raised before a weight changes, and returns the action that changes them."""
        self.masters.publish_edits()
        parts, rest = self._engines.assign(update, self.masters.refresh)
        if rest is not None:
            rest.gradients.make_editable()

        def run() -> None:
            for part in parts:
                assert self._engines.fused is not None
                self._engines.fused.apply(part)
                self._engines.fused.finish(part)
            if rest is not None:
                self._run_optimizers(rest)

        return run

    def _run_optimizers(self, update: Update) -> None:
        try:
            with self.masters.standing_in() if self.masters.ever_needed else nullcontext():
                # What another backward pass left on an idle parameter must not reach the optimizer.
                if len(update.gradients.slots) < len(self._parameters.slots):
                    self._parameters.clear_grads()
                torch_engine.apply(update)
        finally:
            for slot in update.gradients.slots:
                slot.parameter.grad = None

    def fp32_weights(self) -> AbstractContextManager[None]:
        return self.masters.standing_in()

    def after_update(self) -> None:
        self.masters.note_own_writes()


def _buffer(slot: Slot, like: Tensor) -> Tensor:
    kept = slot.buffer
    if kept is None or kept.shape != like.shape or kept.stride() != like.stride() or kept.device != like.device:
        kept = slot.buffer = torch.empty_like(like, dtype=torch.float32)
    return kept


def _local_shard(grad: Any, parameter: Any) -> Tensor:
    # Tensor parallelism can leave a gradient as partial sums.
    if grad.placements != parameter.placements:
        grad = grad.redistribute(placements=parameter.placements)
    shard: Any = torch_internals.local(grad)
    return shard.wait() if hasattr(shard, "wait") else shard  # type: ignore[no-any-return]
