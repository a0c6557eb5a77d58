"""Moving numbers between the host and a device, with as little waiting as can be."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ampstep.tensors.devices import has_fp64

Measured = Tensor | list[float]
"""Numbers that the host is going to read: a 1-D tensor, or a list from an engine that runs on the host."""


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, but an upload does not wait for the GPU's queued work.

    fp64 becomes fp32 on a device that lacks it.
    """
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return (tensor.float() if tensor.dtype is torch.float64 and not has_fp64(device) else tensor).to(device)


def sendable(tensor: Tensor) -> Tensor:
    """The tensor in a dtype that collectives support, which int16 is not."""
    return tensor.int() if tensor.dtype is torch.int16 else tensor


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A list or an array as a tensor on `device`."""
    return moved(torch.as_tensor(values, dtype=dtype, device="cpu"), device)


def upload_into(target: Tensor, values: Tensor) -> None:
    target.copy_(values.pin_memory() if target.is_cuda else values, non_blocking=target.is_cuda)


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Concatenates 1-D tensors. The result is on the host only if all are, or if it is fp64 and the device has none."""
    if len(parts) == 1:
        return parts[0]
    device, dtype = parts[0].device, parts[0].dtype
    for part in parts:
        device = device if part.is_cpu else part.device
        dtype = dtype if part.dtype is dtype else torch.promote_types(dtype, part.dtype)
    if dtype is torch.float64 and not has_fp64(device):
        device = torch.device("cpu")
    # On a GPU, `cat` copies one by one if dtypes differ.
    return torch.cat(
        [part if (part.device, part.dtype) == (device, dtype) else moved(part, device).to(dtype) for part in parts]
    )


def read(first: Measured, *rest: Any) -> list[float]:
    """Brings all the numbers to the host with one transfer. Only the first argument can be a list."""
    if isinstance(first, list):
        return first + read(*rest) if rest else first
    return joined([first, *rest]).tolist()


class Download:
    """A `read` in two halves. The host waits for none of the work that is queued between them."""

    def __init__(self, *parts: Tensor) -> None:
        numbers, self._arrival = joined(parts), None
        self._numbers = numbers.to("cpu", non_blocking=numbers.is_cuda)
        if numbers.is_cuda:
            self._arrival = torch.cuda.Event()
            self._arrival.record(torch.cuda.current_stream(numbers.device))

    def wait(self) -> list[float]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._numbers.tolist()

    def collect(self) -> list[float]:
        """Like `wait`, but it asks first: a download that came before another read has most likely arrived."""
        return self._numbers.tolist() if self._arrival is None or self._arrival.query() else self.wait()


def unread(number: Any) -> float | Tensor:
    """An option such as `lr` as a float, or as a 0-d fp64 tensor if reading it would wait for a GPU."""
    if type(number) is float:
        return number
    return number.detach().reshape(()).double() if isinstance(number, Tensor) and number.is_cuda else float(number)
