"""A window's life: it opens, takes micro-batches, and ends or is dropped."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from ampstep._validation import checked_loss
from ampstep.compat.profiling import phase
from ampstep.compat.signals import Uninterrupted
from ampstep.diagnostics.watchdog import Watchdog
from ampstep.distributed.base import BackwardPlan, Ranks
from ampstep.gradients.backend import Backend
from ampstep.gradients.step_state import StepState
from ampstep.gradients.window import Window
from ampstep.hooks.calling import HookList
from ampstep.policies.loss_scale import Scale
from ampstep.policies.stray_gradients import StrayGradients, own_passes
from ampstep.tensors.precision import Precision
from ampstep.update.agreement import Agreement
from ampstep.weights.buffer_guard import BufferGuard
from ampstep.weights.parameters import ParameterSet


@dataclass(eq=False)
class MicroBatches:
    """Runs backward passes into the open window. Its methods take `step` only to pass it on to the hooks."""

    state: StepState
    parameters: ParameterSet
    backend: Backend
    ranks: Ranks
    scale: Scale
    hooks: HookList
    strays: StrayGradients
    watchdog: Watchdog
    buffers: BufferGuard
    agreement: Agreement | None = None
    """Checks that all ranks have the same settings. It is `None` on one process."""

    @property
    def window(self) -> Window:
        return self.state.window

    @property
    def can_accumulate(self) -> bool:
        return not self.state.reevaluates

    def check(self) -> None:
        """Raises if the user has changed something since the last call that the backend or the ranks cannot handle."""
        self.backend.check()
        self.ranks.check()

    def admit(self, loss: Tensor, weight: float, precision: Precision) -> BackwardPlan:
        """Checks a micro-batch and plans its backward pass. A refusal here leaves the window as it was."""
        self.watchdog.check_first_loss(loss, precision)
        return self._plan(loss, weight)

    def admit_custom(self, weight: float) -> BackwardPlan:
        """As `admit`, for a micro-batch whose backward pass is the user's."""
        self.backend.check_custom_backward()
        return self._plan(None, weight)

    def _plan(self, loss: Tensor | None, weight: float) -> BackwardPlan:
        self.parameters.refuse_resized(self.state.window.sums)
        if not self.state.window.pending:
            self.watchdog.before_window()
        self.before_work()
        return self.ranks.plan_backward(self.state.window, loss, weight)

    def before_work(self) -> None:
        """Compares the ranks' settings and drops stray gradients. It may communicate, so every rank must call it.

        That happens before each micro-batch, and before `flush()` closes a window.
        """
        if self.agreement is not None:
            self.agreement.check()
        self.strays.drop()

    def add(self, step: object, plan: BackwardPlan, loss: Tensor, retain_graph: bool) -> bool:
        """Runs the backward pass of `loss` into the window. Returns whether the window is now to be closed."""
        window, closes = self.state.window, self.state.next_closes
        with phase("backward"):
            share = self._count(plan)
            if plan.weight:
                window.add_loss(loss, share)
            window.expects_more = not closes and self.state.accumulation_steps is not None
            has_hooks = bool(self.hooks.on_backward) and loss.requires_grad
            with (
                self.ranks.during_backward(window, plan, closes, not has_hooks) as buckets,
                self.watchdog.around_backward(),
                own_passes(self.parameters),
            ):
                if has_hooks:
                    self._backward_with_hooks(step, plan, loss, window.scale * share, retain_graph)
                elif plan.runs:
                    self.backend.backward(loss, window.scale * share, window, retain_graph, buckets)
                    if not closes:
                        self.backend.keep_safe(window)
        return closes

    def _backward_with_hooks(
        self, step: object, plan: BackwardPlan, loss: Tensor, factor: float, retain_graph: bool
    ) -> None:
        """Lets the `on_backward` hooks run backward passes of their own, and runs the usual one if none has."""
        window = self.state.window

        def backward(part: Tensor, retain: bool) -> None:
            self.strays.drop()
            if plan.runs:
                self.backend.backward(part, factor, window, retain or retain_graph)
                self.backend.keep_safe(window)

        if self.hooks.take_over_backward(step, loss, backward):
            self.strays.drop()
        else:
            backward(loss, False)

    def add_custom(self, step: object, plan: BackwardPlan, function: Callable[[float], object]) -> bool:
        """As `add`, but `function` computes the loss and runs the backward passes."""
        window, closes = self.state.window, self.state.next_closes
        with phase("backward"):
            share = self._count(plan)
            with self.ranks.during_backward(window, plan, closes, False), self.watchdog.around_backward():
                with torch.enable_grad(), own_passes(self.parameters):
                    returned = self.backend.custom_backward(
                        function, window.scale * share, window if plan.runs else Window()
                    )
                if returned is None:
                    raise TypeError("custom_backward's function returned None. Return the unscaled loss.")
                loss = checked_loss(returned, may_be_constant=True)
                if plan.weight:
                    window.add_loss(loss, share)
                if self.hooks.on_backward:
                    self.hooks.take_over_backward(step, loss.detach(), None)
                    self.strays.drop()
        return closes

    def _count(self, plan: BackwardPlan) -> float:
        """Counts a micro-batch in the window, and returns its weight relative to the window's reference."""
        window = self.state.window
        if not window.pending:
            window.open(self.scale.open_window(), self.scale.in_gradients)
        self.backend.make_editable(window)
        if plan.reference != window.reference and window.sums:
            self.backend.rescale(window, window.reference / plan.reference)
        return window.add(plan.weight, plan.reference)

    def complete(self) -> Window:
        """Returns the finished window, with its sums on the devices of the optimizer's parameters."""
        self.backend.deliver(self.state.window)
        return self.state.window

    def start_again(self) -> None:
        """Starts an empty window, for an optimizer that evaluates the loss again within one update."""
        self.state.window = Window()

    def resume(self, window: Window, rescale: bool) -> None:
        """Goes on with a checkpoint's window. If that ran in another mode, its sums are brought to this one's scale."""
        self.parameters.clear_grads()
        self.state.window = window
        for slot in window.sums:
            slot.buffer = None  # The loaded sum takes the buffer's place, so keeping both would waste memory.
        if window.pending and rescale:
            old = window.scale
            window.open(self.scale.open_window(), self.scale.in_gradients)
            self.backend.make_editable(window)
            self.backend.rescale(window, window.scale / old)

    def end(self, is_skipped: bool) -> None:
        """Forgets a window that has been applied or skipped. From here on, hooks may call the step."""
        # A batch of weight 0 may have been NaN without causing a skip.
        self.buffers.after_window(may_be_spoilt=is_skipped or self.state.window.has_weight_0)
        self.state.window, self.state.busy = Window(), False
        self.ranks.after_window()

    def drop(self) -> None:
        with Uninterrupted():
            self.state.window = Window()
            self.parameters.clear_grads()
            self.scale.forget_window()
            with suppress(
                RuntimeError
            ):  # A device that has failed raises again, and the first error is the one to report.
                self.buffers.after_window(may_be_spoilt=True)
            self.ranks.forget_window()
            self.hooks.call_discarded()
