"""Casting a model's parameters to 16 bits for the master modes."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from ampstep._validation import flag
from ampstep.compat.torch_internals import is_dtensor
from ampstep.errors import UnsupportedError
from ampstep.tensors.layout import Place, place_of, span_of
from ampstep.tensors.precision import HALF_DTYPES
from ampstep.weights import layers, low_bits
from ampstep.weights.autocast_forward import AlwaysInFp32, CastForward, InAutocast, InFp32, unwrap
from ampstep.weights.fp32_layers import has_spectral_norm, is_norm, listed_as_fp32, mixes_no_dtypes, needs_fp32

KeepFp32 = Callable[[str, nn.Module], bool]
ModuleT = TypeVar("ModuleT", bound=nn.Module)


def cast_model(
    model: ModuleT,
    dtype: torch.dtype,
    *,
    keep_fp32: KeepFp32 | None = None,
    keep_low_bits: bool = True,
) -> ModuleT:
    """Casts a model's parameters in place to `torch.float16` or `torch.bfloat16`, for the master modes, and returns it.

    These stay fp32: normalisation layers (classes named `...Norm` or `...Norm2d`, and their subclasses), torch's layers
    that cannot bear 16 bits, what `from_pretrained` would keep so, and all of each module for which
    `keep_fp32(name, module)` is true. No buffer loses precision. Outside autocast, the model enters it by itself.

    Parameters keep their identity, so tied weights and an existing optimizer stay valid. Call it before wrapping the
    model in DDP or FSDP; under FSDP2, shard each module that stays fp32 by itself.

    What the cast rounds away waits on the host, and the masters start from it. So `torch.float32` casts a model back,
    and gives each weight its master's value. With `keep_low_bits=False`, the weights' own bits are all that is kept.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"cast_model needs a torch.nn.Module, got {type(model).__name__}.")
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise ValueError(f"cast_model's dtype must be torch.float16, torch.bfloat16 or torch.float32, got {dtype!r}.")
    if keep_fp32 is not None and not callable(keep_fp32):
        raise TypeError(f"keep_fp32 must be a function of (name, module), got {keep_fp32!r}.")
    cast_parameters(model, list(model.parameters()), dtype, keep_fp32, flag("keep_low_bits", keep_low_bits))
    return model


def cast_parameters(
    model: nn.Module,
    chosen: Sequence[nn.Parameter],
    dtype: torch.dtype,
    keep_fp32: KeepFp32 | None,
    keep_low_bits: bool,
) -> None:
    """`cast_model` for some of the model's parameters. The others stay as they are."""
    kept = {module for module in model.modules() if is_norm(module) or has_spectral_norm(module)}
    for name, module in model.named_modules():
        if needs_fp32(module) or (keep_fp32 and keep_fp32(name, module)):
            kept.update(module.modules())

    in_fp32 = {each for module in kept for each in module.parameters(recurse=False)} | listed_as_fp32(model, dtype)
    targets = {p: torch.float32 if p in in_fp32 else dtype for p in chosen if p.is_floating_point()}
    for name, each in model.named_parameters():
        # Assigning to a DTensor's `.data` would change the dtype that it shows, but not its shard.
        if is_dtensor(each) and each in targets and each.dtype != targets[each]:
            raise UnsupportedError(f"{name} is sharded already, and cannot be cast. Call cast_model before sharding.")
    layers.watch(model)
    _cast_parameters(targets, keep_low_bits)
    layers.watch(model)
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        if not own or not targets.keys().isdisjoint(own):
            _widen_buffers(module, torch.float32 if module in kept else dtype)
        unwrap(module)
    if any(each.dtype in HALF_DTYPES for each in model.parameters()):
        for module in filter(mixes_no_dtypes, kept):
            if name := next((name for name, _ in module.named_parameters()), None):
                AlwaysInFp32(module, name, False).install()
        _wrap(model, is_outermost=True)


def _cast_parameters(targets: dict[nn.Parameter, torch.dtype], keep_low_bits: bool) -> None:
    # Parameters that are one piece of memory stay so. The places are taken first, since casting frees memory.
    places = [place_of(each) if span_of(each) else None for each in targets]
    cast: dict[tuple[Place, torch.dtype], Tensor] = {}
    for (parameter, target), place in zip(targets.items(), places, strict=True):
        parameter.grad = None
        is_changed = parameter.dtype is not target
        values = low_bits.exact_values(parameter) if is_changed and keep_low_bits and place else parameter.data
        # A master that is on the device already must not become the weight itself: its step may still write to it.
        data = values.to(parameter.device, target, copy=values.dtype is not parameter.dtype)
        parameter.data = data if place is None else cast.setdefault((place, target), data)
        if is_changed or not keep_low_bits:
            low_bits.drop_low_bits(parameter)
        if is_changed and keep_low_bits and place:
            low_bits.note_rounding(parameter, values)


def _widen_buffers(module: nn.Module, dtype: torch.dtype) -> None:
    """Makes buffers fp32 where their dtype does not fit. None is cut to 16 bits, which spoils rotary frequencies."""
    for name, buffer in list(module.named_buffers(recurse=False)):
        # A norm's statistics must have its parameters' dtype.
        if (buffer.dtype in HALF_DTYPES and buffer.dtype != dtype) or (
            buffer.dtype is torch.float64 and is_norm(module)
        ):
            setattr(module, name, buffer.float())


def _wrap(module: nn.Module, is_outermost: bool) -> None:
    """Wraps what may be called from outside: the model, and parts such as an encoder, but not the layers of a stack.

    `torch.compile` would take each wrapped layer for another kind, and soon give up compiling them one by one.
    """
    has_forward = type(module).forward is not nn.Module.forward
    if isinstance(module, torch.jit.ScriptModule) or isinstance(vars(module).get("forward"), CastForward):
        return
    floats = {name: each.dtype for name, each in module.named_parameters() if each.is_floating_point()}
    half = next((name for name, dtype in floats.items() if dtype in HALF_DTYPES), None)
    if has_forward and half is not None:
        InAutocast(module, half, is_outermost).install()
    elif has_forward and floats:
        InFp32(module, next(iter(floats)), is_outermost).install()
    if not isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict) or (is_outermost and not has_forward):
        for child in module.children():
            _wrap(child, is_outermost and not has_forward)
