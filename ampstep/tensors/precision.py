"""Precision modes: their names, and which one a set of parameters calls for."""

from collections.abc import Iterable, Sequence
from enum import Enum
from operator import attrgetter

import torch
from torch import Tensor

HALF_DTYPES = frozenset({torch.float16, torch.bfloat16})


class Precision(Enum):
    """A resolved precision mode. Its value is the name that users see."""

    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    FP16_MASTER = "fp16-master"
    BF16_MASTER = "bf16-master"
    APEX = "apex"

    @property
    def compute_dtype(self) -> torch.dtype | None:
        """The dtype that this mode autocasts to."""
        return _COMPUTE_DTYPES.get(self)

    @property
    def with_masters(self) -> "Precision":
        """The mode that this one becomes when there are 16-bit parameters."""
        return self if self.compute_dtype is None else _MASTER_MODES[self.compute_dtype]

    def check_dtype(self, name: str, dtype: torch.dtype) -> None:
        if dtype in HALF_DTYPES and dtype is not self.compute_dtype:
            raise ValueError(
                f"precision={self.value!r} contradicts parameter {name}, which is {dtype}. Build the step with "
                f"precision={_MASTER_MODES[dtype].value!r} after casting the model, or cast that parameter to "
                "torch.float32."
            )


_AUTOCAST_MODES = {torch.float16: Precision.FP16, torch.bfloat16: Precision.BF16}
_MASTER_MODES = {torch.float16: Precision.FP16_MASTER, torch.bfloat16: Precision.BF16_MASTER}
_COMPUTE_DTYPES = {mode: dtype for modes in (_AUTOCAST_MODES, _MASTER_MODES) for dtype, mode in modes.items()}
_NAMES: dict[object, Precision | None] = {"auto": None, **{mode.value: mode for mode in Precision}}
_ALIASES: dict[object, Precision | None] = {
    "32-true": Precision.FP32,
    "no": Precision.FP32,
    torch.float32: Precision.FP32,
    "16-mixed": Precision.FP16,
    torch.float16: Precision.FP16,
    "bf16-mixed": Precision.BF16,
    torch.bfloat16: Precision.BF16,
}


NamedTensors = Sequence[tuple[str, Tensor]]


def dtypes_of(tensors: Iterable[Tensor]) -> set[torch.dtype]:
    return set(map(attrgetter("dtype"), tensors))


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    """The dtype that values of `dtype` are summed in."""
    return torch.promote_types(dtype, torch.float32)


def parse_precision(precision: object) -> Precision | None:
    """The mode that a name or a dtype stands for, or `None` for `"auto"`."""
    known = _NAMES | _ALIASES
    if isinstance(precision, str | torch.dtype) and precision in known:
        return known[precision]
    raise ValueError(f"Unknown precision {precision!r}. Use one of {', '.join(map(repr, _NAMES))}.")


def resolve_precision(
    mode: Precision | None, trainable: NamedTensors, frozen: NamedTensors, *, expects_fp16: bool
) -> Precision:
    """The mode that a request stands for, outside apex. `expects_fp16`: a GradScaler or FSDP points to fp16."""
    half = [p.dtype for _, p in trainable if p.dtype in HALF_DTYPES]
    # Frozen weights count: gradients that flow through an fp16 base model need the loss scale too.
    found = half + [p.dtype for _, p in frozen if p.dtype in HALF_DTYPES]
    if mode is None:
        mode = _MASTER_MODES[found[0]] if found else Precision.FP16 if expects_fp16 else Precision.FP32
    for name, parameter in trainable:
        mode.check_dtype(name, parameter.dtype)
    if (dtype := mode.compute_dtype) is not None and mode is mode.with_masters and dtype not in found:
        raise ValueError(
            f"precision={mode.value!r} needs {dtype} parameters, and there are none. Call "
            f"ampstep.cast_model(model, {dtype}) first, or use precision={_AUTOCAST_MODES[dtype].value!r}."
        )
    return mode.with_masters if half else mode
