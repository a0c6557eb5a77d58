"""What some types of device lack."""

import torch
from torch import Tensor


def has_fp64(device: torch.device) -> bool:
    """Whether the device has float64. Apple's GPUs do not, and nor do some of Intel's, such as the Arc A series."""
    kind = device.type
    return bool(torch.xpu.get_device_properties(device).has_fp64) if kind == "xpu" else kind != "mps"


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if has_fp64(device) else torch.float32


def has_addresses(tensor: Tensor) -> bool:
    """Whether `data_ptr()` is known to be an address. On MPS it is the handle of a buffer, plus an offset."""
    return tensor.is_cpu or tensor.is_cuda
