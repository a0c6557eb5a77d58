"""Applying an update that has been decided: from the gradients and their clipping to changed weights."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from ampstep.distributed.base import Ranks
from ampstep.engines.base import HUGE_NORM, TINY_FACTOR, Update
from ampstep.engines.choice import Largest
from ampstep.engines.selection import Engines
from ampstep.engines.state_formats import StateFormats
from ampstep.engines.torch.batched import OwnSteps
from ampstep.gradients.backend import Backend
from ampstep.gradients.closed_window import Gradients
from ampstep.gradients.norms import Forecast, Measurement, NormLimit
from ampstep.policies.clipper import NO_CLIPPING, Clipping
from ampstep.policies.decay import Decay
from ampstep.policies.skipping import SkipPolicy
from ampstep.tensors.streams import wait_for_all_streams
from ampstep.update.model_grads import gradients_on_model
from ampstep.weights.parameters import ParameterSet, Slot
from ampstep.weights.step_weights import StepWeights


class Updater:
    """Unscales, clips, decays, runs the optimizers and copies masters back, on whichever engines serve."""

    def __init__(
        self,
        parameters: ParameterSet,
        engines: Engines,
        weights: StepWeights,
        compact: StateFormats,
        backend: Backend,
        decay: Decay,
        skips: SkipPolicy,
    ) -> None:
        self._parameters, self._engines, self._weights = parameters, engines, weights
        self._compact, self._backend, self._decay, self._skips = compact, backend, decay, skips
        self._own_steps = OwnSteps(engines, weights, compact.kinds)

    @property
    def decides_on_device(self) -> bool:
        return self._engines.decides_on_device

    @property
    def groups(self) -> int:
        return len(self._parameters.groups)

    def formats_of_state(self, slot: Slot) -> dict[str, int]:
        return self._compact.kinds(slot)

    def check(self) -> None:
        """Refuses what the user has changed in the groups since the last update, if it cannot be right."""
        self._decay.check(self._parameters.groups)

    def align_ranks(self, ranks: Ranks, measurement: Measurement) -> None:
        """Follows what any rank has reported in this window. The first time, the ranks also compare their engines."""
        engines, totals = self._engines, measurement.totals
        engines.some_rank_has_code_around_step = totals.has_code_around_step
        if ranks.largest is None:
            return
        if totals.has_new_low_bits:
            self._weights.begin_update()
            self._weights.refresh([slot for slot in self._parameters.slots if slot.in_model.requires_grad])
            ranks.align_masters()
        if engines.choice.is_agreed:
            return
        if engines.fused is not None and engines.fused.has_trial:
            # The kernels of the update have their trial now, so that all ranks can still leave the engine together.
            gradients = Gradients(measurement.gradients.slots, list(measurement.gradients.tensors))
            engines.assign(self.update_for(gradients, NO_CLIPPING), self._refresh)
        if engines.choice.agree(ranks.largest):
            # Engines differ in the last bits of a norm, and replicas that clip by different norms would part.
            measurement.gradients.described = None
            measurement.norms = ranks.norms(measurement.gradients)

    def let_user_edit(self, gradients: Gradients, edit: Callable[[], object], order: Sequence[Slot]) -> Gradients:
        """Calls `edit` with the true gradients on `.grad` of what the optimizer updates, and takes them back."""
        self._weights.begin_update()
        self._weights.refresh(gradients.slots)
        self._weights.hand_out_masters()
        self._parameters.clear_grads()
        self.make_true(gradients)
        self._parameters.set_grads(gradients.slots, [slot.optimized for slot in gradients.slots], gradients.tensors)
        gradients.tensors.clear()
        with gradients_on_model(self._parameters, gradients.slots):
            edit()
        edited = Gradients.detach(order)
        self._parameters.restore_grad_dtypes()
        return edited

    def make_true(self, gradients: Gradients) -> None:
        gradients.make_editable()
        gradients.multiply([gradients.unscale] * self.groups)
        gradients.unscale = 1.0

    def update_for(self, gradients: Gradients, clipping: Clipping, norm: float = 0.0) -> Update:
        parameters = self._parameters
        if clipping.factors is None:
            factors = [gradients.unscale] * self.groups
        else:
            factors = [gradients.unscale * factor for factor in clipping.factors]
        if min(factors) < TINY_FACTOR:
            # The factor is too small for fp32, so its root is applied twice: here, and again by the engine.
            factors = [math.sqrt(factor) for factor in factors]
            gradients.make_editable()
            gradients.multiply(factors)
        decay, is_huge = self._decay.rates(parameters.groups), norm >= HUGE_NORM
        return Update(parameters, parameters.optimizers, gradients, factors, clipping.limit, decay, is_huge, self._seed)

    @property
    def _seed(self) -> int:
        return self._compact.salt.seed_after(self._skips.updates)

    def prepare(self, update: Update, largest: Largest | None) -> Callable[[], None]:
        """Raises whatever can be raised before a weight changes, and returns the action that changes them.

        `largest` is a collective that finds the maximum over the ranks. It is `None` on one process.
        """
        self._weights.begin_update()
        if (salt := self._compact.salt).is_due:
            self._refresh(update.gradients.slots)
            salt.settle(update.gradients.slots, largest)
            update.seed = self._seed
        parts, rest = self._engines.assign(update, self._refresh)
        in_batches, rest = ([], None) if rest is None else self._engines.batched_parts(rest)
        is_split = rest is not None and 0 < len(rest.gradients.slots) < len(update.gradients.slots)
        if is_split or any(part.gradients.slots for part in in_batches):
            update.gradients.tensors.clear()  # Each compact gradient is then freed as it is widened.
        if rest is not None:
            rest.gradients.make_editable()
        return partial(self._apply, parts, in_batches, rest)

    def _refresh(self, slots: Sequence[Slot]) -> bool:
        self._parameters.refuse_resized(slots)
        self._parameters.review_decay(slots)
        is_new = self._weights.refresh(slots)
        self._compact.fit(slots)
        return is_new

    def _apply(self, parts: list[Update], in_batches: list[Update], rest: Update | None) -> None:
        # The rest comes last, since it edits its gradients, and those may share memory with the other parts'.
        if (engine := self._engines.fused) is not None:
            for part in parts:
                engine.apply(part)
                engine.finish(part)
        for part in in_batches:
            self._own_steps.apply_in_batches(part)
        if rest is not None:
            self._compact.warn_of_widening(used := rest.gradients.slots)
            if len(used) < len(slots := self._parameters.slots_of(rest.optimizers)):
                # What another backward pass left on an idle parameter must not reach the optimizer.
                self._parameters.clear_grads()
                self._weights.refresh([slot for slot in set(slots).difference(used) if slot.master is not None])
            self._own_steps.apply_at_once(rest)

    def prepare_on_device(self, forecast: Forecast, limit: NormLimit) -> Callable[[], tuple[list[float], bool]] | None:
        """Returns an action with which the device decides and applies the update, or `None` if it needs the host.

        The action returns the forecast's numbers, and whether the update has been applied.
        """
        engine, gradients = self._engines.fused, forecast.gradients
        if engine is None or gradients.unscale < TINY_FACTOR or not engine.can_decide(forecast, limit):
            return None
        if self._weights.has_news or self._compact.salt.is_due:
            return None
        self._weights.catch_up()  # It may replace masters, so it comes before the plans are checked.
        if not (parts := self._engines.ready_parts(self.update_for(gradients, NO_CLIPPING))):
            return None
        self._weights.begin_update()

        def run() -> tuple[list[float], bool]:
            values, applied = engine.decide_and_apply(parts, forecast, limit)
            for part in parts if applied else ():
                engine.finish(part)
            self._weights.note_own_writes()  # Kernels that were told to do nothing may still count as writes.
            return values, applied

        return run

    def after_update(self) -> None:
        self._weights.note_own_writes()
        self._backend.after_update()
        self._weights.forget_casts()

    def after_hooks(self) -> None:
        self._weights.publish_edits()

    def wait_for_devices(self) -> None:
        wait_for_all_streams(slot.parameter for slot in self._parameters.slots)
