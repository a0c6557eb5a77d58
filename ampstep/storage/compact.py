"""The `storage` argument."""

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
