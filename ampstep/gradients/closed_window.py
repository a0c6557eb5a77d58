"""The gradients of a closed window, and the forms that they take on their way to the optimizer."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from ampstep.compat import torch_internals
from ampstep.storage.sums import decoded, placed_sum
from ampstep.tensors import multi_tensor
from ampstep.tensors.devices import has_addresses
from ampstep.tensors.layout import buffer_of, is_plain
from ampstep.tensors.offload import host_of, is_offloaded
from ampstep.tensors.precision import HALF_DTYPES, dtypes_of
from ampstep.weights.parameters import Slot

# Loops over all tensors run at every update, and `map` takes half the time of a Python loop.
_is_sparse, _nbytes = attrgetter("is_sparse"), attrgetter("nbytes")


@dataclass(eq=False, slots=True)
class Gradients:
    """The true gradient of `slots[i]` is `tensors[i] * unscale`. Tensors are local shards, of 8 bits or more."""

    slots: list[Slot]
    tensors: list[Tensor]
    unscale: float = 1.0
    may_be_borrowed: bool = False
    """Whether the tensors are as autograd left them, and so may lie in foreign memory, such as a CUDA graph's."""
    lent: Sequence[Tensor] = field(default=(), repr=False)
    """The tensors that are known to be someone else's."""
    described: Any = field(default=None, repr=False)
    """An engine's description of `tensors`, which both passes share. Whoever replaces a tensor must reset it."""

    def select(self, keep: Sequence[float]) -> "Gradients":
        if all(keep):
            return self
        indices = [index for index, kept in enumerate(keep) if kept]
        slots, tensors = [self.slots[i] for i in indices], [self.tensors[i] for i in indices]
        return Gradients(slots, tensors, self.unscale, self.may_be_borrowed, self.lent)

    def make_editable(self) -> None:
        """Makes every tensor at least fp32 and the only owner of its memory, one at a time to keep the peak low."""
        if not dtypes_of(self.tensors) <= {torch.float32, torch.float64}:
            for index in range(len(self.tensors)):
                host, self.tensors[index] = host_of(self.tensors[index]), widened(self.tensors[index])
                self.tensors[index] = placed_sum(self.tensors[index], host)
        self._copy_lent()
        if self.may_be_borrowed:
            copy_borrowed(self.tensors, [slot.buffer for slot in self.slots if slot.buffer is not None])
            self.may_be_borrowed = False
        unshare(self.tensors)
        self.described = None

    def own_fp32(self) -> None:
        """Makes each fp32 tensor the only owner of its memory. 16-bit tensors stay as they are, only to be read."""
        if torch.float32 not in dtypes_of(self.tensors):
            return
        before = list(self.tensors)
        self._copy_lent()
        if self.may_be_borrowed:
            wide = [index for index, tensor in enumerate(before) if tensor.dtype is torch.float32]
            tensors = [before[index] for index in wide]
            copy_borrowed(tensors, [slot.buffer for slot in self.slots if slot.buffer is not None])
            for index, tensor in zip(wide, tensors, strict=True):
                self.tensors[index] = tensor
        unshare(self.tensors)
        if not all(map(is_, before, self.tensors)):
            self.described = None

    def _copy_lent(self) -> None:
        lent = set(map(id, self.lent))
        if wide := [i for i, each in enumerate(self.tensors) if id(each) in lent and each.dtype not in HALF_DTYPES]:
            dense = [index for index in wide if is_plain(self.tensors[index])]
            sources = [self.tensors[index] for index in dense]
            for index in wide:
                each = self.tensors[index]
                self.tensors[index] = torch.empty_like(each) if is_plain(each) else each.detach().clone()
            with torch.no_grad():
                multi_tensor.copy_([self.tensors[index] for index in dense], sources)

    def multiply(self, factors: Sequence[float], limit: float | None = None) -> None:
        """Multiplies editable tensors by their group's factor, then clamps them."""
        by_factor: dict[float, list[Tensor]] = {}
        for slot, tensor in zip(self.slots, self.tensors, strict=True):
            if factors[slot.group] != 1:
                by_factor.setdefault(factors[slot.group], []).append(values_of(tensor))
        for factor, tensors in by_factor.items():
            multi_tensor.mul_(tensors, factor)
        if limit is not None:
            multi_tensor.clamp_(list(map(real_values_of, self.tensors)), limit)

    @staticmethod
    def detach(slots: Sequence[Slot]) -> "Gradients":
        """Takes back the true gradients that user code has seen, and may have edited, replaced, added or removed."""
        used = [slot for slot in slots if slot.optimized.grad is not None]
        tensors = [measurable(torch_internals.local(take_grad(slot.optimized))) for slot in used]
        return Gradients(used, owned(tensors, [slot.buffer for slot in used if slot.buffer is not None]))


