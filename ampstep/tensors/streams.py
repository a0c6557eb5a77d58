"""Working beside autograd on a GPU, where a backward pass may use other streams than its caller's.

A parameter's gradient is accumulated, and its hooks are called, on the stream where its node was made. For a DDP that
Lightning or Fabric has built, that is a side stream.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress

import torch
from torch import Tensor

from ampstep.compat import torch_internals

_NOTHING = nullcontext()


class CallersStreams:
    """Lets hooks on parameters work on the streams of the code that called `backward`, one for each device.

    The step's own tensors are then never used on another stream. That would be unsafe, because torch hands out a freed
    tensor's memory at once, even while another stream is still reading it.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._streams = {each: torch.cuda.current_stream(each) for each in set(devices) if each.type == "cuda"}

    def receive(self, parameter: Tensor) -> None:
        """Makes the parameter's new `.grad` safe to use and to free on the caller's stream. A hook calls this."""
        if not self._streams or (callers := self._streams.get(parameter.device)) is None:
            return
        if (current := torch.cuda.current_stream(parameter.device)) != callers and parameter.grad is not None:
            callers.wait_stream(current)
            record_use(torch_internals.local(parameter.grad), callers)

    def entered(self, device: torch.device) -> AbstractContextManager[object]:
        """A block in which a hook's work on `device` goes to the caller's stream."""
        callers = self._streams.get(device)
        is_there = callers is None or callers == torch.cuda.current_stream(device)
        return _NOTHING if is_there else torch.cuda.stream(callers)


def record_use(tensor: Tensor, stream: "torch.cuda.Stream") -> None:
    """Keeps the memory of `tensor` from being reused until `stream` has done all that was queued when it is freed."""
    parts = (torch_internals.sparse_indices(tensor), torch_internals.sparse_values(tensor)) if tensor.is_sparse else ()
    for part in parts or (tensor,):
        part.record_stream(stream)


def wait_for_all_streams(tensors: Iterable[Tensor]) -> None:
    """The host waits for each GPU that has one of `tensors`."""
    for device in {each.device for each in tensors if each.is_cuda}:
        torch.cuda.synchronize(device)


def wait_after_failed_backward(parameters: Iterable[Tensor]) -> None:
    """Waits for all streams before the step frees its sums. Autograd joins its streams only if the pass succeeds."""
    with suppress(RuntimeError):  # A device that has failed raises again, and the first error is the one to report.
        wait_for_all_streams(parameters)
