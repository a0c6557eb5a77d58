"""Tensors of a parameter's shape. They stay outside the seals, where a distributed checkpoint can reshard them."""

from typing import Any

import torch
from torch import Tensor

from ampstep.checkpoint.outline import damaged, describe, mismatch
from ampstep.compat import torch_internals
from ampstep.compat.dcp_template import as_plain
from ampstep.compat.torch_internals import local
from ampstep.tensors.transfers import sendable
from ampstep.weights.parameters import Slot

_ADVICE = (
    "torch.distributed.checkpoint loads another storage only into a step that has not updated yet: build a new one."
)
_HOLD_EXACTLY = {
    "torch.bfloat16": (torch.float32,),
    "torch.float16": (torch.float32,),
    "torch.int16": (torch.float32,),
    "torch.int8": (torch.float32, torch.bfloat16, torch.int16),
    "torch.uint8": (torch.float32, torch.bfloat16),
}


def checked(value: object, slot: Slot, path: str, dtype: str, is_compact: bool = False) -> Tensor:
    """Returns `value` if it fits the slot's parameter and has `dtype`, which it was saved with.

    Compact values may have a wider dtype, since `torch.distributed.checkpoint` may have loaded them into such a tensor.
    """
    if not isinstance(value, Tensor) or value.shape != slot.parameter.shape or value.is_meta:
        raise damaged(f"{path} is {describe(value)}, and the parameter's shape is {tuple(slot.parameter.shape)}")
    if value.layout is not torch.strided:
        raise damaged(f"{path} is sparse, and was saved dense")
    value = as_plain(value)
    if not local(value).numel() and isinstance(saved := getattr(torch, dtype.removeprefix("torch."), 0), torch.dtype):
        value = value.to(saved)  # Nothing was copied into an empty template, so it has kept its own dtype.
    if str(value.dtype) != dtype and not (is_compact and value.dtype in _HOLD_EXACTLY.get(dtype, ())):
        found = f"{path} is {value.dtype}, and was saved as {dtype}"
        raise mismatch(found, _ADVICE) if is_compact or slot.storage is not None else damaged(found)
    if torch_internals.is_dtensor(value) and _spread(value) != _spread(slot.parameter):
        raise mismatch(
            f"{path} is sharded in another way, or is another rank's shard",
            "Load each rank's own file, or use torch.distributed.checkpoint.",
        )
    return value


def _spread(tensor: Any) -> object:
    if not torch_internals.is_dtensor(tensor):
        return None
    # A pickled DTensor's mesh remembers which rank saved it.
    places = zip(tensor.device_mesh.get_coordinate(), tensor.placements, strict=True)
    own = [at for at, placement in places if not placement.is_replicate()]
    return tensor.placements, tuple(tensor.device_mesh.shape), local(tensor).shape, own


def placed_like(value: Tensor, slot: Slot, dtype: torch.dtype, device: str | None = None) -> Tensor:
    """A copy of `value` with the parameter's memory format and sharding, and by default on its device."""
    placed = slot.empty(dtype, device)
    local(placed).copy_(shard_of(value, slot).detach())
    return placed


def moved_with_class(value: Tensor, slot: Slot) -> Tensor:
    """A copy of a tensor subclass, such as 8-bit state, on the slot's device. `placed_like` would make it plain."""
    shard, device = shard_of(value, slot).detach(), local(slot.parameter).device
    return slot.distributed(torch_internals.copy_to(shard, device))


def shard_of(value: Tensor, slot: Slot) -> Tensor:
    """This rank's part of `value`, which may be whole or sharded already."""
    if slot.sharded and not torch_internals.is_dtensor(value):
        from torch.distributed.tensor import distribute_tensor

        like: Any = slot.parameter
        return local(distribute_tensor(sendable(value), like.device_mesh, like.placements)).to(value.dtype)
    return local(value)
