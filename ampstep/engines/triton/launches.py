"""The compiled forms of the kernels. The engine, the trial and the tests launch these, so all run the same code."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ampstep.engines.plan import Variant
from ampstep.engines.rules.base import Rule
from ampstep.engines.triton import kernels
from ampstep.engines.triton.compilation import IN_FP32, IS_INTERPRETED, PLAIN
from ampstep.storage.conversions import ConversionVariant
from ampstep.storage.sums import SumVariant
from ampstep.tensors.merging import Merge
from ampstep.tensors.tables import SQUARED8
from ampstep.tensors.transfers import moved


class Build(NamedTuple):
    """A kernel with all that Triton compiles it for. No other argument causes another compilation."""

    kernel: str
    constants: tuple[Any, ...]
    warps: int
    most_registers: int | None = None

    @property
    def options(self) -> dict[str, object]:
        return {
            "num_warps": self.warps,
            "maxnreg": self.most_registers,
            # Fused multiply-adds would let the bits depend on which loop of a kernel an element is in.
            "enable_fp_fusion": False,
            # The hash for the rounding noise overflows on purpose, and under TRITON_DEBUG that would stop the GPU.
            "sanitize_overflow": False,
        }

    def launch(self, programs: int, *arguments: object) -> None:
        getattr(kernels, self.kernel)[(programs,)](*arguments, *self.constants, **self.options)


# With 4 warps a thread takes 8 elements of a block, which is a 16-byte load of a 16-bit gradient. Kernels that write
# have 8 warps, for a 16-byte store of fp32: with more elements, the compiler passes every store through shared memory.


@cache
def measure(kind: int, peaks: bool) -> Build:
    return Build("measure", (kind, peaks), 4)


@cache
def total(peaks: bool) -> Build:
    return Build("total", (peaks,), 1)


@cache
def merge(how: Merge, kind: int) -> Build:
    return Build("merge", (int(how), kind), 8)


@cache
def add(variant: SumVariant) -> Build:
    return Build("add", tuple(variant), 8)


@cache
def convert(variant: ConversionVariant) -> Build:
    return Build("convert", tuple(variant), 8)


@cache
def decide(rule: Rule) -> Build:
    return Build("decide", (PLAIN.coefficients(rule),), 1)


@cache
def apply(variant: Variant) -> Build:
    # With 64 registers four programs fit on a multiprocessor, and with 80 three. Left to itself, the assembler takes
    # over 100 for some builds, and spills others to memory to get below 50.
    is_large = variant.state_bits <= 8 or variant.gradient_kind == SQUARED8 or len(variant.formula.state) > 2
    kinds = *variant.state_kinds, variant.gradient_kind, variant.weight_kind
    return Build("apply", (IN_FP32.update(variant.formula), *kinds, variant.master_bits), 8, 80 if is_large else 64)


def upload(device: torch.device, *arrays: NDArray[np.int64] | NDArray[np.float64]) -> list[Tensor]:
    """Flat copies of the arrays on the device, made with one transfer that the host does not wait for.

    Both ends are new memory each time. torch reuses a pinned block only after its transfer is done, and a device block
    only for later work on the same stream, so nothing is overwritten in flight.
    """
    packed = torch.from_numpy(np.concatenate([array.reshape(-1).view(np.int64) for array in arrays]))
    pieces = zip(moved(packed, device).split_with_sizes([array.size for array in arrays]), arrays, strict=True)
    return [piece.view(torch.float64) if array.dtype == np.float64 else piece for piece, array in pieces]


@contextmanager
def launching_on(device: torch.device) -> Iterator[None]:
    """Makes `device` current, since Triton launches on the current device wherever the arguments are."""
    # The interpreter computes with numpy, which warns of the overflows that a loss scale makes routine.
    with np.errstate(all="ignore") if IS_INTERPRETED else torch.cuda.device(device):
        yield
