"""Summing gradients over ranks: dense ones in flat fp32 buckets, sparse ones by the rows that any rank touched."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ampstep.distributed import collectives
from ampstep.gradients.compact_sums import CompactSums, kind_of_sum
from ampstep.storage.formats import BLOCK
from ampstep.storage.split import in_order_of
from ampstep.storage.sums import decoded, empty_sum, is_coded, read_stretch
from ampstep.tensors import multi_tensor
from ampstep.tensors.batches import SHARES
from ampstep.tensors.layout import same_order
from ampstep.tensors.precision import at_least_fp32
from ampstep.tensors.tables import KINDS
from ampstep.tensors.transfers import moved, upload_into
from ampstep.weights.parameters import ParameterSet, Slot, sparse_weights

DEFAULT_BUCKET_BYTES = 25 * 2**20
# As in DDP, the first bucket is small so that communication starts early.
_FIRST_BUCKET_BYTES = 2**20
# Each tensor starts on a multiple of this many elements, for the kernels' vector loads.
_ALIGNMENT = 4
# With compact sums, this many buckets travel in fp32 while the next one is being filled.
IN_FLIGHT = 2


@dataclass(eq=False, slots=True)
class Bucket:
    dtype: torch.dtype
    device: torch.device
    slots: list[Slot] = field(default_factory=list)
    views: list[tuple[torch.Size, tuple[int, ...], int]] = field(default_factory=list)
    """The shape, strides and offset of each slot's gradient in the flat bucket."""
    size: int = 0
    stretch: int = 0
    """If the bucket is one long tensor with a compact sum, it travels in stretches of this many elements."""


