from __future__ import annotations

import math
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ampstep._validation import nonnegative_number, positive_number, whole_number
from ampstep.compat.torch_internals import local
from ampstep.errors import TrainingCheckError, list_names
from ampstep.hooks.attached import Attachable, HookContext
from ampstep.hooks.base import NORM_KEY_PREFIX, TOTAL_NORM_KEY, Hook

if TYPE_CHECKING:
    from ampstep.result import StepResult
    from ampstep.step import OptimizerStep


class AssertTrained(Hook, Attachable):
    """For debugging: raises `TrainingCheckError`, naming the parameters, when training does not do what it should.

    It always checks that an applied update changed some weight, at the cost of a copy of the weights per update.

    Args:
        min_grad_norm: The least gradient norm, before clipping, that a parameter with a gradient may have.
        max_grad_norm: The greatest. A norm outside these bounds raises before the update is applied.
        max_idle_updates: Raise when a trainable parameter has had no gradient for this many updates in a row.
        warmup: Updates that may leave all weights as they were, as under a schedule that starts at `lr=0`.
    """

    def __init__(
        self,
        *,
        min_grad_norm: float = 0.0,
        max_grad_norm: float = math.inf,
        max_idle_updates: int | None = None,
        warmup: int = 0,
    ) -> None:
        self._least = nonnegative_number("min_grad_norm", min_grad_norm)
        self._most = positive_number("max_grad_norm", max_grad_norm, allow_inf=True)
        if self._least > self._most:
            raise ValueError(f"min_grad_norm ({min_grad_norm}) must not be above max_grad_norm ({max_grad_norm}).")
        self._max_idle = None if max_idle_updates is None else whole_number("max_idle_updates", max_idle_updates)
        self._warmup = whole_number("warmup", warmup, least=0)
        self._idle: dict[str, int] = {}
        self._before: dict[str, Tensor] = {}

    def __attach__(self, context: HookContext) -> None:
        self._context = context

    def log_grad_norm(self, step: OptimizerStep, norms: dict[str, float]) -> None:
        self._context.check_owner(step, "AssertTrained")
        each = {key.removeprefix(NORM_KEY_PREFIX): norm for key, norm in norms.items() if key != TOTAL_NORM_KEY}
        if outside := [f"{name} ({norm:.3g})" for name, norm in each.items() if not self._least <= norm <= self._most]:
            raise TrainingCheckError(
                f"Gradient norms outside [{self._least:g}, {self._most:g}]: {list_names(outside)}. "
                "The update was not applied."
            )
        self._before = {name: weight.detach().clone() for name, weight in self._weights(each)}

    def _weights(self, names: Container[str]) -> Iterator[tuple[str, Tensor]]:
        """The named weights at their masters' precision, since an update may change only the low bits."""
        self._context.parts.weights.reconcile()
        return (
            (slot.name, local(slot.exact_values()))
            for slot in self._context.parts.parameters.slots
            if slot.name in names
        )

    def after_update(self, step: OptimizerStep, result: StepResult) -> None:
        before, self._before = self._before, {}
        trainable = [slot.name for slot in self._context.parts.parameters.slots if slot.in_model.requires_grad]
        self._idle = {name: self._idle.get(name, 0) + 1 for name in trainable if name not in before}
        changed = any(not torch.equal(weight, before[name]) for name, weight in self._weights(before))
        ranks = self._context.parts.ranks
        if not (changed if ranks is None else ranks.on_any(changed)) and step.updates > self._warmup:
            cause = "Check the learning rate." if before else "The loss depends on none of them."
            raise TrainingCheckError(
                f"Update {step.updates} changed no weight of {list_names(list(before) or trainable)}. {cause}"
            )
        if self._max_idle and (idle := [name for name, count in self._idle.items() if count >= self._max_idle]):
            raise TrainingCheckError(
                f"No gradient for {self._max_idle} updates in a row: {list_names(idle)}. Look for a detach() or an "
                "unused layer, or freeze them."
            )

    def on_skip(self, step: OptimizerStep, result: StepResult) -> None:
        self._before = {}

    def state_dict(self) -> dict[str, Any]:
        """For how many updates each parameter has been idle."""
        return {"idle": dict(self._idle)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned."""
        self._idle = dict(state["idle"])
