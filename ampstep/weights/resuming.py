"""From `step.load_state_dict()` to the next update, each saved master waits for the model to have its weight."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from ampstep._log import Log
from ampstep.compat.torch_internals import local
from ampstep.errors import list_names
from ampstep.storage.checksum import checksum_of
from ampstep.weights.master import Master
from ampstep.weights.parameters import Slot, masters_of
from ampstep.weights.saved_master import SavedMaster


def begin(saved: Mapping[Slot, SavedMaster | None]) -> None:
    """Lets each saved master wait, and clears the live one's low bits. `None` means that the checkpoint has none."""
    for slot, each in saved.items():
        slot.saved = each
        if slot.master is not None:
            slot.master.is_resuming = each is not None
            slot.master.drop_low_bits()


def forget(slots: Iterable[Slot]) -> None:
    """Drops the masters that are waiting, since a checkpoint is about to be loaded again."""
    for slot in slots:
        if (saved := slot.saved) is not None:
            saved.put_back_ties(local(_weight_of(slot)).data)
        slot.saved = None
        if slot.master is not None:
            slot.master.is_resuming = False


def begin_again(slots: Iterable[Slot]) -> None:
    """The model is about to be loaded, so the masters that have been restored must wait for their weights again."""
    again = {}
    for slot in slots:
        saved = slot.saved
        if saved is None and slot.master is not None and slot.master.is_resuming and not slot.master.is_averaged:
            saved = SavedMaster.of(slot.master)
            again[slot] = replace(saved, values=None if saved.values is None else saved.values.to("cpu", copy=True))
        elif saved is not None and saved.was_found:
            again[slot] = replace(saved, was_found=False, last_seen=None)
    begin(again)


def restore(slots: Iterable[Slot], shared: Iterable[Master] = ()) -> None:
    """Restores the masters whose weights the model has by now, and other steps' masters on the same memory."""
    for slot, saved in _waiting(slots):
        slot.saved = saved.restore(_weight_of(slot), slot.master)
    for master in shared:
        if master.saved is not None and not master.is_averaged:
            master.saved = master.saved.restore(master.weight, master)


def copy_waiting(slots: Iterable[Slot]) -> None:
    """The user may overwrite the state that was loaded, so the masters that have to wait get their own memory."""
    for _, saved in _waiting(slots):
        saved.values = None if saved.values is None else saved.values.clone()


def renew_checksums(slots: Iterable[Slot]) -> None:
    """Swapping masters in or out changes what the parameters hold, which must not be taken for a load or an edit."""
    for slot, saved in _waiting(slots):
        if saved.last_seen is not None:
            saved.last_seen = checksum_of(local(_weight_of(slot)))


def end(slots: Sequence[Slot], log: Log, shared: Iterable[Master] = ()) -> None:
    """Before an update: drops the masters that are still waiting, and warns of those whose weights never came."""
    names = []
    for slot, saved in _waiting(slots):
        slot.saved = None
        if saved.is_recognisable and not saved.was_found:
            names.append(slot.name)
    for master in (*masters_of(slots), *shared):
        master.is_resuming = master.saved is not None
    if names:
        log.warn(
            "other weights",
            f"These weights are not the ones that were saved with the step's checkpoint: {list_names(names)}. They "
            "keep their values, and start without their masters' low bits. Was the model loaded? Call "
            "model.load_state_dict() with the state from the same moment, before the first update.",
        )


def _weight_of(slot: Slot) -> Tensor:
    return slot.parameter if slot.master is None else slot.master.weight


def _waiting(slots: Iterable[Slot]) -> Iterator[tuple[Slot, SavedMaster]]:
    for slot in slots:
        saved = slot.saved
        if saved is not None and not (slot.master is not None and slot.master.is_averaged):
            yield slot, saved
