"""`Σ |x|^power` of each tensor in fp64, with no full-size copy. On a GPU, small tensors share their launches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ampstep.core import multi_tensor
from ampstep.core.gradients import values_of
from ampstep.core.layout import flattened
from ampstep.core.transfers import moved
from ampstep.core.window import widest_float

_CPU_BLOCK, _GPU_BLOCK = 2**20, 2**23


def power_sums(tensors: Sequence[Tensor], power: float) -> Tensor:
    """A 1-D tensor, which is on the host only if they all are."""
    tensors = list(map(values_of, tensors))
    device = next((each.device for each in tensors if not each.is_cpu), tensors[0].device)
    if device.type != "cuda" or any(each.device != device or each.is_complex() for each in tensors):
        return torch.cat([moved(power_sum(tensor, power), device) for tensor in tensors])
    if power in (1, 2):  # The orders that CUDA has a multi-tensor kernel for.
        norms = torch.stack(list(multi_tensor.norms(tensors, power, torch.float64)))
        return norms if power == 1 else norms.square_()
    sums: list[Tensor] = []
    for pack in _packs(tensors):
        sums += _packed_sums(pack, power) if len(pack) > 1 else [power_sum(pack[0], power)[0]]
    return torch.stack(sums)


def power_sum(tensor: Tensor, power: float, factor: float = 1.0) -> Tensor:
    """That of `factor · tensor`, as a one-element tensor."""
    dtype = widest_float(tensor.device)
    total = torch.zeros(1, dtype=dtype, device=tensor.device)
    for block in values_of(tensor).reshape(-1).split(_GPU_BLOCK if tensor.is_cuda else _CPU_BLOCK):
        total += block.abs().to(dtype).mul_(factor).pow_(power).sum()
    return total


def _packs(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    packs: list[list[Tensor]] = []
    room = -1
    for tensor in tensors:
        if tensor.numel() > room:
            packs.append([])
            room = _GPU_BLOCK
        packs[-1].append(tensor)
        room -= tensor.numel()
    return packs


def _packed_sums(tensors: list[Tensor], power: float) -> Sequence[Tensor]:
    sizes = [tensor.numel() for tensor in tensors]
    packed = torch.empty(sum(sizes), dtype=torch.float64, device=tensors[0].device)
    pieces = packed.split_with_sizes(sizes)
    multi_tensor.copy_(pieces, list(map(flattened, tensors)))
    packed.abs_().pow_(power)
    return multi_tensor.norms(pieces, 1, None)
