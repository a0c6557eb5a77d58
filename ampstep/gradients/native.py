"""The backend for plain torch: fp32 parameters, and 16-bit ones with masters."""

from collections.abc import Callable

import torch
from torch import Tensor

from ampstep.gradients.arrival import Arrival, EarlyBuckets
from ampstep.gradients.backend import Backend, T
from ampstep.gradients.window import Window
from ampstep.tensors.precision import at_least_fp32
from ampstep.weights.parameters import Slot


class NativeBackend(Backend):
    """Runs autograd, which leaves the gradients on the parameters."""

    def backward(
        self, loss: Tensor, factor: float, window: Window, retain_graph: bool, buckets: EarlyBuckets | None = None
    ) -> None:
        earlier = set(window.sums) if factor == 0 else None
        self._accumulator.lend_sums(window)
        # Seeding the pass, rather than multiplying the loss, works under no_grad and adds nothing to the graph.
        dtype = at_least_fp32(loss.dtype)
        seed = None if factor == 1 else torch.full((), factor, dtype=dtype, device=loss.device)
        arrival = Arrival(self._parameters, self._accumulator, window)
        arrival.backward(loss, seed, retain_graph, buckets)
        _note_weightless(window, earlier, arrival.reached)

    def custom_backward(self, function: Callable[[float], T], factor: float, window: Window) -> T:
        # The sums stay off `.grad`, where a `zero_grad()` in the user's code would wipe them.
        earlier = set(window.sums) if factor == 0 else None
        arrival = Arrival(self._parameters, self._accumulator, window)
        result = arrival.custom_backward(function, factor)
        _note_weightless(window, earlier, arrival.reached)
        return result


def _note_weightless(window: Window, earlier: set[Slot] | None, reached: list[Slot]) -> None:
    """Keeps track of the slots that only micro-batches of weight 0 have reached, which must not be updated.

    If this micro-batch has weight 0, `earlier` holds the slots that had a sum before it. Otherwise it is `None`.
    """
    if earlier is not None:
        window.weightless.update(slot for slot in reached if slot not in earlier)
    elif window.weightless:
        window.weightless.difference_update(reached)
