"""The `storage` argument."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from ampstep._validation import one_of, whole_number

_CHOICES = {"master_bits": (32, 24, 16), "state_bits": (32, 16, 8, 4), "grad_bits": (32, 16, 8)}


@dataclass(frozen=True, repr=False)
class Compact:
    """Smaller masters, optimizer state and gradients, for `OptimizerStep(storage=...)`. All arithmetic stays fp32.

    What does not fit is rounded without bias.

    Args:
        master_bits: How much of a bf16 weight's master is kept, the weight's own 16 bits included: 32, 24 or 16.
            With 32 nothing is lost. fp16 weights keep a full master, and fp32 weights need none.
        state_bits: Each moment is kept in fp32 (32), in bf16 (16), or in 8 bits with a scale per block (8). With 4,
            both moments of Adam and AdamW share one byte. Where that cannot serve, it means 8.
        grad_bits: The sums of a window's gradients are kept in fp32 (32), in bf16 (16), or in 8 bits with a scale per
            block (8). Small tensors keep fp32 sums.
    """

    master_bits: int = 32
    state_bits: int = 32
    grad_bits: int = 32

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            object.__setattr__(self, name, whole_number(name, one_of(name, getattr(self, name), choices)))

    def __repr__(self) -> str:
        gradients = "" if self.grad_bits == 32 else f", grad_bits={self.grad_bits}"
        return f"Compact(master_bits={self.master_bits}, state_bits={self.state_bits}{gradients})"


StorageFunction: TypeAlias = Callable[[str, Tensor], Compact | str | None]
Storage: TypeAlias = Compact | StorageFunction
"""The storage of all parameters, or a function that gives each its own."""


def parse_storage(storage: object) -> Storage | None:
    """What a `storage` argument stands for."""
    if callable(storage) and not isinstance(storage, type):
        return storage
    return _parsed(storage, 'storage must be an ampstep.Compact, a string such as "24/8/8", a function, or None')


def storage_of(storage: Storage | None, name: str, parameter: Tensor) -> Compact | None:
    """The storage of one parameter."""
    if not callable(storage):
        return storage
    return _parsed(storage(name, parameter), f"storage({name!r}, ...) must return an ampstep.Compact, a string or None")


def _parsed(value: object, demand: str) -> Compact | None:
    if value is None or isinstance(value, Compact):
        return value
    if not isinstance(value, str):
        raise TypeError(f"{demand}, got {value!r}.")
    return parse_compact(value)


def parse_compact(value: str) -> Compact:
    if not re.fullmatch(r"[0-9]+(/[0-9]+){1,2}", value):
        raise ValueError(
            f'storage={value!r} must give the bits of the masters and of the state, as in "24/8", or also those of the '
            'gradients, as in "24/8/8".'
        )
    return Compact(*map(int, value.split("/")))
