"""Following a step's weights as they are cast, moved and untied, so that each has a master that fits."""

from collections.abc import Sequence

from ampstep.compat.torch_internals import local
from ampstep.tensors.precision import HALF_DTYPES, Precision, dtypes_of
from ampstep.weights import split_masters
from ampstep.weights.fp32_state import Fp32State
from ampstep.weights.masters import give_masters, is_in_place
from ampstep.weights.parameters import ParameterSet, Slot


class Placement:
    """Finds the slots of one step that need a new master, and gives them one. It does not know what the model holds."""

    def __init__(self, parameters: ParameterSet, precision: Precision, state: Fp32State) -> None:
        self._parameters, self._precision, self._state = parameters, precision, state
        self.aliases: Sequence[Slot] = ()
        """The slots whose masters are another parameter's too."""
        self.has_spare_bits = False
        """Some master is wider than this step has asked for, because another step shares it."""

    @property
    def is_needed(self) -> bool:
        return not HALF_DTYPES.isdisjoint(dtypes_of(self._parameters.tensors)) or self._parameters.any_master()

    def placed(self) -> list[Slot]:
        """Those with a master, be it whole or split."""
        return [slot for slot in self._parameters.slots if slot.place is not None]

    def shared(self) -> list[Slot]:
        return [slot for slot in self.placed() if slot.shares_master]

    def review(self, slots: Sequence[Slot] | None, shared_are_lent: bool) -> list[Slot]:
        """Returns the 16-bit ones that are new or have moved. Those that are wide by now lose their masters.

        `shared_are_lent`: another step shows its masters in the model, so shared weights only seem wide.
        """
        if slots is None:
            slots = [slot for slot in self._parameters.slots if slot.parameter.requires_grad or slot.place is not None]
        moved = []
        for slot in slots:
            self._precision.check_dtype(slot.name, slot.source.dtype)
            if slot.is_placeholder:
                continue
            if slot.parameter.dtype in HALF_DTYPES:
                self._state.widen(slot)
                if not is_in_place(slot):
                    moved.append(slot)
            elif slot.place is not None and not (slot.shares_master and shared_are_lent):
                slot.master = slot.place = None
                split_masters.forget(slot)
        return moved

    def untied(self) -> list[Slot]:
        """The aliases that have left the memory which they shared."""
        return [slot for slot in in_16_bits(self.aliases) if slot.place is not None and not is_in_place(slot)]

    def give(self, slots: Sequence[Slot], others: Sequence["Placement"]) -> list["Placement"]:
        """Gives `slots` their masters. Returns those among the other steps' that share one of them."""
        candidates = {each: in_16_bits(each.placed()) for each in (self, *others)}
        sharing = give_masters(slots, [slot for members in candidates.values() for slot in members])
        # Not from `sharing`, which lacks the masters that were there before and the weights that are lent.
        aliases = _aliases_among([slot for each in candidates for slot in each.shared()])
        for each in candidates:
            each.aliases = [slot for slot in each.shared() if slot in aliases]
        partners = [each for each in others if not sharing.isdisjoint(candidates[each])]
        for each in (self, *partners) if partners else ():
            each.has_spare_bits = any(split_masters.wanted_bits(slot) != slot.master_bits for slot in each.placed())
        return partners


def in_16_bits(slots: Sequence[Slot]) -> list[Slot]:
    return [slot for slot in slots if slot.parameter.dtype in HALF_DTYPES]


def _aliases_among(slots: Sequence[Slot]) -> set[Slot]:
    """Those that share a master with another parameter, so that one can leave the memory and the other stay."""
    by_memory: dict[int, list[Slot]] = {}
    for slot in slots:
        if slot.master is not None:
            by_memory.setdefault(local(slot.master).untyped_storage().data_ptr(), []).append(slot)
    groups = (members for members in by_memory.values() if len({id(slot.parameter) for slot in members}) > 1)
    return {slot for members in groups for slot in members}
