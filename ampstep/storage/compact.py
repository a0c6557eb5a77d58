"""The `storage` argument."""

import re
from dataclasses import dataclass

from ampstep._validation import one_of, whole_number


@dataclass(frozen=True)
class Compact:
    """Smaller masters and optimizer state, for `OptimizerStep(storage=...)`. All arithmetic stays fp32.

    It serves `torch.optim`'s AdamW, Adam, SGD, RMSprop and Adagrad. What does not fit is rounded without bias.

    Args:
        master_bits: How much of a bf16 weight's master is kept, the weight's own 16 bits included: 32, 24 or 16.
            With 32 nothing is lost. fp16 weights keep a full master, and fp32 weights need none.
        state_bits: Each moment is kept in fp32 (32), in bf16 (16), or in 8 bits with a scale per block (8).
    """

    master_bits: int = 32
    state_bits: int = 32

    def __post_init__(self) -> None:
        for name, choices in (("master_bits", (32, 24, 16)), ("state_bits", (32, 16, 8))):
            object.__setattr__(self, name, whole_number(name, one_of(name, getattr(self, name), choices)))


def parse_storage(storage: object) -> Compact | None:
    """The `Compact` that a `storage` argument stands for. A string lists its arguments, as in "24/8"."""
    if storage is None or isinstance(storage, Compact):
        return storage
    if not isinstance(storage, str):
        raise TypeError(f'storage must be None, an ampstep.Compact, or a string such as "24/8", got {storage!r}.')
    if not re.fullmatch(r"[0-9]+/[0-9]+", storage):
        raise ValueError(f'storage={storage!r} must give the bits of the masters and of the state, as in "24/8".')
    return Compact(*map(int, storage.split("/")))
