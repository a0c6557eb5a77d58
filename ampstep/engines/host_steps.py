"""Step counts that live on the host, as those of torch's optimizers do unless they are fused or capturable."""

from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

from ampstep.tensors.tables import Table


class HostSteps:
    """Reads and advances them all at once. `Plan.is_current` vouches for their addresses."""

    def __init__(self, addresses: Table, on_host: NDArray[np.bool_]) -> None:
        self.columns = np.flatnonzero(on_host)
        self._blank = np.where(addresses == 0, -1.0, 0.0)
        self._memory, self._places = np.zeros(0, dtype=np.float32), self.columns
        if len(self.columns):
            # One array laid over the addresses from the lowest count to the highest, and touched only at the counts.
            # A torch operation per count would take longer than the update does.
            lowest = int(addresses[on_host].min())
            self._places = (addresses[on_host] - lowest) // 4
            shape = (int(self._places.max()) + 1,)
            interface = {"version": 3, "data": (lowest, False), "shape": shape, "typestr": self._memory.dtype.str}
            self._memory = np.asarray(SimpleNamespace(__array_interface__=interface))

    def read(self) -> NDArray[np.float64]:
        """One per tensor: 0 for a count that is elsewhere, and -1 where there is none."""
        counts = self._blank.copy()
        counts[self.columns] = self._memory[self._places]
        return counts

    def advance(self) -> None:
        self._memory[self._places] += 1
