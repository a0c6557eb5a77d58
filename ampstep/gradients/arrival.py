"""The one place where the step hears of gradients while a backward pass is still running."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ampstep.compat import torch_internals
from ampstep.gradients.accumulator import Accumulator
from ampstep.gradients.closed_window import find_borrowed, owned, take_grad
from ampstep.gradients.window import Window
from ampstep.tensors.batches import SHARES
from ampstep.tensors.precision import HALF_DTYPES
from ampstep.tensors.streams import CallersStreams, wait_after_failed_backward
from ampstep.weights.parameters import ParameterSet, Slot

T = TypeVar("T")
MOST_WAITING = 2**24
"""With offloaded sums, the gradients that wait on the device have about this many elements at most."""


class EarlyBuckets(NamedTuple):
    """The DDP buckets that may be sent to the other ranks before the backward pass ends. All are on one device."""

    slots: Sequence[Sequence[Slot]]
    """The slots of each bucket, in the order in which every rank sends the buckets."""
    send_next: Callable[[dict[Slot, Tensor]], object]
    """Takes the next bucket's gradients out of the window's sums, and starts to reduce them."""


class Arrival:
    """Runs one backward pass, or the user's passes, and moves the gradients into the window as they arrive.

    Autograd calls the hooks from one thread per device, and on any stream. Each object is used once.
    """

    def __init__(self, parameters: ParameterSet, accumulator: Accumulator, window: Window) -> None:
        self._parameters, self._accumulator, self._window = parameters, accumulator, window
        self._handles: list[RemovableHandle] = []
        self._is_listening = True
        """The hooks do nothing once this is false, because Ctrl-C can cut their removal short."""
        self.reached: list[Slot] = []
        """The slots whose gradients have been moved into the window so far."""

    def backward(self, loss: Tensor, seed: Tensor | None, retain_graph: bool, buckets: EarlyBuckets | None) -> None:
        """Runs one backward pass, during which `buckets` are sent and large 16-bit gradients are summed."""
        self._run(partial(self._watch_one_pass, buckets), partial(loss.backward, seed, retain_graph=retain_graph))
        self.reached += self._accumulator.collect(self._window, self._parameters.slots)

    def custom_backward(self, function: Callable[[float], T], factor: float) -> T:
        """Calls `function(factor)`, which may run any number of backward passes and keep their gradients."""
        result = self._run(self._watch_many_passes, partial(function, factor))
        for slot in self._parameters.slots:
            if not slot.sharded and slot.in_model.grad is not None:
                (slot.in_model.grad,) = owned([take_grad(slot.in_model)])
        self.reached += self._accumulator.collect(self._window, self._parameters.slots)
        return result

    def _run(self, add_hooks: Callable[[], None], passes: Callable[[], T]) -> T:
        try:
            add_hooks()
            return passes()
        except BaseException:
            wait_after_failed_backward(self._parameters.sources)
            raise
        finally:
            self._is_listening = False
            for handle in self._handles:
                handle.remove()

    def _watch_one_pass(self, buckets: EarlyBuckets | None) -> None:
        large = self._accumulator.to_sum_early(self._window)
        if not large and buckets is None:
            return
        self._buckets = buckets
        self._unsent = deque(
            (slots, {slot for slot in slots if slot.in_model.requires_grad})
            for slots in (buckets.slots if buckets else ())
        )
        """For each bucket that has not been sent: its slots, and those whose gradients are still missing."""
        self._missing_from = {slot: missing for _, missing in self._unsent for slot in missing}
        # The order of arrival is not known, so a batch is summed when the gradients that wait on a device fill it.
        self._large, self._limit = set(large), sum(slot.in_model.numel() for slot in large) // SHARES
        if self._parameters.sum_host is not None:
            self._limit = min(self._limit, MOST_WAITING)
        self._waiting: dict[torch.device, tuple[list[Slot], int]] = {}
        self._lock, self._batch_number = threading.Lock(), 0
        watched = self._missing_from.keys() | self._large
        self._streams = CallersStreams(slot.in_model.device for slot in watched)
        for slot in watched:
            self._handles.append(slot.in_model.register_post_accumulate_grad_hook(partial(self._arrived, slot)))

    def _arrived(self, slot: Slot, source: Tensor) -> None:
        """Sends the buckets that are now complete, and sums the batch that this gradient fills, if any."""
        if not self._is_listening:
            return
        self._streams.receive(source)
        if (missing := self._missing_from.get(slot)) is not None:
            missing.discard(slot)
            while self._buckets and self._unsent and not self._unsent[0][1]:
                with self._lock, torch.no_grad(), self._streams.entered(source.device):
                    self.reached += self._accumulator.collect(self._window, self._unsent.popleft()[0])
                    self._buckets.send_next(self._window.sums)
        if slot in self._large:
            batch, size = self._waiting.pop(source.device, ([], 0))
            batch.append(slot)
            if (size := size + source.numel()) < self._limit:
                self._waiting[source.device] = batch, size
                return
            with self._lock, torch.no_grad(), self._streams.entered(source.device):
                self._batch_number += 1
                self.reached += self._accumulator.collect_early(self._window, batch, self._batch_number)

    def _watch_many_passes(self) -> None:
        """Sums 16-bit gradients pass by pass, since autograd would add those of several passes in 16 bits."""
        for slot in self._parameters.slots:
            source = slot.in_model
            if not source.requires_grad or slot.is_placeholder:
                continue
            if (getattr(source, "grad_dtype", None) or source.dtype) in HALF_DTYPES:
                # A gradient stays on `.grad` until the next one is about to be added to it. FSDP never calls a hook
                # at that moment, so a sharded gradient is taken as soon as it is there.
                register: Any = source.register_post_accumulate_grad_hook if slot.sharded else source.register_hook
                self._handles.append(register(partial(self._take_piece, slot)))
            if not slot.sharded:
                self._handles.append(source.register_hook(partial(self._copy_if_borrowed, source)))

    def _take_piece(self, slot: Slot, _: object) -> None:
        if self._is_listening and slot.in_model.grad is not None:
            self._accumulator.collect_piece(self._window, slot)
            self.reached.append(slot)

    def _copy_if_borrowed(self, parameter: Tensor, piece: Tensor | None) -> Tensor | None:
        """Autograd keeps the first pass's tensor itself as `.grad`, although the next pass may overwrite its memory."""
        if not self._is_listening or piece is None or parameter.grad is not None:
            return None
        base = [piece] if torch_internals.is_view(piece) else []  # A view's own base is no foreign user of its memory.
        return piece.clone() if find_borrowed([piece], base) else None
