"""A window's life: it opens, takes micro-batches, and ends or is dropped."""

from collections.abc import Callable

from torch import Tensor

from ampstep.backends.base import Backend
from ampstep.core.interrupts import Uninterrupted
from ampstep.core.state import StepState
from ampstep.core.window import Window
from ampstep.distributed.base import Ranks
from ampstep.hooks.calling import HookList
from ampstep.policies.loss_scale import Scale


class MicroBatches:
    """Runs backward passes into the open window."""

    def __init__(
        self,
        state: StepState,
        backend: Backend,
        ranks: Ranks,
        scale: Scale,
        hooks: HookList,
        on_first_loss: Callable[[Tensor], None],
    ) -> None:
        self._state, self._backend, self._ranks, self._scale, self._hooks = state, backend, ranks, scale, hooks
        self._on_first_loss: Callable[[Tensor], None] | None = on_first_loss

    @property
    def window(self) -> Window:
        return self._state.window

    @property
    def can_accumulate(self) -> bool:
        return not self._state.reevaluates

    def check(self) -> None:
        """Refuses what the user has changed since the last call, if it cannot be right."""
        self._backend.check()
        self._ranks.check()

    def add(self, step: object, loss: Tensor, weight: float, retain_graph: bool, closes: bool) -> None:
        """`step` is for the hooks."""
        window, ranks, hooks = self._state.window, self._ranks, self._hooks
        if self._on_first_loss is not None:
            check, self._on_first_loss = self._on_first_loss, None
            check(loss)
        if not window.pending:
            window.open(self._scale.open_window(), self._scale.in_gradients)
        self._backend.make_editable(window)
        factor = window.scale * window.add(loss, weight, ranks.reference(weight, window))

        def backward(part: Tensor, retain: bool) -> None:
            if weight or ranks.never_skips_backward:
                self._backend.backward(part, factor, window, retain or retain_graph)
            else:
                self._backend.clear_grads()

        with ranks.during_backward(window, weight, closes, one_pass=not hooks.on_backward):
            if not (hooks.on_backward and hooks.take_over_backward(step, loss, backward)):
                backward(loss, False)

    def complete(self) -> Window:
        """The window, which takes no more micro-batches."""
        self._backend.deliver(self._state.window)
        return self._state.window

    def start_again(self) -> None:
        """For another evaluation within one update."""
        self._state.window = Window()

    def resume(self, window: Window, rescale: bool) -> None:
        """Goes on with a checkpoint's window. If that ran in another mode, its sums are brought to this one's scale."""
        self._backend.clear_grads()
        self._state.window = window
        if window.pending and rescale:
            old = window.scale
            window.open(self._scale.open_window(), self._scale.in_gradients)
            self._backend.make_editable(window)
            window.rescale(window.scale / old)

    def end(self) -> None:
        """The window was applied or skipped. From here on, hooks may call the step."""
        self._state.window, self._state.busy = Window(), False
        self._ranks.after_window()

    def drop(self) -> None:
        with Uninterrupted():
            self._state.window = Window()
            self._backend.clear_grads()
            self._scale.forget_window()
            self._ranks.forget_window()
            self._hooks.call_discarded()
