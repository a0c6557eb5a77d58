"""The one owner of which weights the model holds.

The optimizer keeps the user's parameters in its groups and as the keys of its state. A master stands in as a
parameter's `.data` only while an optimizer works, or inside `step.fp32_weights()`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from ampstep._log import Log
from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.signals import Uninterrupted
from ampstep.compat.torch_internals import get_data, local, set_data
from ampstep.compat.weak_hook import Registration
from ampstep.errors import AmpStepError
from ampstep.tensors import multi_tensor
from ampstep.tensors.merging import Merge, Merger
from ampstep.tensors.precision import HALF_DTYPES, Precision
from ampstep.weights import peers, split_masters, stand_ins
from ampstep.weights.fp32_state import Fp32State
from ampstep.weights.loaded_masters import LoadedMasters, SavedMaster, restore_precision
from ampstep.weights.master_edits import MasterWatcher
from ampstep.weights.parameters import ParameterSet, Slot
from ampstep.weights.peers import Peers
from ampstep.weights.placement import Placement, in_16_bits
from ampstep.weights.split_masters import Spare


class Holding(Enum):
    """What the model's parameters hold. Only with OWN is a weight that differs from its master an edit."""

    OWN = "the run's weights"
    LOADING = "perhaps another run's: the step has loaded a checkpoint, and not updated since"
    MASTERS = "step.fp32_weights()"
    AVERAGE = "ema.applied()"
    PERTURBED = "what an on_backward hook has made of them, until it puts them back"


