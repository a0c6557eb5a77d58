"""From `step.load_state_dict()` to the next update, each saved master waits for the model to have its weight."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from ampstep._log import Log
from ampstep.compat.torch_internals import local
from ampstep.errors import list_names
from ampstep.storage.checksum import checksum_of
from ampstep.weights.parameters import Slot
from ampstep.weights.saved_master import SavedMaster


def begin(saved: Mapping[Slot, SavedMaster | None]) -> None:
    """Until its weight is found, a master has no low bits. With `None`, the checkpoint has none for it."""
    for slot, each in saved.items():
        (slot.master or slot).saved = each
        if slot.master is not None:
            slot.master.drop_low_bits()


def begin_again(slots: Iterable[Slot]) -> None:
    """The model is about to be loaded, so the masters that have been restored must wait for their weights again."""
    again = {}
    for slot in slots:
        saved = (slot.master or slot).saved
        if saved is None and slot.master is not None and not slot.master.is_averaged:
            saved = SavedMaster.of(slot.master)
            again[slot] = replace(saved, values=None if saved.values is None else saved.values.to("cpu", copy=True))
        elif saved is not None and saved.was_found:
            again[slot] = replace(saved, was_found=False, last_seen=None)
    begin(again)


def restore(slots: Iterable[Slot]) -> None:
    """Restores the masters whose weights the model has by now."""
    for slot, saved in _waiting(slots):
        if saved.restore(_weight_of(slot), slot.master):
            (slot.master or slot).saved = None


def copy_waiting(slots: Iterable[Slot]) -> None:
    """The user may overwrite the state that was loaded, so the masters that have to wait get their own memory."""
    for _, saved in _waiting(slots):
        saved.values = None if saved.values is None else saved.values.clone()


def note_own_writes(slots: Iterable[Slot]) -> None:
    """Swapping masters in or out changes what the parameters hold, and that is neither a load nor an edit."""
    for slot, saved in _waiting(slots):
        if saved.last_seen is not None:
            saved.last_seen = checksum_of(local(_weight_of(slot)))


def end(slots: Iterable[Slot], log: Log) -> None:
    """An update is about to be made, so what the model holds now is the run's weights."""
    names = []
    for slot, saved in _waiting(slots):
        (slot.master or slot).saved = None
        if saved.is_checked and not saved.was_found:
            names.append(slot.name)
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
        saved = (slot.master or slot).saved
        if saved is not None and not (slot.master is not None and slot.master.is_averaged):
            yield slot, saved
