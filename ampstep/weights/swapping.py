"""Making masters their parameters' `.data` for a while, so that an optimizer or the user can work in fp32."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.torch_internals import local, set_data
from ampstep.storage.conversions import Conversion, Workspace
from ampstep.storage.split import SplitMasters, alike
from ampstep.tensors import multi_tensor
from ampstep.tensors.layout import overlapping
from ampstep.weights.masters import Master
from ampstep.weights.parameters import Slot, keys_of, masters_of


def swap_in(slots: Sequence[Slot], workspace: Workspace) -> None:
    """A split master becomes whole for that time. If this is interrupted, `swap_out` undoes what it has done."""
    for members, split in alike([slot for slot in slots if slot.split_bits]):
        wide = outside_inference_mode(_widened)(split, workspace)
        for slot, master, values in zip(members, masters_of(members), wide, strict=True):
            master.values = slot.distributed(values)
    for master in masters_of(slots):
        master.swap_in()


def _widened(split: SplitMasters, workspace: Workspace) -> list[Tensor]:
    wide = list(map(workspace.like, split.weights))
    workspace.convert(Conversion.of_masters(split, wide))
    return wide


def swap_out(slots: Sequence[Slot], workspace: Workspace, seed: int | None) -> None:
    """Rounds the masters into their weights. Split ones round with the noise of an update's `seed`, or to nearest."""
    swapped = [slot for slot in slots if slot.master is not None and slot.master.is_swapped_in]
    masters = masters_of(swapped)
    try:
        keep_replacements(masters)
        for master in masters:
            master.swap_out()
        round_into_weights(masters)
        for members, split in alike([slot for slot, master in zip(swapped, masters, strict=True) if master.is_split]):
            wide = [local(slot.optimized).detach() for slot in members]
            if seed is None:
                split.store_whole(wide)
            else:
                workspace.convert(Conversion.of_masters(split, wide, keys_of(seed, members)))
            torch.autograd.graph.increment_version([slot.parameter for slot in members])
    finally:
        for master in masters_of(slots):
            if master.is_split and not master.is_swapped_in:
                master.values = None


@torch.no_grad()
def round_into_weights(masters: Iterable[Master]) -> None:
    """Rounds each whole master into its weight, and passes over the split ones."""
    pairs = [
        (local(each.weight), local(each.values)) for each in masters if each.values is not None and not each.is_split
    ]
    multi_tensor.copy_([weight for weight, _ in pairs], [values for _, values in pairs])


def keep_replacements(masters: Iterable[Master]) -> None:
    """Copies what was assigned to a parameter's `.data` into its master, which is then swapped in again."""
    pairs = [(each.weight, each.values) for each in masters if each.values is not None and each.was_replaced]
    new, old = [local(weight).detach() for weight, _ in pairs], [local(values).detach() for _, values in pairs]
    # Where masters overlap, the changes must add up, as they would have if they had been made in place.
    changes = {index: new[index] - old[index] for indices in overlapping(old) for index in indices}
    for index, (weight, values) in enumerate(pairs):
        if index in changes:
            old[index].add_(changes[index])
        else:
            old[index].copy_(new[index])
        set_data(weight, values)