class ModelWeights:
    """Keeps the model's weights and their masters in line, and is the only one to exchange them for others.

    `before_change` is called before weights are written.
    """

    just_updated: Sequence[Slot] = ()
    """The slots of an update, for as long as no code has run since that could have edited one."""

    def __init__(
        self,
        parameters: ParameterSet,
        engines: Merger,
        precision: Precision,
        log: Log,
        before_change: Callable[[], None],
    ) -> None:
        self._parameters, self._engines, self._precision = parameters, engines, precision
        self._before_change = before_change
        fp32_state = Fp32State(parameters, log, follows_loads=precision.compute_dtype is not None)
        self.placement = Placement(parameters, precision, fp32_state)
        self._at_rest = Holding.OWN
        self._blocks: tuple[Holding, ...] = ()
        self._lent: dict[Slot, Tensor] = {}
        """With MASTERS: the 16-bit weights that were set aside."""
        self._loaded = LoadedMasters()
        """With LOADING."""
        self._model_hooks: list[Registration] = []
        self._masters_aside: dict[Slot, Tensor] = {}
        """With AVERAGE, once another step trains the averaged weights: what the shared masters go back to."""
        self.peers: Peers[ModelWeights] = Peers()
        self._watcher = MasterWatcher()
        self.refresh()
        peers.register(self)

    @property
    def holding(self) -> Holding:
        return self._blocks[-1] if self._blocks else self._at_rest

    @property
    def is_loading(self) -> bool:
        return self._at_rest is Holding.LOADING or self._peer_holds(Holding.LOADING)

    @property
    def is_own(self) -> bool:
        """Whether the parameters have their lasting dtypes and values."""
        return not self._blocks and not self._peer_holds(Holding.MASTERS)

    def check_trainable(self, action: str, error: type[AmpStepError] = AmpStepError) -> None:
        """Refuses `action` while the model holds weights that this step will exchange again.

        Under another step's average it may go ahead, and that step puts everything back.
        """
        if self._blocks and self.holding in (Holding.MASTERS, Holding.AVERAGE):
            raise error(f"{action} was called inside {self.holding.value}. Leave that block first.")
        for peer in self.peers.living():
            peer.set_masters_aside()

    # The masters.

    def slots_with_masters(self) -> list[Slot]:
        return [slot for slot in self._parameters.slots if slot.master is not None]

    def master_of(self, slot: Slot) -> Tensor | None:
        """The fp32 weights that are in no `state_dict()` of the user's."""
        return slot.master

    def weight_of(self, slot: Slot) -> Tensor:
        """The tensor that the master is rounded into."""
        return slot.parameter

    def to_save(self, slot: Slot) -> SavedMaster | None:
        """Of a split master, the low bits alone."""
        master, weight = self.master_of(slot), self.weight_of(slot)
        if slot.master_bits and (master is None or self.is_loading):
            low = slot.low
            if low is not None and slot in self._lent and Holding.AVERAGE not in self._blocks:
                low = split_masters.low_bits_to_come(slot, self._lent[slot], self._spare)
            return None if low is None else (slot.distributed(low), torch.bfloat16)
        if master is None:
            return None
        if self.holding is not Holding.MASTERS or slot not in self._lent or self._peer_holds(Holding.AVERAGE):
            return master, weight.dtype if slot.place is None else slot.place.dtype
        # The parameter and not the master, since `.data` may have been assigned to.
        if slot in self._loaded.displaced:
            weight = slot.distributed(self._loaded.undisplaced(slot, local(weight).detach(), self._lent[slot]))
        return weight, self._lent[slot].dtype

    @outside_inference_mode
    def refresh(self, slots: Sequence[Slot] | None = None) -> bool:
        """Gives each 16-bit parameter among `slots` a fitting master and fp32 state. Returns whether one is new.

        By default it looks at all that are trainable or have a master.
        """
        if self._lent or not self.placement.is_needed:
            return False
        has_parted = self.part_aliases()
        if moved := self.placement.review(slots, shared_are_lent=self._peer_holds(Holding.MASTERS)):
            self.give_masters(moved)
        return has_parted or bool(moved)

    def part_aliases(self) -> bool:
        """A parameter that has left a shared memory takes a copy of the master now, before the others write to it."""
        has_parted = False
        for each in (self, *self.peers.living()):
            if each.placement.aliases and (untied := each.placement.untied()):
                each.give_masters(untied)
                has_parted = True
        return has_parted

    def give_masters(self, slots: list[Slot]) -> None:
        """A step that turns out to train some of the same memory becomes a peer."""
        steps = {each.placement: each for each in peers.others(self)}
        for partner in self.placement.give(slots, list(steps)):
            self.peers.add(steps[partner])
            steps[partner].peers.add(self)
        if self.is_loading:
            self._at_rest = Holding.LOADING  # Also if the step that loaded is dropped.
        self.publish_edits()
        self.note_own_writes()

    @property
    def can_shrink(self) -> bool:
        return self.placement.has_spare_bits and not self.peers.living()

    def shrink(self) -> None:
        """The steps that needed wider masters are gone."""
        self.placement.has_spare_bits = False
        self.give_masters(in_16_bits(self.placement.shared()))

    # Edits. The model is the truth, but user code that was given the masters may edit those too.

    def hand_out_masters(self) -> None:
        """User code is about to get hold of the masters."""
        if self.holding is not Holding.PERTURBED:
            self.reconcile()
            self._watcher.watch(self.slots_with_masters())
            if self._parameters.storages:
                split_masters.mend_aliases(self._parameters.slots)

    def reconcile(self) -> None:
        """Carries edits of the masters over to the weights, and edits of the weights over to the masters."""
        if len(self.just_updated) == len(self._parameters.slots):
            return
        self.publish_edits()
        self.refresh()
        if self.holding is Holding.OWN and not self.is_loading:
            in_line = set(self.just_updated)
            self._adopt_edits([slot for slot in self.slots_with_masters() if slot not in in_line])

    def publish_edits(self) -> None:
        """Rounds the masters that user code has edited into the model."""
        if (others := self.peers.living()) or self._watcher.active:
            self._copy_back([slot for each in (self, *others) for slot in each.edited_masters()])

    def edited_masters(self) -> list[Slot]:
        return self._watcher.edited() if self.holding in (Holding.OWN, Holding.LOADING) else []

    def note_own_writes(self) -> None:
        """What has just been written is no edit."""
        if (others := self.peers.living()) or self._watcher.active:
            for each in (self, *others):
                each.restart_watching()

    def restart_watching(self) -> None:
        if self._watcher.active:
            self._watcher.watch(self.slots_with_masters())

    def _adopt_edits(self, slots: list[Slot]) -> None:
        slots = [slot for slot in slots if not slot.master_bits]
        if self._peer_holds(Holding.MASTERS, Holding.AVERAGE, Holding.PERTURBED):
            slots = [slot for slot in slots if not slot.shares_master]
        with torch.no_grad():
            self._engines.merge(Merge.EDITS, [local(s.target) for s in slots], [local(s.parameter) for s in slots])
        self.note_own_writes()

    def _copy_back(self, slots: Sequence[Slot], seed: int | None = None) -> None:
        """`seed`: that of the update which has changed the masters."""
        if slots:
            whole = [slot for slot in slots if not slot.master_bits]
            with torch.no_grad():
                multi_tensor.copy_(
                    [local(self.weight_of(slot)) for slot in whole], [local(slot.target) for slot in whole]
                )
                if split := [slot for slot in slots if slot.master_bits]:
                    split_masters.store(split, seed, self._spare)
                    torch.autograd.graph.increment_version([slot.parameter for slot in split])
            self.forget_casts()
            self.note_own_writes()

    def forget_casts(self) -> None:
        """Drops the 16-bit copies that autocast keeps of weights, however those change."""
        torch.clear_autocast_cache()

    # LOADING.

    def load_masters(self, saved: Mapping[Slot, SavedMaster], without_low_bits: Sequence[Slot]) -> None:
        """Takes a checkpoint's masters. The model may have been loaded before, or may be loaded afterwards."""
        self._before_change()
        # A parameter that is frozen now keeps the low bits that it had.
        self.refresh([slot for slot in saved if slot.source.dtype is self._precision.compute_dtype])
        self._loaded = LoadedMasters()
        taken = {s for s in saved if self._loaded.take(s, saved[s], self.master_of(s), self.weight_of(s).dtype)}
        for slot in (*without_low_bits, *(slot for slot in saved if slot not in taken)):
            if slot.shares_master and self._peer_holds(Holding.LOADING):
                continue
            if slot.low is not None:
                slot.low.zero_()
            elif (master := self.master_of(slot)) is not None:
                master.copy_(self.weight_of(slot))
                if saved and slot not in saved:
                    self._loaded.bare = [*self._loaded.bare, slot]
        self.note_own_writes()
        self._at_rest = Holding.LOADING if saved else Holding.OWN
        self._model_hooks = []
        if saved and (model := self._parameters.model) is not None:
            self._model_hooks = [
                Registration(model.register_load_state_dict_pre_hook, self._before_model_loads),
                Registration(model.register_load_state_dict_post_hook, self._after_model_loads),
            ]
        self._convert()

    @property
    def _spare(self) -> Spare:
        """Without hooks on the model, it may have been loaded at any time."""
        if not self.is_loading:
            return Spare.NONE
        return Spare.UNCHANGED if self._model_hooks and not self._loaded.into_masters else Spare.BF16_VALUES

    def _before_model_loads(self, *_: object) -> None:
        if self.holding is Holding.MASTERS:
            self._loaded.into_masters = True
            self._loaded.displace(self._lent.items(), only_if_different=False)

    def _after_model_loads(self, *_: object) -> None:
        for slot, saved in self._loaded.displaced.items() if self.holding is Holding.MASTERS else ():
            restore_precision(local(self.weight_of(slot)).data, saved, saved[1])
        self._convert()

    def _convert(self) -> None:
        loaded = self._loaded
        if not (loaded.waiting or loaded.ties or loaded.bare) or self.holding is Holding.AVERAGE:
            return
        self.publish_edits()
        self._adopt_edits(in_16_bits([slot for slot in (*loaded.waiting, *loaded.bare) if slot.master is not None]))
        loaded.bring_to_model(self._lent)
        self.forget_casts()

    def finish_loading(self) -> None:
        if self._at_rest is Holding.LOADING:
            self._convert()
            self._at_rest, self._loaded, self._model_hooks = Holding.OWN, LoadedMasters(), []

    def begin_update(self) -> None:
        """Whatever the model holds now is the run's weights."""
        self._before_change()
        self.part_aliases()
        if (others := self.peers.living()) or self._at_rest is Holding.LOADING:
            for each in (self, *others):
                each.finish_loading()
            for each in others:
                each.adopt_assigned()
        self.publish_edits()

    # MASTERS.

    def adopt_assigned(self) -> None:
        """Another step is about to update the masters, and the model has to be showing those."""
        if self.holding is Holding.MASTERS and not self._peer_holds(Holding.AVERAGE):
            stand_ins.adopt_assigned(self._lent, self.weight_of)

    @contextmanager
    def masters_standing_in(
        self, slots: Sequence[Slot], used: Sequence[Slot] = (), seed: int | None = None
    ) -> Iterator[None]:
        """For an optimizer: each parameter's `.data` is its master, which is rounded into the weight at the end.

        The masters must be fresh. Split ones stand in only for the slots that the update has `used`.
        """
        with split_masters.whole(used):
            slots = in_16_bits([slot for slot in slots if slot.master is not None])
            self._adopt_edits(slots)
            with self._lending(slots, seed):
                yield

    @contextmanager
    def fp32_weights(self) -> Iterator[None]:
        """The same for the user, who may do anything, and even load the model."""
        self._before_change()
        self.publish_edits()
        self.refresh()
        self._convert()
        try:
            with split_masters.whole(self._parameters.slots), self._showing_masters():
                yield
        finally:
            self.restart_watching()

    @contextmanager
    def _showing_masters(self) -> Iterator[None]:
        slots = [s for s in self._parameters.slots if self.master_of(s) is not None and not self._stands_in(s)]
        if self.is_loading:
            self._loaded.displace(((slot, self.weight_of(slot)) for slot in slots), only_if_different=True)
        waiting: dict[Slot, Tensor] = {}
        try:
            self._adopt_edits([slot for slot in slots if slot.master is not None])
            with self._lending(slots):
                try:
                    yield
                finally:
                    for slot in self._loaded.displaced:
                        current = local(self.weight_of(slot)).detach()
                        waiting[slot] = self._loaded.undisplaced(slot, current, self._lent[slot]).cpu()
        finally:
            # The model gets back what it held, and the checkpoint's masters go on waiting for it to be loaded.
            self._loaded.displaced, self._loaded.into_masters = {}, False
            for slot, values in waiting.items():
                local(slot.target).data.copy_(values)

    @contextmanager
    def rounded_for_evaluation(self) -> Iterator[None]:
        """While the masters stand in: the model has the optimizer's current weights, in its own dtype."""
        # An optimizer that assigned to `.data` may be holding the master as its way back, so that must not be written.
        masters = {slot: slot.master for slot in self._lent}
        try:
            for slot in masters:
                if stand_ins.was_assigned(slot, slot.parameter):
                    slot.master = get_data(slot.parameter)
            self._take_back()
            self.forget_casts()
            with self._block(Holding.OWN):
                yield
        finally:
            stand_ins.lend([slot for slot in masters if slot not in self._lent], self.weight_of, self._lent)
            for slot, master in masters.items():
                slot.master = master

    @contextmanager
    def _lending(self, slots: list[Slot], seed: int | None = None) -> Iterator[None]:
        with self._block(Holding.MASTERS):
            try:
                stand_ins.lend(slots, self.weight_of, self._lent)
                yield
            finally:
                self._take_back(seed)

    def _take_back(self, seed: int | None = None) -> None:
        self._copy_back(stand_ins.take_back(self.weight_of, self._lent), seed)

    def _stands_in(self, slot: Slot) -> bool:
        """Whether the model shows the slot's master, on behalf of this step or another."""
        return self.master_of(slot) is not None and self.weight_of(slot).dtype not in HALF_DTYPES

    # AVERAGE and PERTURBED.

    @contextmanager
    def averaged(self, averages: Mapping[Slot, Tensor]) -> Iterator[None]:
        """Inside, the model has these weights. Its own come back exactly, and no master is touched."""
        self.publish_edits()
        swapped = {s: get_data(s.source) for s in averages if self._stands_in(s) and s.source is self.weight_of(s)}
        kept = {slot: slot.source.detach().clone() for slot in averages if slot not in swapped}
        with self._block(Holding.AVERAGE):
            try:
                for slot, master in swapped.items():
                    set_data(slot.source, outside_inference_mode(torch.empty_like)(master))
                self._write(averages)
                yield
            finally:
                with Uninterrupted():
                    edited = in_16_bits(self._watcher.edited())
                    for slot, master in swapped.items():
                        set_data(slot.source, master)
                    while self._masters_aside and self._blocks.count(Holding.AVERAGE) == 1:
                        slot, master = self._masters_aside.popitem()
                        if (own := _beyond_weight(slot)) is not None and own.dtype is master.dtype:
                            own.data.copy_(master)
                    self._write(kept)
                    self._copy_back(edited)

    def set_masters_aside(self) -> None:
        """Another step is about to work on the weights, which takes the shared masters along."""
        if Holding.AVERAGE in self._blocks and not self._masters_aside:
            shared = self.placement.shared()
            self._masters_aside = {slot: own.clone() for slot in shared if (own := _beyond_weight(slot)) is not None}

    def _write(self, values: Mapping[Slot, Tensor]) -> None:
        self._before_change()
        with torch.no_grad():
            for slot, value in values.items():
                local(slot.source).copy_(local(value))
        self.note_own_writes()
        self.forget_casts()

    def perturbed(self) -> AbstractContextManager[None]:
        return self._block(Holding.PERTURBED)

    @contextmanager
    def _block(self, holding: Holding) -> Iterator[None]:
        outer = self._blocks
        try:
            self._blocks = (*outer, holding)
            yield
        finally:
            self._blocks = outer

    # Other steps that train some of the same memory.

    def _peer_holds(self, *holdings: Holding) -> bool:
        return any(peer.is_within(holdings) for peer in self.peers.living())

    def is_within(self, holdings: Sequence[Holding]) -> bool:
        """Whether one of these is the state, or will be again when an inner block ends."""
        blocks = [each for each in self._blocks if each is not Holding.AVERAGE or not self._masters_aside]
        return any(holding in holdings for holding in (self._at_rest, *blocks))

    def retire(self) -> None:
        """The step is gone, though a hook may keep this. A new step is not to inherit from it."""
        peers.unregister(self)

    def __getstate__(self) -> dict[str, Any]:
        # No block ends in a copy, so what its model holds is its own.
        return vars(self) | {"_blocks": (), "_lent": {}, "_masters_aside": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for slot in self._parameters.slots:
            if slot.place is not None:  # The copy may share memory in other ways, even where an address is the same.
                slot.place = slot.place._replace(address=-1)
        # What an earlier release's pickle lacks.
        if "placement" not in state:
            self.placement = Placement(self._parameters, self._precision, state["_state"])
            self.placement.aliases = state.get("aliases", ())
            self.placement.has_spare_bits = state.get("_has_spare_bits", False)
        self.restart_watching()
        peers.register(self)


def _beyond_weight(slot: Slot) -> Tensor | None:
    """The whole master, or else the low bits of a split one."""
    return slot.low if slot.master is None else slot.master
