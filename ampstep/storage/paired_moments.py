"""Storing both of Adam's moments in the format of `pairs.py`, in plain torch operations."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ampstep.storage import formats, pairs
from ampstep.storage.moments import Moment, Moments
from ampstep.storage.packs import Pack, packs_of
from ampstep.storage.split import in_order_of
from ampstep.tensors.layout import same_order
from ampstep.tensors.offload import Home
from ampstep.tensors.tables import BF16, PAIRED_FIRST, Table


class Step(NamedTuple):
    """The numbers of the update that `pairs.settled` takes."""

    step_size: float
    unbias: float
    eps: float
    later_steps: float
    longest: float


def store(targets: Sequence[Moment], pack: Pack, first: Tensor, second: Tensor, noise: Tensor) -> Tensor:
    """Returns the first moment as it has been stored."""
    top = pairs.top_of(pack.without_filling(formats.as_bits(second) & formats.MAGNITUDE).amax(1, keepdim=True))
    code = pairs.store_second(second, top, noise)
    root = pairs.root_of(pairs.load_second(code, top))
    ratio = pairs.ratio_of(first, root)
    scale = pairs.scale_of_pair(top, pack.without_filling(ratio).amax(1, keepdim=True))
    high_bits, stored_first = pairs.store_first(first, ratio, root, scale)
    pack.write_scales([each.scales for each in targets if each.scales is not None], scale)
    pack.write_bits([each.values for each in targets], code | high_bits)
    found: Tensor = stored_first
    return found


def paired(first: Moment, second: Moment, like: Tensor, home: Home) -> Moment:
    """Both moments, from any format and device, rounded to nearest and laid out like `like`."""
    new, readers = Moment.empty(like, PAIRED_FIRST, home), []
    for moment in (first, second):
        if moment.scales is not None and not same_order(moment.values, new.values):
            moment = moment.converted(moment.values, BF16)
        readers.append(Moments([moment._replace(values=in_order_of(new.values, moment.values.detach()))]))
    for pack in packs_of([new.values]):
        store([new], pack, readers[0].load(pack), readers[1].load(pack), pack.noise(None))
    return new


@torch.no_grad()
def narrow(
    targets: Sequence[Moment],
    moments: Sequence[Sequence[Tensor]],
    weights: Sequence[Tensor],
    keys: Table,
    step: Step | None,
) -> None:
    """Stores the fp32 `moments` that torch's own update has left, and then mends its fp32 `weights` for that."""
    firsts, seconds, ordered = (
        [in_order_of(target.values, each.detach()) for target, each in zip(targets, tensors, strict=True)]
        for tensors in (*moments, weights)
    )
    for pack in packs_of(firsts):
        first, second = pack.read(firsts), pack.read(seconds)
        stored_first = store(targets, pack, first, second, pack.noise(keys))
        if step is not None:
            pack.write(ordered, pairs.settled(pack.read(ordered), first, stored_first, second, *step, 1))
    for weight, copy in zip(weights, ordered, strict=True):
        if copy.data_ptr() != weight.data_ptr():
            weight.copy_(copy)
