"""Calling a step's hooks."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from ampstep.errors import BackwardError
from ampstep.hooks.attached import Attachable, HookContext
from ampstep.hooks.base import Hook
from ampstep.hooks.restore_buffers import RestoreBuffers
from ampstep.result import StepResult
from ampstep.weights.parameters import ParameterSet, Slot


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
        self._attachable = [hook for hook in self.all if isinstance(hook, Attachable)]
        self.backward: Callable[[Tensor, bool], None] | None = None
        """The function that `step.backward` calls. It is set only while `on_backward` runs."""

    @property
    def restore_buffers(self) -> bool:
        return any(isinstance(hook, RestoreBuffers) for hook in self.all)

    def check(self, parameters: ParameterSet) -> None:
        for hook in self._attachable:
            hook.__check__(parameters)

    def attach(self, context: HookContext, are_copies: bool) -> None:
        """Copies of hooks have a context already, and keep their state as it is."""
        self.parts = context.parts
        for hook in () if are_copies else self._attachable:
            hook.__attach__(context)

    def call_moved(self) -> None:
        for hook in self._attachable:
            hook.__moved__()

    def call_discarded(self) -> None:
        for hook in self._attachable:
            hook.__discarded__()

    def call_before_update(self, step: object) -> None:
        for before_update in self.before_update:
            before_update(step)

    def call_after_update(self, step: object, result: StepResult, untouched: Sequence[Slot]) -> None:
        """Calls each `after_update`. `untouched` has the slots that nothing can have edited since their update."""
        try:
            for after_update in self.after_update:
                if not getattr(after_update, "edits_no_weights", False):
                    untouched = ()
                self.parts.weights.just_updated = untouched
                after_update(step, result)
        finally:
            self.parts.weights.just_updated = ()

    def take_over_backward(self, step: object, loss: Tensor, backward: Callable[[Tensor, bool], None] | None) -> bool:
        """Calls each `on_backward`, and returns whether the backward pass is done, as it is if `backward` is `None`."""
        calls, taken = 0, backward is None

        def counted(part: Tensor, retain_graph: bool) -> None:
            nonlocal calls
            calls += 1
            if backward is None:
                raise BackwardError(
                    "step.backward was called after custom_backward's pass. Check backward_called first."
                )
            backward(part, retain_graph)

        self.backward = counted
        try:
            for on_backward in self.on_backward:
                calls = 0
                with self.parts.weights.perturbed():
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
