"""Watching a model's layers, which may load their weights or get new ones in their place."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from ampstep.compat.torch_internals import local
from ampstep.storage.split import nearest_weights
from ampstep.tensors.layout import is_plain
from ampstep.tensors.precision import HALF_DTYPES
from ampstep.tensors.shards import named_shard, shard_name
from ampstep.weights import low_bits
from ampstep.weights.kept import ATTRIBUTE, Kept, keep, kept_with


class _Watch(NamedTuple):
    records: dict[str, tuple[int, Kept]]
    """The id and the record of each 16-bit weight, by its name in the layer."""
    hooks: tuple[RemovableHandle, ...]


_watches: WeakKeyDictionary[nn.Module, _Watch] = WeakKeyDictionary()


def watch(model: nn.Module) -> None:
    """From now on loads into `model` reach its masters. Weights that have replaced others get those ones' low bits."""
    for layer in model.modules():
        if not (weights := dict(layer.named_parameters(recurse=False))) or isinstance(layer, torch.jit.ScriptModule):
            continue
        old = _watches.get(layer, _Watch({}, ()))
        for name in weights.keys() & old.records.keys():
            _hand_over(*old.records[name], weights[name])
        # The hooks are registered anew, to come after the one with which FSDP gives a layer its shards back.
        for handle in old.hooks:
            handle.remove()
        hooks = (
            layer.register_load_state_dict_pre_hook(_Hook(_before_load)),
            layer.register_load_state_dict_post_hook(_Hook(_after_load)),
        )
        halves = {name: each for name, each in weights.items() if each.dtype in HALF_DTYPES and not is_lazy(each)}
        _watches[layer] = _Watch({name: (id(each), keep(each)) for name, each in halves.items()}, hooks)


def _hand_over(old_id: int, old: Kept, weight: Tensor) -> None:
    """`fully_shard` replaces a layer's weights, and `swap_tensors` takes a weight's attributes away."""
    if kept_with(weight) is not None or weight.dtype not in HALF_DTYPES:
        return
    if id(weight) == old_id:
        vars(weight)[ATTRIBUTE] = old
    elif (values := old.stored if old.unrounded is None else old.unrounded) is not None:
        if values.shape == weight.shape and (shard := shard_name(weight)) is not None:
            values = named_shard(values, shard)
        if values is not None and values.shape == local(weight).shape:
            low_bits.note_rounding(weight, values)


class _Hook:
    """A copy of it does nothing and names only Python's own library, so a pickled model does not need this package."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (nullcontext(), "__exit__")


def _before_load(layer: nn.Module, state: dict[str, Any], prefix: str, metadata: Mapping[str, Any], *_: Any) -> None:
    for name, weight in layer.named_parameters(recurse=False):
        incoming = state.get(prefix + name)
        if not isinstance(incoming, Tensor) or metadata.get("assign_to_params_buffers"):
            continue
        if not (is_lazy(weight) or weight.is_meta or incoming.is_meta) and local(incoming).shape == local(weight).shape:
            low_bits.before_load(weight, local(incoming).detach())
            if incoming.dtype is torch.float32 and is_plain(incoming) and _has_split_master(weight):
                # torch would round ties another way, and a checkpoint's low bits would then not find their weight.
                state[prefix + name] = nearest_weights(incoming.detach())


def _has_split_master(weight: Tensor) -> bool:
    master = None if (kept := kept_with(weight)) is None else kept.master()
    return master is not None and master.low is not None and weight.dtype is torch.bfloat16


def _after_load(layer: nn.Module, _: object) -> None:
    for weight in layer.parameters(recurse=False):
        low_bits.after_load(weight)
