"""Operations on many tensors at once.

On a GPU, torch's `_foreach` functions make a launch per tensor if a list mixes dtypes or devices. Before torch 2.11,
`_foreach_copy_` even corrupts memory then. These take such lists apart first.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from operator import attrgetter

import torch
from torch import Tensor

from ampstep.compat.torch_internals import foreach

_kind, _is_cpu = attrgetter("device", "dtype"), attrgetter("is_cpu")


def indices_by_kind(*lists: Sequence[Tensor]) -> list[list[int]]:
    """The lists' positions, grouped so that within a group each list has one device and dtype."""
    found: dict[object, list[int]] = {}
    for index, kind in enumerate(zip(*(map(_kind, each) for each in lists), strict=True)):
        found.setdefault(kind, []).append(index)
    return list(found.values())


def _alike(*lists: Sequence[Tensor]) -> Iterable[Sequence[Sequence[Tensor]]]:
    if not lists[0]:
        return ()
    if all(map(_is_cpu, lists[0])) or all(len(set(map(_kind, each))) == 1 for each in lists):
        return [lists]
    return [[[each[index] for index in indices] for each in lists] for indices in indices_by_kind(*lists)]


def _in_place(name: str, targets: Sequence[Tensor], sources: Sequence[Tensor], *numbers: float) -> None:
    for lists in _alike(targets, sources):
        foreach(name)(*lists, *numbers)


copy_, add_, sub_, lerp_ = (partial(_in_place, name) for name in ("copy_", "add_", "sub_", "lerp_"))


def increment_(tensors: Sequence[Tensor]) -> None:
    for (alike,) in _alike(tensors):
        # On a CPU torch would make a tensor of the number for each, which takes four times as long.
        if alike[0].is_cpu:
            foreach("add_")(alike, alike[0].new_ones(()), alpha=1)
        else:
            foreach("add_")(alike, 1)


def zero_(tensors: Sequence[Tensor]) -> None:
    for (alike,) in _alike(tensors):
        foreach("zero_")(alike)


def mul_(tensors: Sequence[Tensor], factor: float | Tensor) -> None:
    """Multiplies in place by a number or a 0-d tensor."""
    for (alike,) in _alike(tensors):
        if isinstance(factor, Tensor):
            dtype = torch.promote_types(alike[0].dtype.to_real(), torch.float32)
            foreach("mul_")(alike, factor.to(alike[0].device, dtype))
        else:
            foreach("mul_")(alike, factor)


def clamp_(tensors: Sequence[Tensor], limit: float) -> None:
    for (alike,) in _alike(tensors):
        if alike[0].is_cpu:  # On a CPU this takes one pass in place of two.
            for tensor in alike:
                tensor.clamp_(-limit, limit)
        else:
            foreach("clamp_min_")(alike, -limit)
            foreach("clamp_max_")(alike, limit)


def norms(tensors: Sequence[Tensor], order: float, dtype: torch.dtype | None) -> Sequence[Tensor]:
    """Each tensor's norm, computed in `dtype`."""
    norm = foreach("norm")
    if len(list(_alike(tensors))) == 1:
        return norm(tensors, order, dtype=dtype)  # type: ignore[no-any-return]
    found: dict[int, Tensor] = {}
    for indices in indices_by_kind(tensors):
        found.update(zip(indices, norm([tensors[index] for index in indices], order, dtype=dtype), strict=True))
    return [found[index] for index in range(len(tensors))]
