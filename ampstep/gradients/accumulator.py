"""Summing the gradients of a window's micro-batches, in at least fp32."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import repeat
from operator import attrgetter, is_
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ampstep.compat import torch_internals
from ampstep.gradients.closed_window import (
    any_sparse,
    copy_borrowed,
    find_borrowed,
    owned,
    take_grad,
    unshare,
    widened,
)
from ampstep.gradients.folding import LARGE, Batches, NarrowGradients
from ampstep.gradients.window import Window
from ampstep.tensors.merging import Merge, Merger
from ampstep.tensors.precision import HALF_DTYPES, at_least_fp32, dtypes_of
from ampstep.tensors.streams import record_use
from ampstep.weights.parameters import ParameterSet, Slot

_NOTHING = nullcontext()
_grad = attrgetter("grad")


class Accumulator:
    """Moves gradients from `.grad` into a window's sums."""

    _narrow: NarrowGradients | None = None
    _has_buffers, _knows_wrapper = True, False

    def __init__(self, parameters: ParameterSet, engines: Merger, knows_wrapper: bool = False) -> None:
        self._parameters, self._engines, self._knows_wrapper = parameters, engines, knows_wrapper

    def lend_sums(self, window: Window) -> None:
        """Puts sums on `.grad` where autograd can add to them in place, so that no second set of gradients is alive.

        No parameter may have a `.grad`.
        """
        sums = window.sums
        self.make_editable(window)
        if not sums or self._parameters.any_sharded or self._facts().are_all_16_bit:
            return
        for slot in self._parameters.slots:
            source, total = slot.source, sums.get(slot)
            if total is None or total.dtype is not source.dtype:
                continue
            try:
                source.grad = total
                del sums[slot]
            except RuntimeError:
                if getattr(source, "grad_dtype", total.dtype) is total.dtype:
                    raise

    def folding(self, window: Window, reached: list[Slot]) -> AbstractContextManager[None]:
        """Around a backward pass. Inside, large 16-bit gradients move into the window as they come, and to `reached`.

        A lone gradient is used as it is. Whether there will be more must not be guessed from earlier windows: the norm
        can differ in its last bit between the two forms, and a resumed run would part from its original.
        """
        if not (window.expects_more or window.sums):
            self._release_buffers()
            return _NOTHING
        if not (facts := self._facts()).large:
            return _NOTHING
        if not self._knows_wrapper and dist.is_available() and dist.is_initialized():
            return _NOTHING  # A DDP that the step was not given reduces what it finds on `.grad`.

        def fold(slots: list[Slot], batch: int) -> None:
            reached.extend(arrived := self.collect(window, slots, batch))
            self._widen(window, [slot for slot in arrived if _is_narrow(window.sums[slot])], batch)

        return facts.arriving(fold)

    def _facts(self) -> NarrowGradients:
        if self._narrow is None or self._narrow.layouts != self._parameters.layouts:
            self._narrow = NarrowGradients(self._parameters)
        return self._narrow

    def _release_buffers(self) -> None:
        if self._has_buffers:
            self._has_buffers = False
            for slot in self._parameters.slots:
                slot.buffer = None

    def collect(self, window: Window, slots: Sequence[Slot], batch: object = None) -> list[Slot]:
        """Moves `.grad` of `slots` into the window, and returns those that had one."""
        if slots is self._parameters.slots and not self._parameters.any_sharded and self._collect_all(window):
            return list(slots)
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
        self._engines.merge(Merge.ADD, totals, additions, batch)
        return reached

    def _collect_all(self, window: Window) -> bool:
        """The usual cases, at half the cost: each slot has a gradient, and either no sum or a wider one."""
        slots, sources, sums = self._parameters.slots, self._parameters.sources, window.sums
        if sums and len(sums) != len(slots):
            return False
        grads = list(map(_grad, sources))
        if any(map(is_, grads, repeat(None))):
            return False
        if sums:
            totals = list(sums.values())
            if list(sums) != slots or not dtypes_of(grads) <= HALF_DTYPES or any_sparse(grads + totals):
                return False
            self._engines.merge(Merge.ADD, totals, grads)
        else:
            sums.update(zip(slots, grads, strict=True))
        for source in sources:
            source.grad = None
        return True

    def keep_safe(self, window: Window) -> None:
        """Copies the sums that lie in someone else's memory. A CUDA graph overwrites its own at the next pass."""
        sums = window.sums
        if len(window.editable) == len(sums):
            return
        slots = [slot for slot in sums if not (slot.sharded or slot in window.editable)]
        if window.expects_more:  # The 16-bit ones are about to be copied anyway.
            slots = [slot for slot in slots if sums[slot].dtype not in HALF_DTYPES]
        borrowed = [slots[index] for index in find_borrowed([sums[slot] for slot in slots])]
        if wide := [slot for slot in borrowed if sums[slot].dtype not in HALF_DTYPES]:
            tensors = [sums[slot] for slot in wide]
            copy_borrowed(tensors)
            sums.update(zip(wide, tensors, strict=True))
        if borrowed or window.expects_more:
            self.make_editable(window)

    @contextmanager
    def summing_pieces(self, window: Window, reached: list[Slot]) -> Iterator[None]:
        """Inside, any number of backward passes may run. Autograd would add up their 16-bit gradients in 16 bits."""

        def fold(slot: Slot, _: object) -> None:
            if (grad := slot.source.grad) is not None:
                slot.source.grad = None
                grad = (_local_shard(grad, slot.source) if slot.sharded else grad).detach()
                total = window.sums.get(slot)
                if total is None:
                    window.sums[slot] = grad.to(at_least_fp32(grad.dtype), copy=True)
                elif total.is_sparse:
                    if total.is_cuda:  # It is freed here, and a hook may be on another stream than the one it is from.
                        record_use(total, torch.cuda.current_stream(total.device))
                    window.sums[slot] = grad.to(total.dtype) + total
                else:
                    total.add_(grad.to(total.dtype))
                window.editable.add(slot)
                reached.append(slot)

        handles = []
        try:
            for slot in self._parameters.slots:
                source = slot.source
                if not source.requires_grad or slot.is_placeholder:
                    continue
                if _may_be_16_bit(source):
                    # A piece stays on `.grad` until the next comes. FSDP calls only the hooks that come after one.
                    register: Any = source.register_post_accumulate_grad_hook if slot.sharded else source.register_hook
                    handles.append(register(partial(fold, slot)))
                if not slot.sharded:
                    handles.append(source.register_hook(partial(_safe_piece, source)))
            yield
        finally:
            for handle in handles:
                handle.remove()
        for slot in self._parameters.slots:
            if not slot.sharded and slot.source.grad is not None:
                (slot.source.grad,) = owned([take_grad(slot.source)])
        reached += self.collect(window, self._parameters.slots)

    def make_editable(self, window: Window) -> None:
        """Widens 16-bit sums to fp32. That waits until a second gradient comes: a lone one is used as it is."""
        sums = window.sums
        if len(window.editable) == len(sums):
            return
        narrow: list[Slot] = []
        others: list[Slot] = []
        for slot, total in sums.items():
            if slot not in window.editable:
                (narrow if _is_narrow(total) else others).append(slot)
        # In batches, so that the 16-bit gradients are freed as the fp32 ones are made.
        large = [slot for slot in narrow if sums[slot].numel() >= LARGE]
        batches = Batches(large)
        for slot in large:
            self._widen(window, batches.add(slot), -1 - slot.position)
        self._widen(window, [slot for slot in narrow if slot not in window.editable] if large else narrow)
        if others:
            tensors = [sums[slot] for slot in others]
            tensors = tensors if dtypes_of(tensors) == {torch.float32} else list(map(widened, tensors))
            unshare(tensors)
            sums.update(zip(others, tensors, strict=True))
        window.editable = set(sums)

    def _widen(self, window: Window, slots: list[Slot], batch: object = None) -> None:
        if not slots:
            return
        narrow, self._has_buffers = [window.sums[slot] for slot in slots], True
        buffers = list(map(_buffer, slots, narrow))
        self._engines.merge(Merge.COPY, buffers, narrow, batch)
        window.sums.update(zip(slots, buffers, strict=True))
        window.editable.update(slots)


