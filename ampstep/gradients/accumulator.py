"""Summing the gradients of a window's micro-batches, in at least fp32 unless the user has asked for less."""

from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from ampstep.compat import torch_internals
from ampstep.gradients.closed_window import any_sparse, copy_borrowed, find_borrowed, unshare, values_of, widened
from ampstep.gradients.compact_sums import CompactSums, kind_of_sum
from ampstep.gradients.window import Window
from ampstep.storage.sums import decoded, placed_sum
from ampstep.tensors import multi_tensor, offload
from ampstep.tensors.batches import LARGE
from ampstep.tensors.merging import Merge, Merger
from ampstep.tensors.precision import HALF_DTYPES, at_least_fp32, dtypes_of
from ampstep.tensors.streams import record_use
from ampstep.weights.parameters import ParameterSet, Slot, in_shares

_grad = attrgetter("grad")


class NarrowGradients:
    """Which parameters get 16-bit gradients or compact sums. The answer holds until `ParameterSet.layouts` changes."""

    def __init__(self, parameters: ParameterSet) -> None:
        self.layouts = parameters.layouts
        self.are_all_16_bit = all(source.dtype in HALF_DTYPES for source in parameters.sources)
        # Sharded parameters are left out, because FSDP makes their gradients on a stream of its own.
        plain = (slot for slot in parameters.slots if not (slot.sharded or slot.is_placeholder))
        self.large = [slot for slot in plain if slot.in_model.dtype in HALF_DTYPES and slot.in_model.numel() >= LARGE]
        self.any_compact = any(map(kind_of_sum, parameters.slots))
        self.compact = [slot for slot in parameters.slots if kind_of_sum(slot) and not slot.sharded]
        self.offloaded = [
            slot
            for slot in parameters.slots
            if slot.sum_host is not None and slot.is_offloaded and not slot.is_placeholder
            if slot.sharded or slot.in_model.numel() >= LARGE
        ]


