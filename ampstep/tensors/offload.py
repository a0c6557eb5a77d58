"""Tensors of a GPU whose memory is the host's.

A GPU can read and write pinned host memory by its address. A tensor on such memory is a CUDA tensor like any other:
the same kernels work on it, its copies wait for its stream, and a framework that moves it to the GPU changes nothing.
So offload is only a matter of where a tensor is allocated, and changes no bit.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

import torch
from torch import Tensor

from ampstep.compat import torch_internals
from ampstep.errors import UnsupportedError

SMALLEST = mmap.PAGESIZE
"""A tensor of fewer bytes stays on the device, since memory is pinned in whole pages."""
_PORTABLE_AND_MAPPED = 3

devices_in_use: set[torch.device] = set()
"""The GPUs that have passed the trial of reaching the host's memory."""


class _Block:
    """Pinned pages. torch's own pinned allocator would round the size up to a power of two, and never give it back."""

    def __init__(self, size: int, device: torch.device) -> None:
        # The mapping is a shared one, so that a forked worker of a DataLoader does not get a copy of it.
        self.pages, self.device, self._process = mmap.mmap(-1, size), device, 0
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))
        with torch.cuda.device(device):
            if error := int(torch_internals.cuda_runtime().cudaHostRegister(self.address, size, _PORTABLE_AND_MAPPED)):
                with suppress(RuntimeError):  # CUDA reports the error once more, at the next launch.
                    torch.ones(1, device=device)
                raise UnsupportedError(
                    f"offload could not pin {size:,} more bytes of the host's memory (CUDA error {error}). print(step) "
                    "tells how much the run needs. Free some, raise the limit of `ulimit -l`, or offload less."
                )
        self._process = os.getpid()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and os.getpid() == self._process:
            with suppress(RuntimeError):  # The device has failed.
                torch.cuda.synchronize(self.device)  # Queued kernels may still use the pages.
                torch_internals.cuda_runtime().cudaHostUnregister(self.address)


class _Lease:
    """Lives as long as the tensors on a block do."""

    def __init__(self, block: _Block, host: Host) -> None:
        self.block, self.host = block, weakref.ref(host)

    def __del__(self) -> None:
        if (host := self.host()) is not None:
            host.take_back(self.block)


class Host:
    """Allocates offloaded tensors. Pinning is slow, so one that `recycles` keeps freed memory for the same size."""

    def __init__(self, recycles: bool = False) -> None:
        self._recycles = recycles
        self._free: dict[tuple[int, torch.device], list[_Block]] = {}

    def allocate(self, size: int, device: torch.device) -> Tensor:
        """A flat tensor of `size` bytes."""
        check_device(device)
        free = self._free.get((size, device))
        block = free.pop() if free else _Block(size, device)
        return torch_internals.bytes_at(block.address, size, device, _Lease(block, self))

    def take_back(self, block: _Block) -> None:
        if self._recycles:
            self._free.setdefault((len(block.pages), block.device), []).append(block)

    def release(self) -> None:
        self._free = {}


Home: TypeAlias = Host | torch.device | None
"""Where a tensor is to be: offloaded, on that device, or with `None` on the device of the one that it is made for."""


def check_device(device: torch.device) -> None:
    """Refuses a device that cannot reach the host's memory. On a CPU there is nothing to offload."""
    if device.type in ("cpu", "meta") or device in devices_in_use:
        return
    if (
        device.type != "cuda"
        or torch.version.hip
        or sys.platform != "linux"
        or "microsoft" in platform.release().lower()
    ):
        # Elsewhere the device may see pinned memory at another address than the host does.
        raise UnsupportedError(
            f"offload needs an NVIDIA GPU under Linux, and not WSL. Leave it out for {device} here, or use FSDP2's "
            "CPUOffloadPolicy."
        )
    device = torch.empty(0, device=device).device  # This fills in the index.
    block = _Block(SMALLEST, device)
    block.pages.write(bytes([20]) * SMALLEST)
    torch_internals.bytes_at(block.address, SMALLEST, device, block).add_(1)
    torch.cuda.synchronize(device)
    if block.pages[:] != bytes([21]) * SMALLEST:
        raise UnsupportedError(
            f"offload cannot work, since in a trial {device} wrote wrong values to the host's memory."
        )
    devices_in_use.add(device)


def is_offloaded(tensor: Tensor) -> bool:
    return bool(devices_in_use) and tensor.is_cuda and torch_internals.owner_of(tensor) is not None


def host_of(tensor: Tensor) -> Host | None:
    """Where to allocate a tensor that is to be offloaded if this one is."""
    return (torch_internals.owner_of(tensor).host() or Host()) if is_offloaded(tensor) else None


def goes_to_host(size: int, device: torch.device, home: Home) -> bool:
    return isinstance(home, Host) and size >= SMALLEST and device.type != "cpu" and device.type != "meta"


def empty_flat(size: int, dtype: torch.dtype, device: torch.device, home: Home) -> Tensor:
    if isinstance(home, Host) and goes_to_host(size * dtype.itemsize, device, home):
        return home.allocate(size * dtype.itemsize, device).view(dtype).detach()
    return torch.empty(size, dtype=dtype, device=home if isinstance(home, torch.device) else device)


def empty_like(like: Tensor, dtype: torch.dtype, home: Home) -> Tensor:
    """A dense tensor without values, with its elements in the order of `like`'s."""
    if not goes_to_host(like.numel() * dtype.itemsize, like.device, home):
        return torch.empty_like(like, dtype=dtype, device=home if isinstance(home, torch.device) else like.device)
    strides = torch.empty_like(like, device="meta").stride()
    return empty_flat(like.numel(), dtype, like.device, home).as_strided(like.shape, strides).detach()


def is_placed(tensor: Tensor, host: Host | None) -> bool:
    return is_offloaded(tensor) == goes_to_host(tensor.nbytes, tensor.device, host)


def placed(tensor: Tensor, host: Host | None) -> Tensor:
    """A plain tensor, or a copy of it if it is offloaded and is not to be, or the reverse."""
    return tensor if is_placed(tensor, host) else empty_like(tensor, tensor.dtype, host).copy_(tensor.detach())
