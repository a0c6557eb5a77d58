"""A drop-in optimizer under wrappers that it was not told of. In `step()` it adds no collective to DDP's."""

import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ampstep._build import Components
from ampstep.compat import distributed_internals
from ampstep.compat.torch_internals import loaded
from ampstep.distributed import collectives, host
from ampstep.distributed.base import Ranks
from ampstep.distributed.comparison import is_same_everywhere
from ampstep.distributed.detect import has_several_ranks, instances_of, wrappers_around
from ampstep.engines.base import ENGINE_VARIABLE
from ampstep.errors import UnsupportedError
from ampstep.tensors.transfers import sendable
from ampstep.weights import low_bits
from ampstep.weights.parameters import ParameterSet

_pairings: "weakref.WeakKeyDictionary[Any, Counter[None]]" = weakref.WeakKeyDictionary()
"""How many drop-in optimizers have met a DDP on each process group. It gives each the same name on all ranks."""


def refuse_norm_of_a_part(plain: Optimizer, parameters: ParameterSet, ranks: Ranks) -> None:
    """Refuses clipping where other ranks have a part of the gradient that the optimizer cannot know of."""
    if not has_several_ranks():
        return
    cause = None
    if any(map(distributed_internals.is_fsdp1_shard, parameters.sources)):
        cause = "FSDP1"
    elif parameters.any_sharded and ranks.size < dist.get_world_size():
        cause = "a device mesh that leaves ranks out"
    for kind, attribute, name in distributed_internals.SPLITTING_OPTIMIZERS:
        if any(getattr(vars(each).get(attribute), "plain", None) is plain for each in instances_of(loaded(*kind))):
            cause = name
    if cause is not None:
        raise UnsupportedError(
            f"max_grad_norm cannot work under {cause}, where the optimizer sees only a part of the gradient. Leave it "
            "out, and use that tool's own clipping."
        )


class Replicas:
    """Keeps DDP's replicas equal. The ranks talk through their store, since under `Join` not all of them update."""

    def __init__(self, inner: Components) -> None:
        self._inner, self._has_looked, self._key = inner, False, ""

    def after_update(self) -> None:
        if self._has_looked:
            return
        self._has_looked = True
        for ddp in wrappers_around(self._inner.parameters.sources)[:1]:
            if isinstance(ddp, DistributedDataParallel):
                self._meet(ddp)

    def _meet(self, ddp: DistributedDataParallel) -> None:
        store, count = (
            distributed_internals.store_of(ddp.process_group),
            _pairings.setdefault(ddp.process_group, Counter()),
        )
        count[None] += 1
        self._key = f"ampstep/optimizer {count[None]}"
        store.add(self._key, 1)
        distributed_internals.ddp_after_join(ddp, partial(_call_if_alive, weakref.WeakMethod(self._after_join)))
        own = self._inner.engines.name
        if (first := store.compare_set(f"{self._key}/engine", "", own).decode()) != own:
            raise UnsupportedError(
                f"This rank updates on the {own} engine, and another on {first}. Engines differ in their last bits, so "
                f"the replicas would part. Set the environment variable {ENGINE_VARIABLE} to the slower on every rank."
            )

    @torch.no_grad()
    def _after_join(self, group: Any, source: int) -> None:
        """`Join` has sent the weights of the rank that trained longest. Its masters and its state follow them."""
        inner, slots = self._inner, self._inner.parameters.slots
        if distributed_internals.store_of(group).add(self._key, 0) < dist.get_world_size(group):
            for slot in slots:  # A rank that has never updated is not here, so all start as that one will.
                low_bits.drop_low_bits(slot.parameter)
            inner.skips.updates = 0
            inner.salt.restore(None, 0)
            return
        device, is_source = slots[0].parameter.device, dist.get_rank(group) == source
        largest = partial(host.largest, group=group, device=device, may_make_group=False)
        updates, salt = largest([inner.skips.updates, inner.salt.value or 0] if is_source else [0, 0])
        inner.skips.updates = int(updates)
        inner.salt.restore(int(salt), 0)
        masters = [each for slot in slots if slot.master is not None and (each := slot.master.stored) is not None]
        states = [
            each for slot in slots for each in inner.parameters.state_of(slot).values() if isinstance(each, Tensor)
        ]
        for tensors in (masters, states):
            if is_same_everywhere(str([(each.shape, each.dtype) for each in tensors]), largest):
                for each in tensors:
                    sent = sendable(each).to(device).contiguous()
                    collectives.broadcast(sent, group, source)
                    each.copy_(sent)


def _call_if_alive(reference: Callable[[], Callable[..., None] | None], *arguments: object) -> None:
    if (method := reference()) is not None:
        method(*arguments)
