from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ampstep._validation import whole_number
from ampstep.hooks.base import Hook

if TYPE_CHECKING:
    from ampstep.step import OptimizerStep


class GradNormLogger(Hook):
    """Calls `log(norms, update)` for updates number `every`, `2 * every` and so on; the first update is number 1.

    `norms` is as in `Hook.log_grad_norm`. It comes from the pass that checks for overflow, and costs no other.
    """

    def __init__(self, log: Callable[[dict[str, float], int], object], every: int = 1) -> None:
        if not callable(log):
            raise TypeError(f"log must be a function of (norms, update), got {log!r}.")
        self._log, self._every = log, whole_number("every", every)

    def log_grad_norm(self, step: OptimizerStep, norms: dict[str, float]) -> None:
        if (update := step.updates + 1) % self._every == 0:
            self._log(norms, update)
