"""Adding 16-bit gradients to their fp32 sums during the backward pass, so that no full set of both is alive."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from ampstep.tensors.precision import HALF_DTYPES
from ampstep.tensors.streams import CallersStreams
from ampstep.weights.parameters import ParameterSet, Slot

LARGE = 2**14
"""Elements. A hook on a smaller tensor would cost more time than its gradient does memory."""
# Gradients are folded in about this many batches at most, however many tensors there are.
_BATCHES = 64


class NarrowGradients:
    """Which parameters get 16-bit gradients. Sharded ones are not folded: FSDP has a stream of its own for them."""

    def __init__(self, parameters: ParameterSet) -> None:
        self.layouts = parameters.layouts
        self.are_all_16_bit = all(source.dtype in HALF_DTYPES for source in parameters.sources)
        plain = (slot for slot in parameters.slots if not (slot.sharded or slot.is_placeholder))
        self.large = [slot for slot in plain if slot.source.dtype in HALF_DTYPES and slot.source.numel() >= LARGE]

    @contextmanager
    def arriving(self, fold: Callable[[list[Slot], int], None]) -> Iterator[None]:
        """Inside, a backward pass calls `fold(slots, number of the batch)` for gradients that have reached `.grad`."""
        trained = [slot for slot in self.large if slot.source.requires_grad]
        devices = {slot.source.device for slot in trained}
        streams, batches = CallersStreams(devices), {device: Batches(trained) for device in devices}
        lock, count = threading.Lock(), 0  # Autograd has a thread for each device.

        def arrived(slot: Slot, source: Tensor) -> None:
            nonlocal count
            streams.receive(source)
            if batch := batches[source.device].add(slot):
                with lock, torch.no_grad(), streams.entered(source.device):
                    count += 1
                    fold(batch, count)

        with ExitStack() as stack:
            for slot in trained:
                stack.enter_context(slot.source.register_post_accumulate_grad_hook(partial(arrived, slot)))
            yield


class Batches:
    """Gathers some of `slots` until they are a set share of all."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._limit = sum(slot.source.numel() for slot in slots) // _BATCHES
        self._size = 0
        self._waiting: list[Slot] = []

    def add(self, slot: Slot) -> list[Slot]:
        """Returns a full batch, or nothing."""
        self._waiting.append(slot)
        self._size += slot.source.numel()
        if self._size < self._limit:
            return []
        batch, self._waiting, self._size = self._waiting, [], 0
        return batch
