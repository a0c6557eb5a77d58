"""`Σ |x|^power` of each tensor in fp64, with no full-size copy. On a GPU, small tensors share their launches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ampstep.gradients.closed_window import values_of
from ampstep.storage.sums import decoded, decoded_pieces, is_coded
from ampstep.tensors import multi_tensor
from ampstep.tensors.batches import batches
from ampstep.tensors.devices import has_fp64
from ampstep.tensors.layout import flattened
from ampstep.tensors.transfers import joined, moved, upload

_CPU_BLOCK, _GPU_BLOCK = 2**20, 2**23
# A block's divisor is clamped to this range, so that it and its inverse are normal fp32 numbers even if the block is
# all zeros or has an infinity.
_UNITS = 2.0**-126, 2.0**126


def power_sums(tensors: Sequence[Tensor], power: float) -> Tensor:
    """The sums as a 1-D tensor. It is on the host only if all `tensors` are, or if their device has no fp64."""
    tensors = list(map(values_of, tensors))
    if any(map(is_coded, tensors)):
        return _with_codes(tensors, power)
    device = next((each.device for each in tensors if not each.is_cpu), tensors[0].device)
    if not has_fp64(device) and all(each.device == device for each in tensors):
        return _without_fp64(tensors, power)
    if device.type != "cuda" or any(each.device != device or each.is_complex() for each in tensors):
        return joined([power_sum(tensor, power) for tensor in tensors])
    if power in (1, 2):  # CUDA has a multi-tensor kernel for these two orders.
        norms = torch.stack(list(multi_tensor.norms(tensors, power, torch.float64)))
        return norms if power == 1 else norms.square_()
    sums: dict[int, Tensor] = {}
    for batch in batches(map(Tensor.numel, tensors), _GPU_BLOCK):
        pack = [tensors[piece.tensor] for piece in batch]
        found = _packed_sums(pack, power) if len(pack) > 1 else power_sum(pack[0], power)
        sums.update(zip((piece.tensor for piece in batch), found, strict=True))
    return torch.stack([sums[index] for index in range(len(tensors))])


def _with_codes(tensors: Sequence[Tensor], power: float) -> Tensor:
    """8-bit sums are decoded a pack at a time."""
    found: list[tuple[list[int], Tensor]] = []
    for members in multi_tensor.indices_by_kind(tensors):
        alike = [tensors[index] for index in members]
        for indices, pieces in decoded_pieces(alike) if is_coded(alike[0]) else [(list(range(len(alike))), alike)]:
            found.append(([members[index] for index in indices], power_sums(pieces, power)))
    home = next((sums.device for _, sums in found if not sums.is_cpu), torch.device("cpu"))
    totals = torch.zeros(len(tensors), dtype=torch.float64, device=home)
    for indices, sums in found:  # No index comes twice in one call, so a GPU adds in a fixed order.
        totals.index_add_(0, upload(indices, torch.int64, home), moved(sums, home))
    return totals


def power_sum(tensor: Tensor, power: float, factor: float = 1.0) -> Tensor:
    """The sum of `|factor · x|^power` over the elements of `tensor`, as a one-element tensor."""
    if not has_fp64(tensor.device):
        return _without_fp64([values_of(tensor)], power).mul_(factor**power)
    total = torch.zeros(1, dtype=torch.float64, device=tensor.device)
    for block in decoded(values_of(tensor)).reshape(-1).split(_GPU_BLOCK if tensor.is_cuda else _CPU_BLOCK):
        total += block.abs().double().mul_(factor).pow_(power).sum()
    return total


def _without_fp64(tensors: Sequence[Tensor], power: float) -> Tensor:
    """The device divides each block by its largest magnitude, so that the powers fit fp32. The host multiplies back."""
    blocks = [(index, block) for index, each in enumerate(tensors) for block in each.reshape(-1).split(_GPU_BLOCK)]
    numbers: list[Tensor] = []
    for _, block in blocks:
        sizes = block.abs().float()
        unit = (sizes.max() if len(sizes) else sizes.sum()).clamp_(*_UNITS)
        numbers += unit, sizes.div_(unit).pow_(power).sum()
    units, sums = torch.stack(numbers).cpu().double().view(-1, 2).unbind(1)
    owners = torch.tensor([index for index, _ in blocks], device="cpu")
    return sums.new_zeros(len(tensors)).index_add_(0, owners, units**power * sums)


def _packed_sums(tensors: list[Tensor], power: float) -> Sequence[Tensor]:
    sizes = [tensor.numel() for tensor in tensors]
    packed = torch.empty(sum(sizes), dtype=torch.float64, device=tensors[0].device)
    pieces = packed.split_with_sizes(sizes)
    multi_tensor.copy_(pieces, list(map(flattened, tensors)))
    packed.abs_().pow_(power)
    return multi_tensor.norms(pieces, 1, None)
