"""Step counts that live on the host, as those of torch's optimizers do unless they are fused or capturable."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ampstep.engines.plan import STEP, Plan
from ampstep.tensors import multi_tensor
from ampstep.weights.parameters import states_of


class HostSteps:
    """Reads and advances the counts of the plan's tensors that `on_host` marks, for as long as that plan is current."""

    def __init__(self, plan: Plan, on_host: NDArray[np.bool_]) -> None:
        self.columns = np.flatnonzero(on_host)
        self._blank = np.where(plan.table[STEP] == 0, -1.0, 0.0)
        states = states_of(plan.optimizer, plan.weights)
        self._steps = [states[column]["step"].detach() for column in self.columns]

    def read(self) -> NDArray[np.float64]:
        """A number for each tensor: its count, 0 if that is on a device, or -1 if its optimizer counts no steps."""
        counts = self._blank.copy()
        counts[self.columns] = list(map(Tensor.item, self._steps))
        return counts

    def advance(self) -> None:
        multi_tensor.increment_(self._steps)
