"""Optimizers that evaluate the loss themselves, several times per update: LBFGS, SAM."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from ampstep.compat.optimizers import needs_closure, state_holders
from ampstep.compat.signals import Uninterrupted
from ampstep.compat.torch_internals import local, version
from ampstep.distributed.base import Ranks
from ampstep.engines.torch import engine as torch_engine
from ampstep.update.decision import Decision
from ampstep.weights.parameters import ParameterSet
from ampstep.weights.step_weights import StepWeights


def checked_reevaluation(optimizers: list[Optimizer], asked: bool | None, *, clips: bool, shared: bool) -> bool:
    """Whether the optimizer calls the closure itself. Refuses what cannot go with the answer."""
    reevaluates = any(map(needs_closure, optimizers)) if asked is None else bool(asked)
    if clips and any(isinstance(optimizer, LBFGS) for optimizer in optimizers):
        raise ValueError(
            "LBFGS cannot be combined with clipping, which breaks its line search. Drop clip and max_grad_norm."
        )
    if not reevaluates and any(isinstance(optimizer, LBFGS) for optimizer in optimizers):
        raise ValueError("reevaluate=False cannot work with LBFGS, which must call the closure. Leave it out.")
    if reevaluates and len(optimizers) > 1:
        raise ValueError("An optimizer that re-evaluates the loss cannot share a step. Give each optimizer its own.")
    if reevaluates and shared:
        raise ValueError(
            "shared_model cannot work with an optimizer that re-evaluates: other workers would see its trial weights."
        )
    return reevaluates


class _Abandoned(BaseException):
    """Unwinds `optimizer.step` from inside the closure. It is no Exception, so no optimizer catches it."""

    def __init__(self, decision: Decision) -> None:
        self.decision = decision


class _Snapshot:
    """Weights, optimizer state and options from before the update."""

    def __init__(self, parameters: ParameterSet) -> None:
        self._slots = [slot for slot in parameters.slots if slot.parameter.requires_grad and not slot.is_placeholder]
        self._weights = [slot.optimized.detach().clone() for slot in self._slots]
        self._groups: list[tuple[Any, Any]] = [(group, dict(group)) for group in parameters.groups]
        # LBFGS keeps hundreds of vectors in lists, and never writes into one.
        self._states: list[tuple[Any, Any]] = [
            (holder.state, _copied(holder.state, share_lists=isinstance(holder, LBFGS)))
            for holder in state_holders(parameters.optimizers[0])
        ]

    def weights_unchanged(self) -> bool:
        return all(torch.equal(local(s.parameter), local(w)) for s, w in zip(self._slots, self._weights, strict=True))

    def restore(self) -> None:
        """The masters must be swapped in when this is called."""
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
    """Makes one update. `evaluate()` computes the loss and the decision at the model's current weights."""

    def __init__(self, first: Decision, evaluate: Callable[[], Decision], weights: StepWeights, ranks: Ranks) -> None:
        self._first, self._evaluate, self._weights, self._ranks = first, evaluate, weights, ranks
        self._unasked: list[int] | None = None
        """The versions of the first evaluation's gradients, until the optimizer first calls the closure."""
        self._clipped, self._peak_norm = first.clipped, first.grad_norm

    def run(self) -> Decision:
        """Returns the first decision. If a later one has a reason to skip, returns that, with everything as it was."""
        update = self._first.update
        assert update is not None
        self._weights.begin_update()
        self._weights.refresh()
        update.parameters.review_decay(update.gradients.slots)
        with self._weights.masters_swapped_in(update.parameters.slots):
            self._snapshot = _Snapshot(update.parameters)
            try:
                # SAM expects gradients before it calls the closure.
                self._hand_over(self._first)
                self._unasked = self._first_versions()
                torch_engine.decay(update)
                torch_engine.run_optimizer(update, update.optimizers[0], self._closure)
            except BaseException as error:
                with Uninterrupted():
                    self._snapshot.restore()
                if not isinstance(error, _Abandoned):
                    raise
                return error.decision
            finally:
                update.parameters.clear_grads()
        return replace(self._first, clipped=self._clipped, peak_norm=self._peak_norm)

    def _closure(self) -> Tensor:
        if self._asks_for_the_first():
            decision = self._first
            self._attach(decision)
        else:
            assert self._first.update is not None
            self._first.update.parameters.clear_grads()
            with self._weights.rounded_for_evaluation(), torch.enable_grad():
                decision = self._evaluate()
            if decision.reason is not None:
                raise _Abandoned(decision)
            self._clipped |= decision.clipped
            self._peak_norm = max(self._peak_norm, decision.grad_norm)
            self._hand_over(decision)
        return torch.tensor(decision.loss, dtype=torch.float64, device="cpu")

    def _asks_for_the_first(self) -> bool:
        """Whether the first evaluation can serve this call of the closure. LBFGS begins by asking for it again."""
        unasked, self._unasked = self._unasked, None
        if unasked is None:
            return False
        untouched = unasked == self._first_versions() and self._snapshot.weights_unchanged()
        return not self._ranks.on_any(not untouched)

    def _hand_over(self, decision: Decision) -> None:
        assert decision.update is not None
        decision.update.gradients.make_editable()
        decision.update.gradients.multiply(decision.update.factors, decision.update.limit)
        self._attach(decision)

    def _attach(self, decision: Decision) -> None:
        assert decision.update is not None
        gradients = decision.update.gradients
        decision.update.parameters.clear_grads()
        decision.update.parameters.set_grads(gradients.slots, [s.parameter for s in gradients.slots], gradients.tensors)

    def _first_versions(self) -> list[int]:
        assert self._first.update is not None
        return list(map(version, self._first.update.gradients.tensors))
