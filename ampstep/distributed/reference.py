"""Agreeing on the reference that micro-batch weights are divided by, when a backward pass mixes ranks' gradients."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ampstep.distributed import host
from ampstep.distributed.base import BackwardPlan
from ampstep.errors import UnsupportedError
from ampstep.gradients.window import Window

PATIENCE = timedelta(minutes=1)
"""How long a rank whose loss is a constant waits to hear that the other ranks' losses are constants too."""
STATE_KEY = "even_weights"


class SharedReference:
    """The ranks exchange their weights before each micro-batch, and take the largest so far as the reference.

    Most loops give all micro-batches one weight. So if the last window did, and this one begins likewise, its first
    exchange is its only one. Another weight is then still exact, relative to the first.
    """

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self._device = group, device
        self._is_in_use = False
        """Whether the open window has had an exchange."""
        self._was_even = False
        """Whether all weights of the last window were equal."""
        self._is_fixed = False
        """Whether the open window needs no more exchanges."""

    def plan(self, window: Window, loss: Tensor | None, weight: float) -> BackwardPlan:
        is_constant, self._is_in_use = loss is not None and not loss.requires_grad, True
        if window.pending and self._is_fixed:
            if is_constant and not host.all_arrive(self._group, "constant loss", PATIENCE):
                raise _constant_loss()
            return BackwardPlan(weight, window.reference, not is_constant, loss)
        own = [weight, -weight, window.reference, is_constant]
        heaviest, minus_lightest, reference, any_constant = host.largest(own, self._group, self._device)
        if any_constant and heaviest:
            raise _constant_loss()
        begins_even = not window.pending and heaviest == -minus_lightest > 0
        self._is_fixed = self._was_even and begins_even and dist.get_world_size(self._group) > 1
        return BackwardPlan(weight, max(heaviest, reference), not any_constant, loss, counts=heaviest > 0)

    def release(self) -> None:
        """Resumes the exchanges, since a micro-batch that mixes no gradients lets each rank use its own reference."""
        self._is_fixed = False

    def close_window(self, is_even: bool) -> None:
        self._was_even = is_even and self._is_in_use
        self.forget_window()

    def forget_window(self) -> None:
        self._is_in_use = self._is_fixed = False

    def state_dict(self) -> dict[str, Any]:
        """The flags that choose the reference, which affects rounding and so an exact resume. Often empty under DDP."""
        flags = [self._was_even, self._is_in_use, self._is_fixed]
        return {STATE_KEY: flags} if any(flags) else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._was_even, self._is_in_use, self._is_fixed = state.get(STATE_KEY, [False] * 3)


def _constant_loss() -> UnsupportedError:
    return UnsupportedError(
        "A rank passed a loss that does not require grad, and the others would wait for it inside their backward pass. "
        "Give that rank the loss of any batch, with weight=0."
    )
