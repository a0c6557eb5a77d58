"""The stages that close a window: reduce, measure, decide and apply. They are the same if a device decides."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from torch import Tensor

from ampstep._log import add_note, annotate
from ampstep.compat.frameworks import Framework
from ampstep.compat.profiling import phase
from ampstep.compat.signals import Uninterrupted
from ampstep.distributed.base import Ranks
from ampstep.gradients.closed_window import Gradients
from ampstep.gradients.norms import Measurement
from ampstep.gradients.window import Window
from ampstep.hooks.base import named_norms
from ampstep.hooks.calling import HookList
from ampstep.policies.clipper import Clipper
from ampstep.policies.schedulers import Schedulers
from ampstep.policies.skipping import SkipPolicy
from ampstep.result import StepResult
from ampstep.tensors.transfers import Measured, read
from ampstep.update.closures import Reevaluation
from ampstep.update.decision import Decision
from ampstep.update.micro_batches import MicroBatches
from ampstep.update.updater import Updater
from ampstep.weights.step_weights import StepWeights

T = TypeVar("T")


@dataclass(eq=False)
class Pipeline:
    """Takes a complete window through its stages. Its methods take `step` only to pass it on to the hooks."""

    micro_batches: MicroBatches
    ranks: Ranks
    skips: SkipPolicy
    hooks: HookList
    clipper: Clipper
    updater: Updater
    schedulers: Schedulers
    cuda_sync: bool
    framework: Framework

    def close(self, step: object) -> StepResult:
        # Signal handlers wait until the last hook has run, so that a checkpoint which one of them saves is exact.
        with Uninterrupted():
            self.updater.check()
            decision = self._measure_and_decide(step)
            if decision.update is not None:
                with phase("update"):
                    apply_update = self.updater.prepare(decision.update, self.ranks.largest)
                    self._writing(apply_update)
                    del apply_update  # It holds the gradients, which are to be freed before user code runs.
            with phase("after_update"):
                return self._conclude(step, decision)

    def reevaluate(self, step: object, add_batch: Callable[[], object], weights: StepWeights) -> StepResult:
        """Evaluates the loss once. Unless that ends in a skip, the optimizer runs and may ask for more evaluations."""

        def evaluate(logs: bool = False) -> Decision:
            self.micro_batches.start_again()
            add_batch()
            return self._measure_and_decide(step, logs)

        self.updater.check()
        decision = evaluate(logs=True)
        with Uninterrupted():
            if decision.reason is None:
                with phase("update"):
                    decision = Reevaluation(decision, evaluate, weights, self.ranks).run()
            return self._conclude(step, decision)

    def _measure_and_decide(self, step: object, logs: bool = True) -> Decision:
        """A device that can decide by itself has applied an ordinary update by the time that this returns."""
        with self.micro_batches.backend.own_arithmetic():
            window = self.micro_batches.complete()
            measurement, is_applied = self._measure_or_apply(window)
            return self._decide(step, window, measurement, is_applied, logs)

    def _measure_or_apply(self, window: Window) -> tuple[Measurement, bool]:
        """Reduces, measures and reads. Also returns whether the device has applied the update meanwhile."""
        ranks, updater = self.ranks, self.updater

        # Neither reducing nor measuring waits for the device.
        with phase("reduce"):
            gradients = ranks.reduce(window)
        with phase("measure"):
            numbers = ranks.numbers_to_read(window, gradients)

        # This is an ordinary update's only read. A device that can decide by itself applies the update meanwhile.
        queue = self._prepare_on_device(window, gradients, numbers) if updater.decides_on_device else None
        with phase("read" if queue is None else "update"):
            values, applied = (read(*numbers), False) if queue is None else self._writing(queue)
        measurement = ranks.interpret(window, gradients, values)
        updater.align_ranks(ranks, measurement)
        return measurement, applied

    def _decide(self, step: object, window: Window, measurement: Measurement, applied: bool, logs: bool) -> Decision:
        ranks, hooks, updater = self.ranks, self.hooks, self.updater
        if reason := self.skips.reason_to_skip(measurement):
            return Decision.to_skip(window, measurement, reason)

        if hooks.before_update and not self._let_user_edit(measurement, partial(hooks.call_before_update, step)):
            return Decision.to_skip(window, measurement, "nonfinite_grad")
        norms, slots, totals = measurement.norms, measurement.gradients.slots, measurement.totals
        for log_grad_norm in hooks.log_grad_norm if logs else ():
            log_grad_norm(step, named_norms(slots, norms.each, norms.total))

        clipping = self.clipper.decide(norms, slots, updater.groups)
        clipped = clipping.clipped
        if clipping.skip:
            return Decision.to_skip(window, measurement, "spike")
        if (function := clipping.function) is not None:
            # The gradients are measured as the function gets them, so that their norms stay equal if it edits nothing.
            updater.make_true(measurement.gradients)
            unclipped = ranks.norms(measurement.gradients)
            if not self._let_user_edit(measurement, lambda: function([slot.optimized for slot in slots])):
                return Decision.to_skip(window, measurement, "nonfinite_grad")
            clipped = measurement.norms.each != unclipped.each

        update = None if applied else updater.update_for(measurement.gradients, clipping, measurement.norms.total)
        return Decision(totals.loss, norms.total, totals.weight, window.loss_scale, update, clipped, slots)

    def _conclude(self, step: object, decision: Decision) -> StepResult:
        """Updates the counters and the loss scale after an update or a skip, and then calls schedulers and hooks."""
        result, decision.update = decision.result(), None  # The gradients are freed before user code runs.
        if result.updated or result.reason == "spike":
            self.clipper.observe(max(decision.grad_norm, decision.peak_norm))
        if result.skipped:
            error = self.skips.count_skip(result)
            if not self.hooks.restore_buffers:
                error = self.micro_batches.buffers.error_for_lost() or error
            self.micro_batches.end(is_skipped=True)
            for on_skip in self.hooks.on_skip:
                on_skip(step, result)
            if error is not None:
                raise error
            return result

        self.skips.count_update()
        self.updater.after_update()
        self.micro_batches.end(is_skipped=False)
        self.micro_batches.watchdog.after_update(decision.used)
        if self.cuda_sync:
            self.updater.wait_for_devices()
        try:
            self.framework.after_update()
            self.schedulers.advance(self.skips.updates)
            if self.hooks.after_update:
                self.hooks.call_after_update(step, result, decision.used if self.schedulers.edit_no_weights else ())
        except Exception as failure:
            number = self.skips.updates
            add_note(failure, f"Update {number} was applied before this error. Later schedulers and hooks missed it.")
            raise
        self.updater.after_hooks()
        return result

    def _prepare_on_device(
        self, window: Window, gradients: Gradients, numbers: Sequence[Measured]
    ) -> Callable[[], tuple[list[float], bool]] | None:
        """Prepares an update that the device decides on. Returns `None` if hooks or the clipper need the host first."""
        limit, tensors = self.clipper.norm_limit, [each for each in numbers if isinstance(each, Tensor)]
        if limit is None or self.hooks.before_update or self.hooks.log_grad_norm or len(tensors) < len(numbers):
            return None
        forecast = self.ranks.forecast(window, gradients, tensors)
        return None if forecast is None else self.updater.prepare_on_device(forecast, limit)

    def _let_user_edit(self, measurement: Measurement, edit: Callable[[], object]) -> bool:
        """Lets user code edit the gradients, measures them again, and returns whether they are still finite."""
        with phase("before_update"):
            measurement.gradients = self.updater.let_user_edit(measurement.gradients, edit, self.ranks.slots)
            measurement.norms = self.ranks.norms(measurement.gradients)
        return math.isfinite(measurement.norms.total)

    def _writing(self, action: Callable[[], T]) -> T:
        """Runs the part of an update that writes weights. A failure there cannot be undone, so the error says so."""
        try:
            return action()
        except BaseException as error:
            annotate(
                error,
                f"{type(error).__name__} interrupted update {self.skips.updates + 1} as it was being applied. It may "
                "be partial: some weights and optimizer state updated, others not. It is not counted. To be exact, go "
                "back to the last checkpoint.",
            )
            raise
