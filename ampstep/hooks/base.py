"""The base class of hooks, and the lists of methods that the step calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ampstep.core.parameters import Slot
from ampstep.errors import BackwardError
from ampstep.result import StepResult

if TYPE_CHECKING:
    from ampstep._build import Parts
    from ampstep.step import OptimizerStep

TOTAL_NORM_KEY = "grad_2.0_norm_total"
NORM_KEY_PREFIX = "grad_2.0_norm/"


class Hook:
    """Subclass this and override any of its methods. One that is not overridden costs nothing.

    A hook that has `state_dict` and `load_state_dict` is saved and restored with the step.
    """

    def on_backward(self, step: OptimizerStep, loss: Tensor, backward_called: bool) -> bool:
        """Called for each micro-batch with the unscaled loss, before the backward pass.

        To take that pass over, call `step.backward` once or more and return `True`. `backward_called` tells whether
        an earlier hook has done so; only one may.
        """
        return False

    def before_update(self, step: OptimizerStep) -> None:
        """Called for finite windows. `.grad` of `step.named_parameters()` is the true gradient, not yet clipped.

        Edits to it count, and are checked again.
        """

    def log_grad_norm(self, step: OptimizerStep, norms: dict[str, float]) -> None:
        """Called before clipping, with L2 norms under `grad_2.0_norm/<name>` and `grad_2.0_norm_total`."""

    def after_update(self, step: OptimizerStep, result: StepResult) -> None:
        """Called after an applied update and the scheduler."""

    def on_skip(self, step: OptimizerStep, result: StepResult) -> None:
        """Called after a skipped window."""

    # For the ready-made hooks only.

    def _attach(self, parts: Parts) -> None:
        """The step has been built. Keeping `parts` itself would make a cycle, and delay freeing the masters."""

    def _on_discard(self) -> None:
        """A window was dropped by `discard()` or by an exception."""


class HookList:
    """A step's hooks, by the methods that they override."""

    def __init__(self, hooks: Hook | Iterable[Hook]) -> None:
        self.all = list(hooks) if isinstance(hooks, Iterable) else [hooks]
        for hook in self.all:
            if not isinstance(hook, Hook):
                raise TypeError(f"hooks must be instances of subclasses of ampstep.Hook, got {hook!r}.")
        self.on_backward = self._overriding("on_backward")
        self.before_update = self._overriding("before_update")
        self.log_grad_norm = self._overriding("log_grad_norm")
        self.after_update = self._overriding("after_update")
        self.on_skip = self._overriding("on_skip")
        self.on_discard = self._overriding("_on_discard")
        self.backward: Callable[[Tensor, bool], None] | None = None
        """What `step.backward` calls. Set only while `on_backward` runs."""

    def attach(self, parts: Parts) -> None:
        self._weights = parts.weights
        for hook in self.all:
            hook._attach(parts)

    def call_before_update(self, step: object) -> None:
        for before_update in self.before_update:
            before_update(step)

    def take_over_backward(self, step: object, loss: Tensor, backward: Callable[[Tensor, bool], None]) -> bool:
        """Calls each `on_backward`, and returns whether one has done the backward pass."""
        calls, taken = 0, False

        def counted(part: Tensor, retain_graph: bool) -> None:
            nonlocal calls
            calls += 1
            backward(part, retain_graph)

        self.backward = counted
        try:
            for on_backward in self.on_backward:
                calls = 0
                with self._weights.perturbed():
                    claims = bool(on_backward(step, loss, taken))
                name = getattr(on_backward, "__qualname__", "on_backward")
                if claims and taken:
                    raise BackwardError(f"{name} returned True, but an earlier hook had. Check backward_called first.")
                if claims and not calls:
                    raise BackwardError(
                        f"{name} returned True without calling step.backward. Call it, or return False."
                    )
                if calls and not claims:
                    raise BackwardError(f"{name} called step.backward, and so must return True.")
                taken |= claims
        finally:
            self.backward = None
        return taken

    def _overriding(self, name: str) -> list[Callable[..., Any]]:
        methods = [getattr(hook, name) for hook in self.all]
        return [method for method in methods if getattr(method, "__func__", None) is not getattr(Hook, name)]


def named_norms(slots: Sequence[Slot], norms: Sequence[float], total: float) -> dict[str, float]:
    named = {NORM_KEY_PREFIX + slot.name: norm for slot, norm in zip(slots, norms, strict=True)}
    named[TOTAL_NORM_KEY] = total
    return named
