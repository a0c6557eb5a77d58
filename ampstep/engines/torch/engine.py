"""The engine that serves every optimizer and device, and is the reference for the others."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ampstep.compat import torch_internals
from ampstep.engines.base import Update, kept_share
from ampstep.engines.torch import fused_option
from ampstep.gradients.closed_window import Gradients, any_sparse, real_values_of
from ampstep.storage.sums import decode_into, decoded_pieces, is_coded
from ampstep.tensors import multi_tensor
from ampstep.tensors.devices import widest_float
from ampstep.tensors.merging import Merge
from ampstep.tensors.precision import HALF_DTYPES, dtypes_of
from ampstep.tensors.transfers import moved, upload
from ampstep.weights.parameters import Group

# torch's CPU norm sums in fp32 from end to end, which is 0.4% off on 50M elements. Longer tensors go in blocks.
_SHORT = 2**15
_BLOCK = 2**17

_NORM_IN_FP32 = HALF_DTYPES | {torch.float32}

_device, _is_cpu = attrgetter("device"), attrgetter("is_cpu")


def measure(gradients: Gradients, peaks: bool) -> Tensor:
    """Each gradient's sum of squares, and then with `peaks` each one's largest magnitude. There must be a gradient."""
    tensors = gradients.tensors
    dtypes = dtypes_of(tensors)
    if any_sparse(tensors) or any(dtype.is_complex for dtype in dtypes):
        tensors = list(map(real_values_of, tensors))
    on_one_device = all(map(_is_cpu, tensors)) or len(set(map(_device, tensors))) == 1
    if on_one_device and (len(dtypes) == 1 or dtypes <= _NORM_IN_FP32):
        return _measure_alike(tensors, peaks, torch.float32 if dtypes & HALF_DTYPES else None)
    kinds = multi_tensor.indices_by_kind(tensors)
    parts = [measure(Gradients([], [tensors[index] for index in indices]), peaks) for indices in kinds]
    # The parts are joined on a GPU if there is one, because joining them on the host would be one more wait.
    home = next((part.device for part in parts if not part.is_cpu), parts[0].device)
    return interleave(parts, kinds, home)


def interleave(parts: list[Tensor], indices: list[list[int]], home: torch.device) -> Tensor:
    """Joins what `measure` gave for several sets of tensors. `indices` has each set's positions in the result."""
    rows = [moved(part.view(-1, len(members)), home) for part, members in zip(parts, indices, strict=True)]
    order = torch.tensor([index for members in indices for index in members], device="cpu").argsort()
    return torch.cat(rows, dim=1)[:, moved(order, home)].reshape(-1)


def _measure_alike(tensors: list[Tensor], peaks: bool, wide: torch.dtype | None) -> Tensor:
    first = tensors[0]
    if is_coded(first):
        return _measure_coded(tensors, peaks)
    if first.is_cpu and max(map(Tensor.numel, tensors)) > _SHORT:
        tensors_or_norms = [_blocked_norm(tensor) if tensor.numel() > _SHORT else tensor for tensor in tensors]
        norms = multi_tensor.norms(tensors_or_norms, 2, wide)
    else:
        norms = multi_tensor.norms(tensors, 2, wide)
    rows = [torch.stack(list(norms)).to(widest_float(first.device)).square_()]
    if peaks:
        filled = [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in tensors]
        largest = map(_peak, filled) if first.is_cpu else multi_tensor.norms(filled, math.inf, wide)
        rows.append(torch.stack(list(largest)).to(rows[0].dtype))
    return torch.cat(rows) if peaks else rows[0]


def _measure_coded(tensors: list[Tensor], peaks: bool) -> Tensor:
    device = tensors[0].device
    rows = torch.zeros(1 + peaks, len(tensors), dtype=widest_float(device), device=device)
    for indices, pieces in decoded_pieces(tensors):
        found, places = _measure_alike(pieces, peaks, None).view(len(rows), -1), upload(indices, torch.int64, device)
        rows[0].index_add_(0, places, found[0])  # No index comes twice, so a GPU adds in a fixed order.
        if peaks:
            rows[1].index_copy_(0, places, torch.maximum(rows[1].index_select(0, places), found[1]))
    return rows.view(-1)


def _blocked_norm(tensor: Tensor) -> Tensor:
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    blocks: Iterable[Tensor] = tensor.reshape(-1).split(_BLOCK)
    if tensor.dtype in HALF_DTYPES:
        blocks = map(Tensor.float, blocks)
    return torch.stack([block.dot(block) for block in blocks]).sum().sqrt()


