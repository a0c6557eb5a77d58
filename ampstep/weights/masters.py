"""Giving 16-bit weights their masters. One piece of memory has one master, however many slots reach it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ampstep.compat.torch_internals import local
from ampstep.tensors.layout import is_dense, overlapping, place_of, same_order, span_of
from ampstep.weights import split_masters
from ampstep.weights.parameters import Slot


def give_masters(slots: Sequence[Slot], others: Sequence[Slot]) -> set[Slot]:
    """Gives a fitting master to each of `slots`, whose weights are new or have moved. It keeps the low bits they had.

    Masters overlap exactly as the weights do, also with those of `others`. Returns the slots that share one.
    """
    everyone, wanted = list(dict.fromkeys([*slots, *others])), set(slots)
    sharing: set[Slot] = set()
    for indices in overlapping([local(slot.parameter) for slot in everyone]):
        members = [everyone[index] for index in indices]
        if not wanted.isdisjoint(members):
            _give(sorted(members, key=_how_current))
            sharing.update(members)
    for slot in slots:
        if slot not in sharing:
            _give([slot])
    return sharing


def _give(slots: list[Slot]) -> None:
    """The master is split only if all ask for that, and have the very same parameter."""
    bits = list(map(split_masters.wanted_bits, slots))
    if all(bits) and all(slot.parameter is slots[0].parameter for slot in slots):
        split_masters.give(slots, max(bits))
        return
    for slot in slots:
        split_masters.make_whole(slot)
    if len(slots) > 1:
        _share(slots)
    else:
        _assign(slots[0], _fitting_master(slots[0]), shared=False)


def _how_current(slot: Slot) -> tuple[bool, bool]:
    """A master that is in use on this memory beats one that comes from elsewhere, and that beats none."""
    return slot.place is not None, is_in_place(slot)


def is_in_place(slot: Slot) -> bool:
    """Whether the weight is where it was when it got its master."""
    return slot.place == place_of(local(slot.parameter))


def _share(slots: list[Slot]) -> None:
    """Where masters disagree, the last wins."""
    weights = [local(slot.parameter) for slot in slots]
    if len(set(map(place_of, weights))) == 1:
        master = _fitting_master(slots[-1])
        for slot in slots:
            # A tensor of its own for each slot: hooks find a gradient on each, and its version tells of their edits.
            own = slot.master
            has_it = own is not None and place_of(local(own)) == place_of(local(master))
            _assign(slot, own if own is not None and has_it else master.data, shared=True)
        return
    spans = [span for span in map(span_of, weights) if span is not None]
    start, end, width = min(span[1] for span in spans), max(span[2] for span in spans), weights[0].element_size()
    block = torch.zeros((end - start) // width, dtype=torch.float32, device=weights[0].device)
    for slot, weight in zip(slots, weights, strict=True):
        view = block.as_strided(weight.shape, weight.stride(), (weight.data_ptr() - start) // width)
        _assign(slot, slot.distributed(view.copy_(local(_values(slot))).data), shared=True)


def _fitting_master(slot: Slot) -> Tensor:
    """The master that the slot has, unless it has another layout or stays with the memory that the weight has left."""
    weight, values = slot.parameter, _values(slot)
    if values is slot.master and (is_in_place(slot) or not slot.shares_master):
        ours, theirs = local(values), local(weight)
        if ours.device == theirs.device and (same_order(ours, theirs) or not is_dense(theirs)):
            return values
    return torch.empty_like(weight, dtype=torch.float32, requires_grad=False).copy_(values)


def _values(slot: Slot) -> Tensor:
    master = slot.master
    return slot.parameter.detach() if master is None or master.shape != slot.parameter.shape else master


def _assign(slot: Slot, master: Tensor, shared: bool) -> None:
    slot.master, slot.place, slot.shares_master = master, place_of(local(slot.parameter)), shared


def write_masters(slots: Sequence[Slot], values: Sequence[Tensor]) -> None:
    """Where masters overlap, the changes to them add up, as they would have if they had been made in place."""
    masters, new = [local(slot.target).detach() for slot in slots], [local(each).detach() for each in values]
    changes = {index: new[index] - masters[index] for indices in overlapping(masters) for index in indices}
    for index, master in enumerate(masters):
        if index in changes:
            master.add_(changes[index])
        else:
            master.copy_(new[index])