class BucketPlan:
    """Assigns parameters to buckets alike on every rank, last to first, which is roughly how gradients arrive."""

    def __init__(self, slots: Sequence[Slot], parameters: ParameterSet, bucket_bytes: int) -> None:
        model = parameters.model
        order: dict[Tensor, int] = {} if model is None else {p: index for index, p in enumerate(model.parameters())}
        sparse = _always_sparse(model)
        self.slots = list(slots)
        self.sparse = [slot for slot in slots if slot.in_model in sparse]
        self.buckets: list[Bucket] = []
        self.is_compact, self.is_offloaded = any(map(kind_of_sum, slots)), parameters.sum_host is not None
        if self.is_compact:
            bucket_bytes = min(bucket_bytes, compact_bucket_bytes(sum(slot.in_model.numel() for slot in slots)))
        filling: dict[tuple[torch.dtype, torch.device], Bucket] = {}
        for slot in sorted(slots, key=lambda slot: -order.get(slot.in_model, len(order))):
            if slot.in_model in sparse:
                continue
            kind = at_least_fp32(slot.in_model.dtype), slot.in_model.device
            bucket = filling.get(kind)
            limit = min(bucket_bytes, _FIRST_BUCKET_BYTES) if len(self.buckets) == 1 else bucket_bytes
            if bucket is None or (bucket.size + slot.in_model.numel()) * kind[0].itemsize > limit:
                bucket = filling[kind] = Bucket(*kind)
                self.buckets.append(bucket)
            bucket.slots.append(slot)
            bucket.views.append(
                (slot.in_model.shape, torch.empty_like(slot.in_model, device="meta").stride(), bucket.size)
            )
            bucket.size += -(-slot.in_model.numel() // _ALIGNMENT) * _ALIGNMENT
            if 4 * bucket.size > bucket_bytes and kind_of_sum(slot):
                bucket.stretch = max(BLOCK, bucket_bytes // 4 // BLOCK * BLOCK)


def compact_bucket_bytes(elements: int) -> int:
    """The most that a bucket may have beside compact sums, so that those in flight are little of a small model too."""
    return max(4 * elements // SHARES, _FIRST_BUCKET_BYTES)


def _always_sparse(model: torch.nn.Module | None) -> set[Tensor]:
    """The weights of sparse embeddings, except those tied to a layer that gives them a dense gradient."""
    sparse = sparse_weights(model)
    for module in model.modules() if model is not None and sparse else ():
        if not getattr(module, "sparse", False):
            sparse -= set(module.parameters(recurse=False))
    return sparse


class Reduction:
    """One round of all-reduces. They come in the plan's order on every rank, however early each is started.

    A slot with no sum on this rank counts as zeros. `ratio()` is what this rank's sums are multiplied by. With
    `compact`, a bucket that has come back is made compact again, so that a full set of fp32 sums is never alive.
    """

    def __init__(
        self, plan: BucketPlan, group: Any, ratio: Callable[[], Tensor | float], compact: CompactSums | None = None
    ) -> None:
        self._plan, self._group, self._ratio, self._compact = plan, group, ratio, compact
        self._reduced: dict[Slot, Tensor] = {}
        self._works: deque[tuple[Any, Callable[[], None]]] = deque()
        """Each all-reduce that is in flight, and what to do when it has come back."""
        self.started = self.collectives = 0
        self.had_sum: set[Slot] = set()

    def start_next(self, sums: dict[Slot, Tensor], tail: Tensor | None = None) -> Tensor:
        """Moves the next bucket's gradients out of `sums`, and returns where the sum of the ranks' `tail` will be."""
        bucket, number = self._plan.buckets[self.started], self.started
        self.started += 1
        for slot in (slot for slot in bucket.slots if slot in sums):
            self.had_sum.add(slot)
            slot.buffer = None  # Keeping the buffer would mean a second set of fp32 gradients.
        if bucket.stretch and self._compact is not None:
            return self._send_in_stretches(bucket, sums.pop(bucket.slots[0], None), tail, self._compact)
        flat = self._empty(bucket, bucket.size, tail)
        targets = [flat.as_strided(*view) for view in bucket.views]
        self._reduced.update(zip(bucket.slots, targets, strict=True))
        self._fill(targets, [sums.pop(slot, None) for slot in bucket.slots], ("bucket", number))
        return self._send(flat, tail, partial(self._narrow, bucket.slots, number))

    def _send_in_stretches(
        self, bucket: Bucket, own: Tensor | None, tail: Tensor | None, compact: CompactSums
    ) -> Tensor:
        """Each stretch that has come back takes the place of this rank's own."""
        (slot,), kind = bucket.slots, kind_of_sum(bucket.slots[0])
        weight = slot.in_model
        if own is not None and not (own.is_sparse or KINDS.get(own.dtype) != kind or not same_order(own, weight)):
            total = own
        else:
            own = None if own is None else in_order_of(weight, decoded(own).to_dense().float())
            total = empty_sum(weight, kind, slot.sum_host)
        self._reduced[slot] = total
        for start in range(0, weight.numel(), bucket.stretch):
            size = min(bucket.stretch, weight.numel() - start)
            its_tail = tail if start + size == weight.numel() else None
            flat = self._empty(bucket, size, its_tail)
            self._fill([flat[:size]], [None if own is None else read_stretch(own, start, size)], size)
            summed_tail = self._send(flat, its_tail, partial(compact.narrow_stretch, slot, flat[:size], total, start))
        return summed_tail

    def _empty(self, bucket: Bucket, size: int, tail: Tensor | None) -> Tensor:
        while self._compact is not None and len(self._works) > IN_FLIGHT:
            self._receive()
        # A bucket is allocated only as its gradients are freed, so that two full sets are never alive together.
        return torch.empty(size + (0 if tail is None else len(tail)), dtype=bucket.dtype, device=bucket.device)

    def _fill(self, targets: list[Tensor], totals: list[Tensor | None], batch: object) -> None:
        coded, plain = {}, {}
        for target, total in zip(targets, totals, strict=True):
            if total is not None and self._compact is not None and is_coded(total) and same_order(total, target):
                coded[target] = total
            elif total is not None:
                plain[target] = total.to_dense() if total.is_sparse else decoded(total)
        if self._compact is not None:
            self._compact.widen(list(coded), list(coded.values()), batch)
        multi_tensor.copy_(list(plain), list(plain.values()))
        multi_tensor.zero_([target for target, total in zip(targets, totals, strict=True) if total is None])

    def _send(self, flat: Tensor, tail: Tensor | None, on_arrival: Callable[[], None]) -> Tensor:
        room_for_tail = flat[len(flat) - (0 if tail is None else len(tail)) :]
        flat.mul_(self._ratio_on(flat.device))
        if tail is not None:
            upload_into(room_for_tail, tail.to(flat.dtype))
        self._works.append((collectives.all_reduce(flat, self._group, async_op=True), on_arrival))
        self.collectives += 1
        return room_for_tail.real

    def finish(self, sums: dict[Slot, Tensor], tail: Tensor | None = None) -> tuple[list[Tensor], Tensor | None]:
        """Reduces the rest, and returns a tensor for each of the plan's slots. `tail` rides on the last bucket."""
        buckets, summed_tail = self._plan.buckets, None
        while self.started < len(buckets):
            summed_tail = self.start_next(sums, tail if self.started == len(buckets) - 1 else None)
        if tail is not None and not buckets:
            summed_tail = moved(tail, self._plan.slots[0].in_model.device) if self._plan.slots else tail
            collectives.all_reduce(summed_tail, self._group)
        for slot in self._plan.sparse:
            self._reduced[slot] = self._reduce_rows(slot, sums.pop(slot, None))
        while self._works:
            self._receive()
        if self._compact is not None and summed_tail is not None:
            summed_tail = summed_tail.clone()  # The view would keep its whole bucket alive.
        return [self._reduced.pop(slot) for slot in self._plan.slots], summed_tail

    def _receive(self) -> None:
        """Waits for the oldest bucket. With NCCL it is the stream that waits, and not the host."""
        work, on_arrival = self._works.popleft()
        work.wait()
        on_arrival()

    def _narrow(self, slots: list[Slot], number: int) -> None:
        if self._compact is not None and (self._plan.is_offloaded or any(map(kind_of_sum, slots))):
            totals = self._compact.narrowed(slots, [self._reduced[slot] for slot in slots], ("bucket", number))
            self._reduced.update(zip(slots, totals, strict=True))

    def _ratio_on(self, device: torch.device) -> Tensor | float:
        ratio = self._ratio()
        return ratio.to(device) if isinstance(ratio, Tensor) else ratio

    def _reduce_rows(self, slot: Slot, total: Tensor | None) -> Tensor:
        """Sums a sparse gradient in two dense all-reduces, of rows and then of values, since NCCL has no sparse one."""
        weight = slot.in_model
        dtype = at_least_fp32(weight.dtype)
        touched = torch.zeros(len(weight), dtype=torch.uint8, device=weight.device)
        if total is not None:
            self.had_sum.add(slot)
            total = (total if total.is_sparse else total.to_sparse(1)).to(dtype).coalesce()
            touched[total.indices()[0]] = 1
        collectives.all_reduce(touched, self._group, takes_largest=True)
        rows = touched.nonzero()[:, 0]
        values = torch.zeros(len(rows), *weight.shape[1:], dtype=dtype, device=weight.device)
        if total is not None:
            values[torch.searchsorted(rows, total.indices()[0])] = total.values() * self._ratio_on(weight.device)
        collectives.all_reduce(values, self._group)
        return torch.sparse_coo_tensor(rows[None], values, weight.shape, is_coalesced=True, check_invariants=False)
