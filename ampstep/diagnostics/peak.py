"""The bytes that a run needs for a moment beyond those that it stores: in a backward pass, or in the update."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch.optim import Optimizer

from ampstep.compat.torch_internals import local
from ampstep.distributed.base import Ranks
from ampstep.engines.rules import RULE_OF
from ampstep.engines.torch.batched import SMALLEST_BATCH, STRETCH
from ampstep.engines.torch_fused.blocks import CAPACITY
from ampstep.gradients.arrival import MOST_WAITING
from ampstep.storage.optimizers import Narrowable, narrowable
from ampstep.tensors.batches import LARGE, SHARES
from ampstep.tensors.precision import HALF_DTYPES
from ampstep.tensors.tables import FP32
from ampstep.weights.parameters import ParameterSet, Slot

_PLAIN_TEMPORARIES = 14
"""The fp32 tensors of a batch's size that are alive while plain operations convert the compact formats."""


def in_backward(parameters: ParameterSet, slots: Sequence[Slot], ranks: Ranks, is_added: Callable[[Slot], bool]) -> int:
    """`is_added` tells whether a slot's gradient is added to a sum. If not, it is counted among what is stored."""
    named = () if parameters.model is None else parameters.model.named_parameters(remove_duplicate=False)
    uses: Counter[torch.Tensor] = Counter(each for _, each in named)
    tied = {slot.in_model for slot in slots if uses[slot.in_model] > 1}
    arriving, waiting, batch = [0], 0, 0
    for slot in slots:
        size = local(slot.in_model).numel() * slot.weight_dtype.itemsize
        # Autograd holds both parts of a tied weight's gradient, and their sum.
        arriving.append(0 if slot.sharded else size * (is_added(slot) + 2 * (slot.in_model in tied)))
        if is_added(slot) and (slot.weight_dtype in HALF_DTYPES or slot.storage or slot.sharded):
            is_early = slot.in_model.numel() >= LARGE and (not slot.sharded or slot.sum_host is not None)
            batch, waiting = batch + size * is_early, waiting + size * (not is_early)
    batch = min(batch // SHARES, 2 * MOST_WAITING) if parameters.sum_host is not None else batch // SHARES
    return ranks.peak_in_backward(max(arriving) + batch, waiting, tied)


def in_update(
    optimizer: Optimizer, slots: Sequence[Slot], engine: str, kinds: Callable[[Slot], dict[str, int]], is_summed: bool
) -> int:
    """`engine` is the step's. On the meta device the run is taken to be on a GPU that has the kernels."""
    device, has_rule = local(slots[0].in_model).device.type, type(optimizer) in RULE_OF
    is_compact, sizes = any(slot.storage for slot in slots), [local(slot.in_model).numel() for slot in slots]
    has_kernels = device == "meta" or engine in ("numba", "triton")
    if has_rule and has_kernels:
        return 0
    if has_rule and engine == "torch-fused" and not is_compact:
        return 6 * min(CAPACITY[device], sum(sizes))
    stretch, widened = min(STRETCH.get(device, STRETCH["other"]), sum(sizes)), 0
    if is_compact or slots[0].state_host is not None:
        batch = stretch if has_rule else max(*sizes, min(sum(sizes), max(sum(sizes) // SHARES, SMALLEST_BATCH)))
        largest = max(slots, key=lambda slot: slot.in_model.numel())
        has_split_master = largest.storage is not None and largest.weight_dtype is torch.bfloat16
        widened = 4 * batch * (1 + has_split_master + sum(kind != FP32 for kind in kinds(largest).values()))
    else:
        batch = sum(sizes)
        widened = 2 * batch * (not is_summed and slots[0].weight_dtype in HALF_DTYPES)
    # On a GPU, most of torch's optimizers make their temporaries for all tensors at once.
    at_once = batch if device != "cpu" and optimizer.defaults.get("foreach", False) is None else min(batch, max(sizes))
    own = (narrowable(optimizer) or Narrowable()).temporaries * at_once
    return widened + max(own, 4 * _PLAIN_TEMPORARIES * stretch * (is_compact and has_rule))
