"""Keeping a step's weights and their masters in line, and exchanging the weights for others for a while.

The optimizer keeps the user's parameters in its groups and as the keys of its state. A master is swapped in as a
parameter's `.data` only while the optimizer's own `step()` runs, or inside `step.fp32_weights()`.

Three things can put a master out of line. `refresh` mends a weight that is new or has moved. `publish_edits` carries an
edited master over to its weight. `_adopt_edits` carries an edited weight over to its master. Code that reads masters
calls `reconcile`, which does all three. An update calls the cheaper `catch_up`, since the engines do the rest.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim import Optimizer

from ampstep._log import Log
from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.signals import Uninterrupted
from ampstep.compat.torch_internals import get_data, local, wraps_other_tensors
from ampstep.errors import AmpStepError, UnsupportedError, list_names
from ampstep.storage.conversions import Workspace
from ampstep.tensors.merging import Merge, Merger
from ampstep.tensors.precision import HALF_DTYPES, Precision, dtypes_of, resolve_precision
from ampstep.weights import layers, low_bits, swapping
from ampstep.weights.kept import keep, kept_with
from ampstep.weights.masters import Master
from ampstep.weights.optimizer_files import OptimizerFiles, restore_exact_state, take_from_state
from ampstep.weights.outside_calls import OutsideCalls
from ampstep.weights.parameters import ParameterSet, Slot, masters_of
from ampstep.weights.placement import fit_masters
from ampstep.weights.saved_master import WHOLE, SavedMaster, with_edits
from ampstep.weights.wide_state import WideState, refuse_fp16_squares

_PLAIN = Workspace()


class StepWeights:
    """One step's dealings with its masters. It knows nothing of other steps, which it meets only in a `Master`."""

    def __init__(self, parameters: ParameterSet, engines: Merger, precision: Precision, log: Log) -> None:
        self._parameters, self._engines, self._precision, self._log = parameters, engines, precision, log
        self._wide_state = WideState(parameters, log, self._note_news)
        self.before_change: Callable[[], None] = lambda: None
        """It is called before weights are written, so that FSDP can drop its unsharded copies."""
        self.around_swap: Callable[[Sequence[Slot], bool], AbstractContextManager[None]] = lambda *_: nullcontext()
        """A block around the swapping of these slots' masters. It is also told whether that is for the user."""
        self.has_news = False
        """Whether low bits have come from a cast, a load or an earlier step, and there has been no update since."""
        self.has_shared = False
        """Whether any of the masters may be shared. While this is false, the step does not search them."""
        self.just_updated: Sequence[Slot] = ()
        """The slots of the last update, for as long as no code has run that could have edited them."""
        self._block: str | None = None
        """The innermost `with` block of the user's that has exchanged the weights."""
        self._is_perturbed = self._has_handed_out = False
        self._layouts = parameters.layouts

    def take_over(self) -> None:
        """Gives the weights their masters, with the low bits that the model and the optimizers have for them."""
        parameters = self._parameters
        if self._precision.compute_dtype is not None:
            self._wide_state.watch_optimizers()
            self._watch_model()
            for optimizer in parameters.optimizers:
                OutsideCalls.watch(optimizer, on_masters)
        for optimizer in parameters.optimizers:
            OptimizerFiles.of(optimizer).newest_step = weakref.ref(self)
            restore_exact_state(optimizer)
        self.refresh()
        self._name_masters()
        for optimizer in parameters.optimizers:
            take_from_state(optimizer)
        self.has_news |= any(slot.master is None and kept_with(slot.parameter) for slot in parameters.slots)
        self._settle()

    def _note_news(self) -> None:
        self.has_news = True

    def _watch_model(self) -> None:
        if self._parameters.model is not None:
            layers.watch(self._parameters.model)

    def _name_masters(self) -> None:
        for optimizer in self._parameters.optimizers if self._parameters.model is not None else ():
            OptimizerFiles.of(optimizer).names = {s.parameter: s.name for s in self._parameters.slots_of([optimizer])}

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
        if not self.has_shared:
            return []
        shared = [master for master in masters_of(self._parameters.slots) if master.is_shared]
        self.has_shared = bool(shared)
        return shared + [other for master in shared if master.overlaps for other in master.neighbours]

    # Giving each 16-bit weight a master that fits it.

    @outside_inference_mode
    def refresh(self, slots: Sequence[Slot] | None = None) -> bool:
        """Gives each 16-bit weight a master that fits it, and fp32 state. Returns whether any master has changed.

        `slots` are about to be updated or loaded, so their masters get at least the bits that this step asks for.
        Without them, it takes all that are trainable or have a master, and leaves the format to the newest step.
        """
        parameters, is_needed = self._parameters, slots is not None
        if HALF_DTYPES.isdisjoint(dtypes_of(parameters.tensors)) and not parameters.any_master():
            return False
        if slots is None:
            slots = [slot for slot in parameters.slots if slot.parameter.requires_grad or _needs_master(slot)]
        for slot in slots:
            self._precision.check_dtype(slot.name, slot.in_model.dtype)
        if not self._fit([master for slot in slots if (master := self._master_to_fit(slot, is_needed)) is not None]):
            return False
        self._name_masters()
        return True

    def _master_to_fit(self, slot: Slot, is_needed: bool) -> Master | None:
        if slot.is_placeholder:
            return None
        if slot.parameter.dtype not in HALF_DTYPES:
            if slot.master is not None and not slot.master.is_swapped_in:  # The weight has been cast for good.
                slot.master.clear()
                slot.master = None
            return None
        self._wide_state.widen(slot)
        bits = WHOLE if slot.storage is None else slot.storage.master_bits
        if (master := slot.master) is None:
            _check_master(slot)
            master = slot.master = Master.of(slot.parameter, self, bits, slot.state_host)
        elif is_needed:
            master.want_at_least(bits)
        is_other = master.bits != master.wanted and master.bits != master.bits_to_have()
        return master if master.has_moved or is_other or (master.is_misplaced and not master.overlaps) else None

    def _fit(self, masters: list[Master]) -> bool:
        """Fits `masters`, and any shared one whose weight has left the common memory."""
        for master in self._shared():
            if master.weight.dtype in HALF_DTYPES and master.overlaps and master.has_moved:
                masters.append(master)
            elif len(master.steps) < 2 and not master.neighbours and not master.is_swapped_in:
                master.is_shared = False
        if masters:
            self._publish(masters)
            fit_masters(masters)
            if self.has_news:
                for master in masters:
                    low_bits.settle(master.weight)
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
        self._settle()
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
        masters, weights = [local(slot.optimized) for slot in slots], [local(slot.parameter) for slot in slots]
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
        """Catches up, and ends all waiting: low bits whose weights the model still lacks are dropped."""
        self.before_change()
        self.catch_up()
        if not self.has_news:
            return
        self.refresh()
        self._settle()
        slots = self._parameters.slots
        missed = [slot.name for slot in slots if low_bits.before_update(_weight_of(slot))]
        self.has_news = any(master.is_averaged for master in masters_of(slots))
        if missed:
            self._log.warn(
                "other weights",
                f"These weights are not the ones that were saved with the step's checkpoint: {list_names(missed)}. "
                "They keep their values, and start without their masters' low bits. Was the model loaded? Call "
                "model.load_state_dict() with the state from the same moment, before the first update.",
            )

    def has_new_low_bits(self) -> bool:
        """Whether the next update finds low bits that no update has made. Other ranks may have found others."""
        if self._layouts != self._parameters.layouts:  # A weight may have been unfrozen.
            self._layouts = self._parameters.layouts
            self.refresh()
        return self.has_news

    # Low bits that wait for their weights.

    def before_load(self) -> None:
        """A checkpoint's masters are about to be offered to the weights, which may not have been loaded yet."""
        self.before_change()
        self.refresh([slot for slot in self._parameters.slots_with_masters() if slot.parameter.dtype in HALF_DTYPES])
        self._watch_model()
        self.has_news = True

    def load_masters(self, saved: Mapping[Slot, SavedMaster | None]) -> None:
        """Takes a checkpoint's masters in place of all low bits. `None` means that it has none for that weight."""
        self.before_load()
        # A parameter that is frozen now gets a master too, so that it is saved as it was loaded.
        self.refresh([slot for slot in saved if saved[slot] and slot.in_model.dtype is self._precision.compute_dtype])
        for slot in self._parameters.slots:
            low_bits.withdraw(_weight_of(slot))
        for slot, each in saved.items():
            self._take_saved(slot, each)
        self.forget_casts()

    def _take_saved(self, slot: Slot, saved: SavedMaster | None) -> None:
        if slot.master is not None:
            low_bits.drop_low_bits(slot.parameter)
        if saved is not None:
            low_bits.offer(slot.parameter, saved)
            keep(slot.parameter).is_resuming = True

    def _settle(self) -> None:
        if self.has_news:
            for optimizer in self._parameters.optimizers:
                take_from_state(optimizer)
            for weight in dict.fromkeys(
                [*map(_weight_of, self._parameters.slots), *(m.weight for m in self._shared())]
            ):
                low_bits.settle(weight)
            self.forget_casts()

    # Exchanging the weights for a while.

    @contextmanager
    def masters_swapped_in(
        self, slots: Sequence[Slot], workspace: Workspace = _PLAIN, seed: int | None = None
    ) -> Iterator[None]:
        """For an optimizer's own `step()`. Split masters are rounded with the noise of `seed` at the end."""
        slots = [slot for slot in slots if slot.parameter.dtype in HALF_DTYPES]
        self._adopt_edits(slots)
        with self._swapped_in(slots, workspace, seed):
            yield

    @contextmanager
    def fp32_weights(self) -> Iterator[None]:
        """For the user, who may do anything inside, and even load the model."""
        self.before_change()
        self.reconcile()
        slots, workspace = self._parameters.slots + self._trained_and_frozen(), Workspace(self._parameters.state_host)
        try:
            with self._inside("step.fp32_weights()"), self._swapped_in(slots, workspace, is_for_user=True):
                self._note_swap()
                try:
                    yield
                finally:
                    self._settle()
        finally:
            self._note_swap()

    @outside_inference_mode
    def _trained_and_frozen(self) -> list[Slot]:
        """Slots that hold, for as long as they live, the masters that earlier steps have left to frozen weights."""
        slots = []
        for slot in self._parameters.with_outsiders():
            kept = None if slot.master or slot.parameter.requires_grad else kept_with(slot.parameter)
            if kept is not None and kept.stored is not None and slot.parameter.dtype in HALF_DTYPES:
                slots.append(replace(slot, master=Master.of(slot.parameter, self, None, self._parameters.state_host)))
        self._fit([master for master in masters_of(slots) if master.has_moved])
        self._adopt_edits(slots)
        return slots

    def _note_swap(self) -> None:
        for slot in self._parameters.slots if self.has_news else ():
            low_bits.note_swap(_weight_of(slot))

    @contextmanager
    def _swapped_in(
        self, slots: Sequence[Slot], workspace: Workspace = _PLAIN, seed: int | None = None, is_for_user: bool = False
    ) -> Iterator[None]:
        slots = [slot for slot in slots if slot.master is not None and not slot.master.is_swapped_in]
        with self.around_swap(slots, is_for_user):
            try:
                swapping.swap_in(slots, workspace)
                yield
            finally:
                swapping.swap_out(slots, workspace, seed)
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
        self._settle()
        swapping.keep_replacements(masters_of(averages))
        kept = {slot: slot.in_model.detach().clone() for slot in averages}
        covered = {
            master: kept[slot]
            for slot in averages
            if (master := slot.master) is not None and master.weight is slot.in_model and master.before_average is None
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
        self.before_change()
        with torch.no_grad():
            for slot, value in values.items():
                local(slot.in_model).copy_(local(value))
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


class _Edits:
    """Merges edits where there is no step, and so no engine."""

    def merge(self, how: Merge, wide: Sequence[Tensor], narrow: Sequence[Tensor], batch: object = None) -> None:
        for master, weight in zip(wide, narrow, strict=True):
            master.copy_(with_edits(master, weight))


def on_masters(optimizer: Optimizer) -> AbstractContextManager[None]:
    """A block in which the optimizer's weights are their masters, also when its step is gone."""
    if (weights := OptimizerFiles.of(optimizer).newest_step()) is None:
        parameters = ParameterSet([optimizer], None, None)
        mode = resolve_precision(
            None, [(slot.name, slot.parameter) for slot in parameters.slots], [], expects_fp16=False
        )
        weights = StepWeights(parameters, _Edits(), mode, Log())
    return weights.fp32_weights()


def check_masters(parameters: ParameterSet) -> None:
    """Refuses the 16-bit weights that cannot have a master, and state that has lost too much to be widened."""
    for slot in parameters.slots:
        if slot.parameter.requires_grad and slot.parameter.dtype in HALF_DTYPES and not slot.is_placeholder:
            _check_master(slot)
            refuse_fp16_squares(parameters, slot)


def _check_master(slot: Slot) -> None:
    if wraps_other_tensors(weight := local(slot.parameter)):
        raise UnsupportedError(
            f"{slot.name} is a 16-bit {type(weight).__name__}, which keeps its values in other tensors, so no master "
            "can stand in for it. Leave the model in fp32 and pass precision='bf16', or convert its layers in a way "
            "that leaves their weights plain, as torchao's module_swap=True does."
        )


def _weight_of(slot: Slot) -> Tensor:
    return slot.parameter if slot.master is None else slot.master.weight


def _needs_master(frozen: Slot) -> bool:
    """A frozen weight's low bits wait on the host, with two exceptions.

    The step takes a shard's, to reshard them, and those that another step has just loaded, to pass them on in a save.
    """
    if frozen.master is not None or (kept := kept_with(frozen.parameter)) is None:
        return frozen.master is not None
    return kept.is_resuming or (frozen.sharded and kept.stored is not None)
