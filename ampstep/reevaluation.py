"""Optimizers that evaluate the loss themselves, several times per update: LBFGS, SAM."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS

from ampstep.engines import torch_engine
from ampstep.interrupts import Uninterrupted
from ampstep.optimizers import state_holders
from ampstep.parts import Parts
from ampstep.torch_internals import local, version
from ampstep.verdict import Verdict


class _Abandoned(BaseException):
    """Unwinds `optimizer.step` from inside the closure. Not an Exception, so that no optimizer catches it."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class _Snapshot:
    """Weights, optimizer state and options from before the update."""

    def __init__(self, parts: Parts) -> None:
        self._slots = [slot for slot in parts.parameters.slots if slot.parameter.requires_grad]
        self._weights = [slot.target.detach().clone() for slot in self._slots]
        self._groups: list[tuple[Any, Any]] = [(group, dict(group)) for group in parts.parameters.groups]
        # LBFGS keeps hundreds of vectors in lists, and never writes into one.
        self._states: list[tuple[Any, Any]] = [
            (holder.state, _copied(holder.state, share_lists=isinstance(holder, LBFGS)))
            for holder in state_holders(parts.parameters.optimizers[0])
        ]

    def weights_unchanged(self) -> bool:
        return all(torch.equal(local(s.parameter), local(w)) for s, w in zip(self._slots, self._weights, strict=True))

    def restore(self) -> None:
        """The masters must be standing in."""
        with torch.no_grad():
            for slot, weight in zip(self._slots, self._weights, strict=True):
                slot.parameter.copy_(weight)
        for live, kept in (*self._groups, *self._states):
            live.clear()
            live.update(kept)


def _copied(value: Any, share_lists: bool) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: _copied(item, share_lists) for key, item in value.items()}
    if isinstance(value, list):
        return list(value) if share_lists else [_copied(item, share_lists) for item in value]
    return value


class Reevaluation:
    """One update. `evaluate()` computes the loss and the verdict at the model's current weights."""

    def __init__(self, parts: Parts, first: Verdict, evaluate: Callable[[], Verdict]) -> None:
        self._parts, self._first, self._evaluate = parts, first, evaluate
        self._masters = parts.backend.masters
        self._unasked: list[object] | None = None

    def run(self) -> Verdict:
        """Returns the first verdict; with a reason, and everything as it was, if a later evaluation had one."""
        update, parts = self._first.update, self._parts
        assert update is not None
        parts.ranks.before_weights_change()
        with self._masters.standing_in():
            self._snapshot = _Snapshot(parts)
            try:
                # SAM expects gradients before it calls the closure.
                self._hand_over(self._first)
                self._unasked = self._gradient_marks()
                torch_engine.decay(update)
                torch_engine.run_optimizer(update, parts.parameters.optimizers[0], self._closure)
            except BaseException as error:
                with Uninterrupted():
                    self._snapshot.restore()
                if not isinstance(error, _Abandoned):
                    raise
                last = error.verdict
                return replace(self._first, update=None, clipped=False, reason=last.reason, culprits=last.culprits)
            finally:
                parts.parameters.clear_grads()
        return self._first

    def _closure(self) -> Tensor:
        unasked, self._unasked = self._unasked, None
        # LBFGS begins by asking for the evaluation that has just been made.
        untouched = unasked == self._gradient_marks() and self._snapshot.weights_unchanged()
        if unasked is not None and not self._parts.ranks.on_any(not untouched):
            return torch.tensor(self._first.loss, dtype=torch.float64)
        self._masters.take_back()
        try:
            torch.clear_autocast_cache()
            verdict = self._evaluate()
        finally:
            self._masters.lend()
        if verdict.reason is not None:
            raise _Abandoned(verdict)
        self._hand_over(verdict)
        return torch.tensor(verdict.loss, dtype=torch.float64)

    def _hand_over(self, verdict: Verdict) -> None:
        assert verdict.update is not None
        gradients = verdict.update.gradients
        self._parts.parameters.clear_grads()
        gradients.make_editable()
        gradients.multiply(verdict.update.factors, verdict.update.limit)
        gradients.attach([slot.parameter for slot in gradients.slots])

    def _gradient_marks(self) -> list[object]:
        grads = [slot.parameter.grad for slot in self._parts.parameters.slots]
        return [None if grad is None else (id(grad), version(grad)) for grad in grads]