def take_grad(holder: Tensor) -> Tensor:
    """Takes `.grad` off `holder` as a new tensor object, so that whoever has kept it counts as a user of its memory."""
    grad, holder.grad = holder.grad, None
    assert grad is not None
    return grad.detach()


def owned(tensors: list[Tensor], also_ours: Sequence[Tensor] = ()) -> list[Tensor]:
    """Returns `tensors` with copies in place of those that user code holds too, and so could see or make edits."""
    copy_borrowed(tensors, also_ours)
    return [each if is_plain(each) else each.clone() for each in tensors]


def copy_borrowed(tensors: list[Tensor], also_ours: Sequence[Tensor] = ()) -> None:
    """Replaces each tensor whose memory someone else holds by a copy. Tensors in `also_ours` are not someone else."""
    if indices := find_borrowed(tensors, also_ours):
        copies = [torch.empty_like(tensors[index]) for index in indices]
        multi_tensor.copy_(copies, [tensors[index] for index in indices])
        for index, copy in zip(indices, copies, strict=True):
            tensors[index] = copy


def find_borrowed(tensors: Sequence[Tensor], also_ours: Sequence[Tensor] = ()) -> list[int]:
    """The indices of the dense tensors whose memory someone else holds too."""
    found = {index: torch_internals.memory_users(each) for index, each in enumerate(tensors) if is_plain(each)}
    if found and torch_internals.compiles_cuda_graphs(tensors[-1].device):
        return [index for index, (_, users) in found.items() if users > 1 or not is_offloaded(tensors[index])]
    if not (suspects := [index for index, (_, users) in found.items() if users > 1]):
        return []
    ours = Counter(memory for memory, _ in (*found.values(), *map(torch_internals.memory_users, also_ours)))
    return [index for index in suspects if found[index][1] > ours[found[index][0]]]


def any_sparse(tensors: Sequence[Tensor]) -> bool:
    return any(map(_is_sparse, tensors))


def values_of(tensor: Tensor) -> Tensor:
    return torch_internals.sparse_values(tensor) if tensor.is_sparse else tensor


def real_values_of(tensor: Tensor) -> Tensor:
    values = values_of(tensor)
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def widened(tensor: Tensor) -> Tensor:
    """The tensor in at least fp32. A lazy conjugate is resolved, because it cannot be edited in place."""
    return tensor.float() if tensor.dtype in HALF_DTYPES else decoded(tensor).resolve_conj()


def measurable(tensor: Tensor) -> Tensor:
    """Sums a sparse gradient's duplicate entries in fp32. A row that was looked up twice would spoil the norm."""
    if not tensor.is_sparse:
        return tensor
    return widened(tensor).coalesce()


def unshare(tensors: list[Tensor]) -> None:
    """Replaces by copies the tensors that overlap another.

    Autograd hands the same memory to both of `a.view(-1) + b.view(-1)`; an edit in place would then hit it twice.
    """
    values = list(map(values_of, tensors)) if any_sparse(tensors) else tensors
    shared = _overlapping_an_earlier(values, range(len(values)))
    if shared and not all(map(has_addresses, values)):
        by_buffer: dict[int, list[int]] = {}
        for index, each in enumerate(values):
            by_buffer.setdefault(buffer_of(each), []).append(index)
        groups = (indices for indices in by_buffer.values() if len(indices) > 1)
        shared = [index for group in groups for index in _overlapping_an_earlier([values[i] for i in group], group)]
    for index in shared:
        tensors[index] = tensors[index].clone()


def _overlapping_an_earlier(tensors: Sequence[Tensor], indices: Sequence[int]) -> list[int]:
    """The indices of the tensors that must be copied so that no two overlap. `indices[i]` stands for `tensors[i]`."""
    starts, sizes, reached, found = list(map(Tensor.data_ptr, tensors)), list(map(_nbytes, tensors)), 0, []
    for position in sorted(range(len(starts)), key=starts.__getitem__):
        if starts[position] < reached:
            found.append(indices[position])
        else:
            reached = starts[position] + sizes[position]
    return found
