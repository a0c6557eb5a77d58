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
    """Lets hooks on parameters work on the streams that were current when this was made, one for each device.

    The step's own tensors then never meet another stream. torch would hand out their memory again as soon as they are
    freed, while that stream is still reading it.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._streams = {each: torch.cuda.current_stream(each) for each in set(devices) if each.type == "cuda"}

    def receive(self, parameter: Tensor) -> None:
        """In a hook: makes the parameter's new `.grad` safe to use and to free on the caller's stream."""
        if not self._streams or (callers := self._streams.get(parameter.device)) is None:
            return
        if (current := torch.cuda.current_stream(parameter.device)) != callers and parameter.grad is not None:
            callers.wait_stream(current)
            record_use(parameter.grad, callers)

    def entered(self, device: torch.device) -> AbstractContextManager[object]:
        """In a hook: inside, work on `device` goes to the caller's stream."""
        callers = self._streams.get(device)
        is_there = callers is None or callers == torch.cuda.current_stream(device)
        return _NOTHING if is_there else torch.cuda.stream(callers)


def record_use(tensor: Tensor, stream: "torch.cuda.Stream") -> None:
    """Once `tensor` is freed, its memory is not used again until `stream` has done the work that it has by then."""
    parts = (torch_internals.sparse_indices(tensor), torch_internals.sparse_values(tensor)) if tensor.is_sparse else ()
    for part in parts or (tensor,):
        part.record_stream(stream)


def wait_for_all_streams(tensors: Iterable[Tensor]) -> None:
    """The host waits for each GPU that has one of `tensors`."""
    for device in {each.device for each in tensors if each.is_cuda}:
        torch.cuda.synchronize(device)


def wait_after_failed_backward(parameters: Iterable[Tensor]) -> None:
    """Autograd joins its streams only if the pass succeeds, and the step is about to free the sums that they use."""
    with suppress(RuntimeError):  # A device that has failed raises again, and the first error is the one to report.
        wait_for_all_streams(parameters)