def _peak(tensor: Tensor) -> Tensor:
    # On a CPU this is several times faster than the infinity norm.
    low, high = tensor.aminmax()
    return torch.maximum(-low, high)


def merge(how: Merge, wide: Sequence[Tensor], narrow: Sequence[Tensor], batch: object = None) -> None:
    if not narrow:
        return
    if how is Merge.COPY and is_coded(narrow[0]):
        decode_into(wide, narrow)
    elif how is Merge.COPY:
        multi_tensor.copy_(wide, narrow)
    elif how is Merge.ADD:
        # On a CPU, torch adds by way of an fp32 copy of the whole addend.
        pairs = [pair for both in zip(wide, narrow, strict=True) for pair in _in_blocks(*both) or [both]]
        multi_tensor.add_([total for total, _ in pairs], [addend for _, addend in pairs])
    else:
        for master, weight in zip(wide, narrow, strict=True):
            for exact, rounded in _maybe_edited(master, weight):
                torch.where(exact.to(rounded.dtype) == rounded, exact, rounded, out=exact)


def _in_blocks(wide: Tensor, narrow: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Splits both tensors into matching blocks if they are long, contiguous and on a CPU. Otherwise it returns []."""
    if not (wide.is_cpu and wide.numel() > _SHORT and wide.is_contiguous() and narrow.is_contiguous()):
        return []
    return list(zip(wide.view(-1).split(_BLOCK), narrow.view(-1).split(_BLOCK), strict=True))


def _maybe_edited(master: Tensor, weight: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the parts of a master and its weight that may differ, since `where` is slow on a CPU.

    A long CPU tensor is compared block by block, which costs no wait there. Any other is yielded whole.
    """
    if not (blocks := _in_blocks(master, weight)):
        yield master, weight
    for exact, rounded in blocks:
        # Four elements are compared at a time, if the block's length and offset allow it.
        bits = torch.int64 if len(rounded) % 4 == rounded.storage_offset() % 4 == 0 else torch.int16
        if not torch.equal(exact.to(rounded.dtype).view(bits), rounded.view(bits)):
            yield exact, rounded


def apply(update: Update) -> None:
    """Runs the optimizers. The gradients must be editable, and masters must stand in for their parameters."""
    gradients = update.gradients
    unfused = fused_option.make_safe(update)
    gradients.multiply(update.factors, update.limit)
    update.parameters.set_grads(gradients.slots, [slot.parameter for slot in gradients.slots], gradients.tensors)
    decay(update)
    with _overridden(update, unfused):
        for optimizer in update.optimizers:
            optimizer.step()


def decay(update: Update) -> None:
    if update.decay is None:
        return
    by_group: dict[int, list[Tensor]] = {}
    for slot in update.gradients.slots:
        if slot.decays and update.decay[slot.group]:
            by_group.setdefault(slot.group, []).append(torch_internals.local(slot.parameter))
    with torch.no_grad():
        for index, weights in by_group.items():
            multi_tensor.mul_(weights, kept_share(update.parameters.groups[index], update.decay[index]))


def run_optimizer(update: Update, optimizer: Optimizer, closure: Callable[[], Any]) -> None:
    """Runs `optimizer.step(closure)`, for an optimizer that re-evaluates the loss."""
    with _overridden(update, ()):
        optimizer.step(closure)


@contextmanager
def _overridden(update: Update, unfused: Collection[int]) -> Iterator[None]:
    """Changes options of the groups for the length of one update."""
    kept: list[tuple[Group, str, object]] = []
    try:
        for index, group in enumerate(update.parameters.groups):
            for option, value in _overrides(update, group, index in unfused).items():
                kept.append((group, option, group[option]))
                group[option] = value
        yield
    finally:
        for group, option, value in kept:
            group[option] = value


def _overrides(update: Update, group: Group, unfused: bool) -> dict[str, object]:
    options: dict[str, object] = {}
    if update.decay is not None and group.get("weight_decay"):
        options["weight_decay"] = 0.0
    if unfused:
        options["fused"] = False
        # New step counts must be on the GPU, where the fused kernel will look for them.
        if "capturable" in group and all(each.is_cuda for each in group["params"]):
            options["capturable"] = True
    # On a GPU torch would choose `foreach`, and then fail on DTensors beside plain parameters.
    is_left_to_torch = update.parameters.any_sharded and group.get("foreach", False) is None and not group.get("fused")
    if is_left_to_torch and len(set(map(torch_internals.is_dtensor, group["params"]))) > 1:
        options["foreach"] = False
    return options
