"""Keeping a step's weights and their masters in line, and exchanging the weights for others for a while.

The optimizer keeps the user's parameters in its groups and as the keys of its state. A master is swapped in as a
parameter's `.data` only while the optimizer's own `step()` runs, or inside `step.fp32_weights()`.

Three things can put a master out of line. `refresh` mends a weight that is new or has moved. `publish_edits` carries an
edited master over to its weight. `_adopt_edits` carries an edited weight over to its master. Code that reads masters
calls `reconcile`, which does all three. An update calls the cheaper `catch_up`, since the engines do the rest.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ampstep._log import Log
from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.signals import Uninterrupted
from ampstep.compat.torch_internals import get_data, local
from ampstep.compat.weak_hook import Registration
from ampstep.errors import AmpStepError
from ampstep.tensors.merging import Merge, Merger
from ampstep.tensors.precision import HALF_DTYPES, Precision, dtypes_of
from ampstep.weights import resuming, swapping
from ampstep.weights.fp32_state import Fp32State
from ampstep.weights.master import WHOLE, Master, Owner
from ampstep.weights.parameters import ParameterSet, Slot, masters_of
from ampstep.weights.placement import fit_masters
from ampstep.weights.saved_master import SavedMaster


class ModelWeights:
    """One step's dealings with its masters. It knows nothing of other steps, which it meets only in a `Master`.

    `before_change` is called before weights are written, so that FSDP can drop its unsharded copies.
    """

    def __init__(
        self,
        parameters: ParameterSet,
        engines: Merger,
        precision: Precision,
        log: Log,
        before_change: Callable[[], None],
    ) -> None:
        self._parameters, self._engines, self._precision, self._log = parameters, engines, precision, log
        self._before_change, self._owner = before_change, Owner()
        self._fp32_state = Fp32State(parameters, log, follows_loads=precision.compute_dtype is not None)
        self.just_updated: Sequence[Slot] = ()
        """The slots of the last update, for as long as no code has run that could have edited them."""
        self._block: str | None = None
        """The innermost `with` block of the user's that has exchanged the weights."""
        self._is_perturbed = self._has_handed_out = self._has_loaded = False
        self._model_hooks: list[Registration] = []
        self.refresh()

    def retire(self) -> None:
        """The step is gone. A hook may keep this object alive, but a new step is not to inherit its masters."""
        self._owner = Owner()

    @property
    def is_at_rest(self) -> bool:
        """Whether the model has its own weights, and neither swapped-in masters nor this step's average."""
        return self._block is None and all(not master.is_swapped_in for master in self._shared())

    def check_trainable(self, action: str, error: type[AmpStepError] = AmpStepError) -> None:
        """Refuses `action` inside this step's `fp32_weights()` or `ema.applied()`."""
        if self._block is not None:
            raise error(f"{action} was called inside {self._block}. Leave that block first.")
        for master in self._shared():
            master.back_up()  # Inside another step's `ema.applied()` the action goes ahead, and is undone later.

    def _shared(self) -> list[Master]:
        """The masters that another step or parameter can reach. Most often there are none."""
        if not self._owner.has_shared:
            return []
        shared = [master for master in masters_of(self._parameters.slots) if master.is_shared]
        self._owner.has_shared = bool(shared)
        return shared + [other for master in shared if master.overlaps for other in master.neighbours]

    # Giving each 16-bit weight a master that fits it.

    @outside_inference_mode
    def refresh(self, slots: Sequence[Slot] | None = None) -> bool:
        """Gives each 16-bit weight a master that fits it, and fp32 state. Returns whether any master has changed.

        Without `slots`, it takes all that are trainable or have a master.
        """
        parameters = self._parameters
        if HALF_DTYPES.isdisjoint(dtypes_of(parameters.tensors)) and not parameters.any_master():
            return False
        if slots is None:
            slots = [slot for slot in parameters.slots if slot.parameter.requires_grad or slot.master is not None]
        for slot in slots:
            self._precision.check_dtype(slot.name, slot.source.dtype)
        return self._fit([master for slot in slots if (master := self._master_to_fit(slot)) is not None])

    def _master_to_fit(self, slot: Slot) -> Master | None:
        if slot.is_placeholder:
            return None
        if slot.parameter.dtype not in HALF_DTYPES:
            if slot.master is not None and not slot.master.is_swapped_in:  # The weight has been cast for good.
                slot.master.wanted_bits.pop(self._owner, None)
                slot.master = None
            return None
        self._fp32_state.widen(slot)
        if slot.master is not None:
            return slot.master if slot.master.has_moved else None
        bits = WHOLE if slot.storage is None else slot.storage.master_bits
        master = slot.master = Master.of(slot.parameter, self._owner, bits)
        return master if master.has_moved or master.bits != master.bits_to_have() else None

    def _fit(self, masters: list[Master]) -> bool:
        """Fits `masters`, and any shared one whose weight has left the common memory or whose other steps are gone."""
        for master in self._shared():
            if master.weight.dtype not in HALF_DTYPES:
                continue
            if (master.overlaps and master.has_moved) or (
                self._parameters.storages and master.bits != master.bits_to_have()
            ):
                masters.append(master)
            elif len(master.wanted_bits) < 2 and not master.neighbours and not master.is_resuming:
                master.is_shared = False
        if masters:
            self._publish(masters)
            fit_masters(masters)
        return bool(masters)

    # Edits. The model is the truth, but user code that was given the masters may edit those too.

    def hand_out_masters(self) -> None:
        """User code is about to get hold of the masters."""
        if not self._is_perturbed:
            self.reconcile()
            self._has_handed_out = True
            for master in masters_of(self._parameters.slots):
                master.hand_out()

    def reconcile(self, merger: Merger | None = None) -> None:
        """Carries edits of the masters over to the weights, and back. `merger` stands in for the step's engines."""
        if len(self.just_updated) == len(self._parameters.slots):
            return
        self.publish_edits()
        self.refresh()
        self._restore_saved()
        in_line = set(self.just_updated)
        self._adopt_edits([slot for slot in self._parameters.slots if slot not in in_line], merger)

    def publish_edits(self) -> None:
        """Rounds the masters that user code has edited into the model."""
        self._publish(self._watched())

    def _publish(self, masters: list[Master]) -> None:
        edited = [each for each in masters if each.was_edited and not each.is_averaged]
        if edited := [each for each in edited if each.values is not None and each.values.shape == each.weight.shape]:
            swapping.round_into_weights(edited)
            self.forget_casts()
            self.note_own_writes()

    def note_own_writes(self) -> None:
        """What the step has just written is no edit."""
        for master in self._watched():
            master.note_own_write()

    def _watched(self) -> list[Master]:
        return self._shared() + masters_of(self._parameters.slots) if self._has_handed_out else self._shared()

    def _adopt_edits(self, slots: Sequence[Slot], merger: Merger | None = None) -> None:
        slots = [slot for slot in slots if slot.master is not None and slot.master.follows_weight]
        masters, weights = [local(slot.target) for slot in slots], [local(slot.parameter) for slot in slots]
        with torch.no_grad():
            (merger or self._engines).merge(Merge.EDITS, masters, weights)
        self.note_own_writes()

    def forget_casts(self) -> None:
        """Drops the 16-bit copies that autocast keeps of weights, however those have changed."""
        torch.clear_autocast_cache()

    # Before an update.

    def catch_up(self) -> None:
        """Takes in what user code and other steps have done to the masters. The engines look for edits themselves."""
        if shared := self._shared():
            self._fit([])
            swapping.keep_replacements(shared)
        self.publish_edits()

    def begin_update(self) -> None:
        """Catches up, and ends a resume: saved masters whose weights the model still lacks are dropped."""
        self._before_change()
        self.catch_up()
        if self.is_resuming:
            self.refresh(self._parameters.slots_with_masters())
            self._restore_saved()
            resuming.end(self._parameters.slots, self._log, self._shared())
            self._has_loaded, self._model_hooks = False, []

    # Resuming from a checkpoint.

    @property
    def is_resuming(self) -> bool:
        """Whether this step, or another on the same weights, has loaded masters and has not updated since."""
        return self._has_loaded or any(master.is_resuming for master in self._shared())

    def load_masters(self, saved: Mapping[Slot, SavedMaster | None]) -> None:
        """Takes a checkpoint's masters. The model may have been loaded before, or may be loaded afterwards."""
        self._before_change()
        # A parameter that is frozen now gets a master too, so that it keeps the low bits that it had.
        self.refresh([slot for slot in saved if saved[slot] and slot.source.dtype is self._precision.compute_dtype])
        resuming.forget(self._parameters.slots)
        self._take_saved(saved)
        self._has_loaded, self._model_hooks = any(saved.values()), []
        if self._has_loaded and self._parameters.model is not None:
            model = _innermost(self._parameters.model)
            self._model_hooks = [
                Registration(model.register_load_state_dict_pre_hook, self._before_model_loads),
                Registration(model.register_load_state_dict_post_hook, self._after_model_loads),
            ]
        self._restore_saved()
        resuming.copy_waiting(self._parameters.slots)

    def _take_saved(self, saved: Mapping[Slot, SavedMaster | None]) -> None:
        resuming.begin(saved)

    def _before_model_loads(self, *_: object) -> None:
        self.reconcile()
        resuming.begin_again(self._parameters.slots)

    def _after_model_loads(self, *_: object) -> None:
        self._restore_saved()

    def _restore_saved(self) -> None:
        if self.is_resuming:
            resuming.restore(self._parameters.slots, self._shared())
            self.forget_casts()

    # Exchanging the weights for a while.

    @contextmanager
    def masters_swapped_in(
        self, slots: Sequence[Slot], used: Sequence[Slot] = (), seed: int | None = None
    ) -> Iterator[None]:
        """For an optimizer's own `step()`. A split master is swapped in only if the update has `used` its slot."""
        wanted = set(used)
        slots = [
            slot for slot in slots if slot.parameter.dtype in HALF_DTYPES and (slot in wanted or not slot.split_bits)
        ]
        self._adopt_edits(slots)
        with self._swapped_in(slots, seed):
            yield

    @contextmanager
    def fp32_weights(self) -> Iterator[None]:
        """For the user, who may do anything inside, and even load the model."""
        self._before_change()
        self.reconcile()
        slots = self._parameters.slots
        try:
            with self._inside("step.fp32_weights()"), self._swapped_in(slots):
                resuming.renew_checksums(slots)
                try:
                    yield
                finally:
                    self._restore_saved()
        finally:
            resuming.renew_checksums(slots)

    @contextmanager
    def _swapped_in(self, slots: Sequence[Slot], seed: int | None = None) -> Iterator[None]:
        slots = [slot for slot in slots if slot.master is not None and not slot.master.is_swapped_in]
        try:
            swapping.swap_in(slots)
            yield
        finally:
            swapping.swap_out(slots, seed)
            self.forget_casts()
            self.note_own_writes()

    @contextmanager
    def rounded_for_evaluation(self) -> Iterator[None]:
        """For a closure inside `masters_swapped_in`: the model has the optimizer's trial weights, in its own dtype."""
        masters = {each: each.values for each in masters_of(self._parameters.slots) if each.is_swapped_in}
        try:
            for master in masters:
                if master.was_replaced:  # The optimizer may hold the old tensor as its way back, so keep that.
                    master.values = get_data(master.weight)
                master.swap_out()
            swapping.round_into_weights(masters)
            self.forget_casts()
            self.note_own_writes()
            yield
        finally:
            for master, values in masters.items():
                if not master.is_swapped_in:
                    master.swap_in()
                master.values = values

    @contextmanager
    def averaged(self, averages: Mapping[Slot, Tensor]) -> Iterator[None]:
        """Inside, the model has these weights. Its own weights and their masters come back exactly."""
        self.publish_edits()
        swapping.keep_replacements(masters_of(averages))
        kept = {slot: slot.source.detach().clone() for slot in averages}
        covered = {
            master: kept[slot]
            for slot in averages
            if (master := slot.master) is not None and master.weight is slot.source and master.before_average is None
        }
        with self._inside("ema.applied()"):
            try:
                for master, weight in covered.items():
                    master.before_average = weight
                self._write(averages)
                yield
            finally:
                with Uninterrupted():
                    edited = [master for master in covered if master.was_edited]
                    for master in covered:
                        master.end_average()
                    self._write(kept)
                    swapping.round_into_weights(edited)
                    self.note_own_writes()

    def _write(self, values: Mapping[Slot, Tensor]) -> None:
        self._before_change()
        with torch.no_grad():
            for slot, value in values.items():
                local(slot.source).copy_(local(value))
        self.note_own_writes()
        self.forget_casts()

    @contextmanager
    def perturbed(self) -> Iterator[None]:
        """Around an `on_backward` hook, which may change the weights for a second pass and then put them back."""
        try:
            self._is_perturbed = True
            yield
        finally:
            self._is_perturbed = False

    @contextmanager
    def _inside(self, block: str) -> Iterator[None]:
        outer = self._block
        try:
            self._block = block
            yield
        finally:
            self._block = outer

    def __getstate__(self) -> dict[str, Any]:
        # A copy is inside no `with` block.
        return vars(self) | {"_block": None, "_is_perturbed": False}


def _innermost(model: nn.Module) -> nn.Module:
    """The smallest module that has all the parameters. A load passes through it, with or without wrappers like DDP."""
    holders = [child for child in model.children() if any(True for _ in child.parameters())]
    has_own = any(True for _ in model.parameters(recurse=False))
    return _innermost(holders[0]) if len(holders) == 1 and not has_own else model
