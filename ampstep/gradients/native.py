"""The backend for plain torch: fp32 parameters, and 16-bit ones with masters."""

from collections.abc import Callable

import torch
from torch import Tensor

from ampstep.gradients.backend import Backend, T
from ampstep.gradients.window import Window
from ampstep.tensors.precision import at_least_fp32
from ampstep.tensors.streams import wait_after_failed_backward
from ampstep.weights.parameters import Slot


class NativeBackend(Backend):
    """Runs autograd, which leaves the gradients on the parameters."""

    def backward(self, loss: Tensor, factor: float, window: Window, retain_graph: bool) -> None:
        earlier = set(window.sums) if factor == 0 else None
        self._accumulator.lend_sums(window)
        # Seeding the pass, rather than multiplying the loss, works under no_grad and adds nothing to the graph.
        dtype = at_least_fp32(loss.dtype)
        seed = None if factor == 1 else torch.full((), factor, dtype=dtype, device=loss.device)
        reached: list[Slot] = []
        try:
            with self._accumulator.folding(window, reached):
                loss.backward(seed, retain_graph=retain_graph)
        except BaseException:
            wait_after_failed_backward(self._parameters.sources)
            raise
        _note_weightless(window, earlier, self._accumulator.collect(window, self._parameters.slots) + reached)

    def custom_backward(self, function: Callable[[float], T], factor: float, window: Window) -> T:
        # The sums stay off `.grad`, where a `zero_grad()` in the user's code would wipe them.
        earlier = set(window.sums) if factor == 0 else None
        reached: list[Slot] = []
        try:
            with self._accumulator.summing_pieces(window, reached):
                result = function(factor)
        except BaseException:
            wait_after_failed_backward(self._parameters.sources)
            raise
        _note_weightless(window, earlier, reached)
        return result


def _note_weightless(window: Window, earlier: set[Slot] | None, reached: list[Slot]) -> None:
    """`earlier`: for a micro-batch of weight 0, the slots that had a sum before it."""
    if earlier is not None:
        window.weightless.update(slot for slot in reached if slot not in earlier)
    elif window.weightless:
        window.weightless.difference_update(reached)
