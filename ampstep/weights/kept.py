"""The record that keeps a weight's low bits for as long as the weight lives, with or without a step."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from torch import Tensor

from ampstep.weights.saved_master import SavedMaster

if TYPE_CHECKING:
    from ampstep.weights.masters import Master

ATTRIBUTE = "_ampstep_low_bits"

held: WeakValueDictionary[int, Kept] = WeakValueDictionary()
"""The records whose masters some step holds, by the weight's id. torch refuses to swap a weakly referenced weight."""


class Kept:
    """An attribute of the weight. It does not refer to the weight, so a deleted model is freed at once.

    All of its tensors are on the host, and are this rank's part.
    """

    def __init__(self) -> None:
        self.master: Callable[[], Master | None] = lambda: None
        """A weak reference to the master, while some step holds that."""
        self.parked: Tensor | None = None
        """The master while no step holds it: its fp32 values, or the low bits of a split one."""
        self.unrounded: Tensor | None = None
        """The fp32 values that a cast or a load has rounded into the weight, until a master has taken them."""
        self.saved: SavedMaster | None = None
        """A checkpoint's master, until the model has the weight that was saved with it."""
        self.is_resuming = False
        """A step's checkpoint has had a master for this weight, and there has been no update since."""
        self.fits_checksum: int | None = None
        """The checksum of the weight that the low bits belong to, if a load may have replaced that weight."""

    @property
    def stored(self) -> Tensor | None:
        """What training has left: an fp32 master, the low bits of a split one, or nothing."""
        return self.parked if (master := self.master()) is None else master.stored

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled weight takes its low bits along as a plain dict, which loads without this package.
        stored, saved = self.stored, self.saved
        fields = {
            "parked": None if stored is None else stored.detach().cpu(),
            "unrounded": self.unrounded,
            "saved": None if saved is None else vars(saved),
            "fits_checksum": self.fits_checksum,
        }
        return OrderedDict, (), None, None, ((name, value) for name, value in fields.items() if value is not None)


def kept_with(weight: Tensor) -> Kept | None:
    """The weight's record, if it has one."""
    found = held.get(id(weight)) or vars(weight).get(ATTRIBUTE)
    if isinstance(found, dict):
        fields, found = found, Kept()
        vars(found).update(fields, saved=SavedMaster(**fields["saved"]) if "saved" in fields else None)
        vars(weight)[ATTRIBUTE] = found
    return found


def keep(weight: Tensor) -> Kept:
    """The weight's record, which is made if there is none."""
    found = vars(weight)[ATTRIBUTE] = kept_with(weight) or Kept()
    return found
