"""bf16 matrix products at the speed of fp32. A CPU without bf16 instructions takes 15 times as long over its own."""

import contextlib
from unittest import mock

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_PRODUCTS = functional.linear, torch.addmm, torch.Tensor.matmul, functional.scaled_dot_product_attention


def fast_muon():
    """A context in which torch's Muon, whose products are bf16 in every mode, uses `fast_bf16_products`."""
    from torch.optim import _muon  # Older releases of torch lack it, and can still run the other benchmarks.

    original = _muon._zeropower_via_newtonschulz

    def orthogonalised(*arguments):
        with fast_bf16_products():
            return original(*arguments)

    return mock.patch.object(_muon, "_zeropower_via_newtonschulz", orthogonalised)


def fast_bf16_products():
    """A context. It does nothing on a CPU that has the instructions."""
    return contextlib.nullcontext() if torch.cpu._is_avx512_bf16_supported() else _ProductsAsOnAGpu()


class _ProductsAsOnAGpu(TorchFunctionMode):
    """They are summed in fp32 and rounded to bf16 once, in the backward pass too."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function not in _PRODUCTS or not args[0].is_cpu or not (_autocasts() or any(map(_is_bf16, args))):
            return function(*args, **(kwargs or {}))
        kwargs = {name: _widened(value) for name, value in (kwargs or {}).items()}
        with torch.autocast("cpu", enabled=False):
            return function(*map(_widened, args), **kwargs).bfloat16()


def _autocasts():
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") is torch.bfloat16


def _is_bf16(value):
    return isinstance(value, torch.Tensor) and value.dtype is torch.bfloat16


def _widened(value):
    return value.bfloat16().float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value