def _is_narrow(total: Tensor) -> bool:
    return total.dtype in HALF_DTYPES and not total.is_sparse


def _safe_piece(parameter: Tensor, piece: Tensor | None) -> Tensor | None:
    """Autograd makes the first piece the `.grad` itself, although the next pass may overwrite it."""
    if piece is None or parameter.grad is not None:
        return None
    return piece.clone() if find_borrowed([piece], [piece] if torch_internals.is_view(piece) else []) else None


def _may_be_16_bit(parameter: Tensor) -> bool:
    return (getattr(parameter, "grad_dtype", None) or parameter.dtype) in HALF_DTYPES


def _buffer(slot: Slot, like: Tensor) -> Tensor:
    """The last window's memory, unless a hook or an optimizer has kept that window's gradient."""
    kept = slot.buffer
    if (
        kept is None
        or (kept.shape, kept.stride(), kept.device) != (like.shape, like.stride(), like.device)
        or torch_internals.memory_users(kept)[1] > 1
    ):
        kept = slot.buffer = torch.empty_like(like, dtype=torch.float32)
    return kept.detach()  # Another tensor, so that whoever keeps it counts as a user.


def _local_shard(grad: Any, parameter: Any) -> Tensor:
    # Tensor parallelism can leave a gradient as partial sums.
    if grad.placements != parameter.placements:
        grad = grad.redistribute(placements=parameter.placements)
    shard: Any = torch_internals.local(grad)
    return shard.wait() if hasattr(shard, "wait") else shard  # type: ignore[no-any-return]
