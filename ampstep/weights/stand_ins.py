"""Making a master its parameter's `.data` for a while."""

from collections.abc import Callable, Iterable

from torch import Tensor

from ampstep.compat.torch_internals import get_data, local, set_data
from ampstep.tensors.layout import buffer_of
from ampstep.weights.masters import write_masters
from ampstep.weights.parameters import Slot

WeightOf = Callable[[Slot], Tensor]


def lend(slots: Iterable[Slot], weight_of: WeightOf, set_aside: dict[Slot, Tensor]) -> None:
    """Puts the 16-bit weights into `set_aside` one by one, so that an interrupted call can be undone."""
    for slot in slots:
        weight = weight_of(slot)
        weight.grad = None
        set_aside[slot] = get_data(weight)
        set_data(weight, slot.target)


def take_back(weight_of: WeightOf, set_aside: dict[Slot, Tensor]) -> list[Slot]:
    """Empties `set_aside`, and returns its slots. Their weights are still as they were before."""
    slots = list(set_aside)
    adopt_assigned(slots, weight_of)
    for slot in slots:
        weight = weight_of(slot)
        weight.grad = None
        set_data(weight, set_aside.pop(slot))
    return slots


def adopt_assigned(slots: Iterable[Slot], weight_of: WeightOf) -> None:
    """What was assigned to a `.data` goes into its master, which then stands in again."""
    if assigned := [slot for slot in slots if was_assigned(slot, weight_of(slot))]:
        write_masters(assigned, list(map(weight_of, assigned)))
        for slot in assigned:
            set_data(weight_of(slot), slot.target)


def was_assigned(slot: Slot, weight: Tensor) -> bool:
    """SAM and others assign to `.data` rather than write into it."""
    shown, master = local(weight), local(slot.target)
    return shown.data_ptr() != master.data_ptr() or buffer_of(shown) != buffer_of(master)
