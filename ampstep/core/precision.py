"""Precision modes: their names, which one a set of parameters calls for, and casting a model for the master modes."""

import re
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

HALF_DTYPES = frozenset({torch.float16, torch.bfloat16})
MODES = ("auto", "fp32", "fp16", "bf16", "fp16-master", "bf16-master", "apex")
_ALIASES: dict[object, str] = {
    "32-true": "fp32",
    "no": "fp32",
    torch.float32: "fp32",
    "16-mixed": "fp16",
    torch.float16: "fp16",
    "bf16-mixed": "bf16",
    torch.bfloat16: "bf16",
}
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

# torch's normalisation layers and most hand-written ones: LayerNorm, BatchNorm2d, LlamaRMSNorm.
_NORM_CLASS = re.compile(r"Norm(\dd)?$")

ModuleT = TypeVar("ModuleT", bound=nn.Module)
NamedTensors = Sequence[tuple[str, Tensor]]


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    """The dtype that values of `dtype` are summed in."""
    return torch.promote_types(dtype, torch.float32)


def parse(precision: object) -> str:
    if isinstance(precision, str | torch.dtype) and _ALIASES.get(precision, precision) in MODES:
        return _ALIASES.get(precision, str(precision))
    raise ValueError(f"Unknown precision {precision!r}. Use one of {', '.join(map(repr, MODES))}.")


def compute_dtype(mode: str) -> torch.dtype | None:
    """The dtype that `mode` autocasts to."""
    return _DTYPES.get(mode.removesuffix("-master"))


def resolve(mode: str, trainable: NamedTensors, frozen: NamedTensors, *, expects_fp16: bool) -> str:
    """The mode that a request stands for, outside apex. `expects_fp16`: a GradScaler or FSDP points to fp16."""
    half = [p.dtype for _, p in trainable if p.dtype in HALF_DTYPES]
    frozen_half = [p.dtype for _, p in frozen if p.dtype in HALF_DTYPES]
    if mode == "auto":
        # Frozen weights count: gradients that flow through an fp16 base model need the loss scale too.
        found = half or frozen_half
        mode = f"{_NAMES[found[0]]}-master" if found else "fp16" if expects_fp16 else "fp32"
    for name, parameter in trainable:
        check_dtype(mode, name, parameter.dtype)
    if mode.endswith("-master") and compute_dtype(mode) not in (*half, *frozen_half):
        raise ValueError(
            f"precision={mode!r} needs {compute_dtype(mode)} parameters, and there are none. Call "
            f"ampstep.cast_model(model, {compute_dtype(mode)}) first, or use precision={mode[:4]!r}."
        )
    return f"{mode}-master" if half and mode in _DTYPES else mode


def check_dtype(mode: str, name: str, dtype: torch.dtype) -> None:
    if dtype in HALF_DTYPES and dtype != compute_dtype(mode):
        raise ValueError(
            f"precision={mode!r} contradicts parameter {name}, which is {dtype}. Build the step with "
            f"precision='{_NAMES[dtype]}-master' after casting the model, or cast that parameter to torch.float32."
        )


def cast_model(model: ModuleT, dtype: torch.dtype) -> ModuleT:
    """Casts a model in place to `torch.float16` or `torch.bfloat16`, for the master modes, and returns it.

    Normalisation layers (classes named `...Norm` or `...Norm2d`, and their subclasses) and their buffers stay fp32.
    Parameters keep their identity, so tied weights and an existing optimizer stay valid. Call it before building
    the step, and before wrapping the model in DDP or FSDP. `torch.float32` casts a model back.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"cast_model needs a torch.nn.Module, got {type(model).__name__}.")
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise ValueError(f"cast_model's dtype must be torch.float16, torch.bfloat16 or torch.float32, got {dtype!r}.")
    for module in model.modules():
        is_norm = any(_NORM_CLASS.search(base.__name__) for base in type(module).__mro__)
        target = torch.float32 if is_norm else dtype
        for parameter in module.parameters(recurse=False):
            if parameter.is_floating_point():
                parameter.grad = None
                parameter.data = parameter.data.to(target)
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_floating_point():
                setattr(module, name, buffer.to(target))
    return model
