"""Step counts that live on the host, as those of torch's optimizers do unless they are fused or capturable."""

import numpy as np
from numpy.typing import NDArray

from ampstep.engines.plan import STEP, Plan
from ampstep.weights.parameters import states_of


class HostSteps:
    """Reads and advances the counts of the plan's tensors that `on_host` marks, for as long as that plan is current."""

    def __init__(self, plan: Plan, on_host: NDArray[np.bool_]) -> None:
        self.columns = np.flatnonzero(on_host)
        self._blank = np.where(plan.table[STEP] == 0, -1.0, 0.0)
        states = states_of(plan.optimizer, plan.weights)
        # These arrays share the counts' memory. A torch operation for each count would take several times as long.
        self._steps = [states[column]["step"].detach().view(()).numpy() for column in self.columns]

    def read(self) -> NDArray[np.float64]:
        """A number for each tensor: its count, 0 if that is on a device, or -1 if its optimizer counts no steps."""
        counts = self._blank.copy()
        counts[self.columns] = self._steps
        return counts

    def advance(self) -> None:
        for step in self._steps:
            step += 1
