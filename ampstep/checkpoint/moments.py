"""Compact optimizer state in a checkpoint, where it must not depend on a layout in memory or on a sharding."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ampstep.checkpoint import tensors
from ampstep.checkpoint.outline import damaged
from ampstep.compat.torch_internals import local
from ampstep.storage import formats
from ampstep.storage.moments import DTYPES, Moment, decode
from ampstep.storage.packs import blocks_in
from ampstep.tensors.tables import BF16, FP32, SIGNED8
from ampstep.weights.parameters import Slot

_CPU = torch.device("cpu")
_KINDS = {str(dtype): kind for kind, dtype in DTYPES.items() if kind != FP32}


def to_save(
    state: dict[str, Any], slot: Slot, kinds: Mapping[str, int]
) -> tuple[dict[str, Any], dict[str, Tensor | None], set[str], list[str]]:
    """Returns `state` with each moment under its plain key, each compact moment's scales, the keys of copies, and
    those of the moments that share their codes.

    The blocks of 8-bit codes follow the order of memory, which only a whole, contiguous tensor is sure to have again
    when it is loaded. Other tensors are saved as bf16, which holds every code's value.
    """
    state, scales, copies, paired = dict(state), {}, set(), []
    for key in kinds:
        if (moment := Moment.find(state, key)) is None:
            continue
        moment.check(key, slot)
        if moment.kind == FP32 or moment.values.shape != local(slot.parameter).shape:
            moment.put(state, key, slot)  # If the user has put values beside the codes, this drops the codes.
            continue
        if not slot.parameter.ndim:
            moment = moment.converted(moment.values, FP32, _CPU)
            copies.add(key)
        elif moment.scales is not None and (slot.sharded or not moment.values.is_contiguous()):
            moment = moment.converted(moment.values, BF16, _CPU)
            copies.add(key)
        Moment(moment.values).put(state, key, slot)
        if moment.kind != FP32:
            scales[key] = moment.scales
        paired += [key] * bool(moment.part)
    return state, scales, copies, paired


def check_scales(scales: object, dtype: str | None, slot: Slot, path: str) -> None:
    if dtype not in _KINDS:
        raise damaged(f"{path} is for a tensor of dtype {dtype}")
    expected = None if _KINDS[dtype] < SIGNED8 else (torch.int16, (blocks_in(slot.parameter.numel()),))
    if ((scales.dtype, scales.shape) if isinstance(scales, Tensor) else scales) != expected:
        raise damaged(f"{path} does not go with a {dtype} tensor of shape {tuple(slot.parameter.shape)}")


def loaded(value: Tensor, scales: Tensor | None, dtype: str, slot: Slot, kind: int, part: int) -> Moment:
    """This rank's part of a saved moment, in the format `kind`. `dtype` is the one that `value` was saved with."""
    values, like = tensors.shard_of(value, slot).detach(), local(slot.parameter)
    if scales is None:
        return Moment(values).converted(like, kind, slot.state_host)
    codes = values.to(DTYPES[_KINDS[dtype]]).contiguous()
    if not slot.sharded:
        return Moment(codes, scales.to(codes.device).contiguous(), part).converted(like, kind, slot.state_host)
    each = scales.repeat_interleave(formats.BLOCK)[: value.numel()].view(value.shape)
    own = tensors.shard_of(each, slot).to(codes.device, torch.int32)
    return Moment(decode(codes.int(), own, part or _KINDS[dtype])).converted(like, kind, slot.state_host)