class Accumulator:
    """Moves gradients from `.grad` into a window's sums."""

    def __init__(self, parameters: ParameterSet, engines: Merger, compact: CompactSums | None = None) -> None:
        self.compact = compact
        """It is set if the step has a `storage`."""
        self._narrow: NarrowGradients | None = None
        self._has_buffers = self._widens_early = False
        self._parameters, self._engines = parameters, engines

    def lend_sums(self, window: Window) -> None:
        """Puts sums on `.grad` where autograd can add to them in place, so that no second set of gradients is alive.

        No parameter may have a `.grad`.
        """
        sums = window.sums
        self.make_editable(window)
        if not sums or self._parameters.any_sharded or self._facts().are_all_16_bit:
            return
        for slot in self._parameters.slots:
            source, total = slot.in_model, sums.get(slot)
            if total is None or total.dtype is not source.dtype or slot in window.roundings:
                continue
            try:
                source.grad = total
                del sums[slot]
            except RuntimeError:
                if getattr(source, "grad_dtype", total.dtype) is total.dtype:
                    raise

    def to_sum_early(self, window: Window) -> list[Slot]:
        """The slots whose large gradients are to be summed, and so freed, during the next backward pass.

        Those are the ones with compact or offloaded sums, and the 16-bit ones. A window of one pass uses 16-bit
        gradients as they are. Whether more passes follow must not be guessed from earlier windows: the norm of a 16-bit
        gradient and of its fp32 copy can differ in the last bit, so a resumed run would part from its original.
        """
        self._widens_early = window.expects_more or bool(window.sums)
        if self._widens_early:
            facts = self._facts()
            large = list(dict.fromkeys(facts.large + facts.compact)) if facts.compact else facts.large
        else:
            self._release_buffers()
            if self.compact is None:
                return []
            large = self._facts().compact
        if offloaded := self._facts().offloaded:
            large = list(dict.fromkeys(large + offloaded))
        return [slot for slot in large if slot.in_model.requires_grad]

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
        compact = self.compact if self.compact is not None and self._facts().any_compact else None
        is_plain = compact is None and not self._parameters.any_sharded
        if slots is self._parameters.slots and is_plain and self._collect_all(window):
            return list(slots)
        sums, reached, for_compact = window.sums, [], {}
        totals, additions = [], []
        for slot in slots:
            source = slot.in_model
            if (grad := source.grad) is None:
                continue
            source.grad = None
            reached.append(slot)
            if slot.sharded:
                grad = local_shard(grad, source)
            if compact is not None and self._stays_compact(window, slot, grad):
                for_compact[slot] = grad.detach()  # Whoever has kept `.grad` then counts as a user of its memory.
                continue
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
        if compact is not None and for_compact:
            del grad  # The gradients are to be freed as they are added.
            compact.add(window, for_compact, batch)
        return reached

    def _stays_compact(self, window: Window, slot: Slot, grad: Tensor) -> bool:
        """Whether `grad` goes into a compact sum. If it cannot, as a sparse one, the sum so far becomes fp32."""
        if self.compact is not None and self.compact.takes(window, slot, grad):
            return True
        if window.roundings.pop(slot, None) is not None and slot in window.sums:
            window.sums[slot] = decoded(window.sums[slot]).float()
        return False

    def rescale(self, window: Window, factor: float) -> None:
        """Multiplies the sums, which must be editable."""
        wide = [values_of(total) for slot, total in window.sums.items() if slot not in window.roundings]
        multi_tensor.mul_(wide, factor)
        if self.compact is not None and window.roundings:
            self.compact.rescale(window, factor)

    def collect_early(self, window: Window, slots: Sequence[Slot], batch: int) -> list[Slot]:
        """As `collect`, but a slot's first gradient is widened or offloaded at once, so that its memory is freed."""
        reached = self.collect(window, slots, batch)
        narrow = [slot for slot in reached if _is_narrow(window.sums[slot]) and slot not in window.roundings]
        self._widen(window, [slot for slot in narrow if self._widens_early or kind_of_sum(slot)], batch)
        for slot in reached if self._parameters.sum_host is not None else ():
            total = window.sums[slot] = placed_sum(window.sums[slot], slot.sum_host)
            if slot.sharded and not (slot in window.editable or offload.is_offloaded(total)):
                window.sums[slot] = total.clone()  # A small shard would keep those of its whole layer alive.
        return reached

    def collect_piece(self, window: Window, slot: Slot) -> None:
        """Adds one slot's `.grad` to its sum, on the current stream. User code may keep it, so it is never edited."""
        grad, slot.in_model.grad = slot.in_model.grad, None
        assert grad is not None
        if slot.sharded and grad.device_mesh.device_type == "cuda" and torch_internals.local(grad).is_cpu:  # type: ignore[attr-defined]
            # Before torch 2.13, FSDP calls a parameter's hook while the gradient is still on its way to the host.
            torch.cuda.current_stream().synchronize()
        grad = (local_shard(grad, slot.in_model) if slot.sharded else grad).detach()
        if self.compact is not None and self._stays_compact(window, slot, grad):
            self.compact.add(window, {slot: grad.detach()}, slot)
            return
        total = window.sums.get(slot)
        if total is None:
            window.sums[slot] = placed_sum(grad.to(at_least_fp32(grad.dtype), copy=True), slot.sum_host)
        elif total.is_sparse:
            if total.is_cuda:  # The old sum is freed here, perhaps on another stream than the one that made it.
                record_use(total, torch.cuda.current_stream(total.device))
            window.sums[slot] = grad.to(total.dtype) + total
        else:
            total.add_(grad.to(total.dtype))
        window.editable.add(slot)

    def _collect_all(self, window: Window) -> bool:
        """Collects all slots at half the cost, and returns whether it could.

        That needs a gradient on every slot, and either no sums yet or an fp32 sum for each 16-bit gradient.
        """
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
        """Copies the sums that lie in someone else's memory, such as a CUDA graph's, which the next pass overwrites."""
        sums = window.sums
        if len(window.editable) == len(sums):
            return
        slots = [slot for slot in sums if not (slot.sharded or slot in window.editable)]
        if window.expects_more:  # 16-bit sums need no check, since widening is about to copy them.
            slots = [slot for slot in slots if sums[slot].dtype not in HALF_DTYPES]
        borrowed = [slots[index] for index in find_borrowed([sums[slot] for slot in slots])]
        if wide := [slot for slot in borrowed if sums[slot].dtype not in HALF_DTYPES]:
            tensors = [sums[slot] for slot in wide]
            copy_borrowed(tensors)
            sums.update(zip(wide, tensors, strict=True))
        if borrowed or window.expects_more:
            self.make_editable(window)

    def make_editable(self, window: Window) -> None:
        """Makes every sum that is not compact at least fp32, and the only owner of its memory.

        Callers wait with this until a second gradient is expected, because a lone 16-bit gradient can be used as it is.
        """
        sums = window.sums
        if len(window.editable) == len(sums):
            return
        narrow: list[Slot] = []
        others: list[Slot] = []
        for slot, total in sums.items():
            if slot not in window.editable:
                (narrow if _is_narrow(total) else others).append(slot)
        # Large gradients are widened in batches, so that the 16-bit ones are freed as the fp32 ones are made.
        large = [slot for slot in narrow if sums[slot].numel() >= LARGE]
        for batch in in_shares(large):
            self._widen(window, batch, -1 - batch[0].position)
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


def _buffer(slot: Slot, like: Tensor) -> Tensor:
    """An fp32 tensor for the slot's sum. It reuses the last window's memory, unless user code has kept that sum."""
    kept = slot.buffer
    if (
        kept is None
        or (kept.shape, kept.stride(), kept.device) != (like.shape, like.stride(), like.device)
        or torch_internals.memory_users(kept)[1] > 1
    ):
        kept = slot.buffer = offload.empty_like(like, torch.float32, slot.sum_host)
    return kept.detach()  # This is a new tensor object, so that whoever keeps it counts as a user of the memory.


def local_shard(grad: Any, parameter: Any) -> Tensor:
    # Tensor parallelism can leave a gradient as partial sums.
    if grad.placements != parameter.placements:
        grad = grad.redistribute(placements=parameter.placements)
    shard: Any = torch_internals.local(grad)
    return shard.wait() if hasattr(shard, "wait") else shard  # type: ignore[no-any-return]
