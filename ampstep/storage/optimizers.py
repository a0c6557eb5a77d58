"""The optimizers that have no rule and can still be compact, since they update each parameter by itself."""

from typing import NamedTuple

from torch.optim import Optimizer

from ampstep.tensors.tables import BF16, FP32, SIGNED8, UNSIGNED8


class Narrowable(NamedTuple):
    """The keys of the state that bears rounding. All other state stays fp32."""

    signed: tuple[str, ...] = ()
    squares: tuple[str, ...] = ()
    """These are never negative, and are divided by. Compact storage never rounds them to 0."""
    fewest_bits: int = 8
    """It is 16 if the update magnifies small values. 8 bits may round a block's tiny values up many times over."""
    temporaries: int = 8
    """The bytes that its `step()` allocates for each element of a parameter while it updates that."""

    @property
    def keys(self) -> tuple[str, ...]:
        return self.signed + self.squares

    def kinds(self, state_bits: int) -> dict[str, int]:
        if max(state_bits, self.fewest_bits) == 8:
            return dict.fromkeys(self.signed, SIGNED8) | dict.fromkeys(self.squares, UNSIGNED8)
        return dict.fromkeys(self.keys, FP32 if state_bits == 32 else BF16)


_FIRST_MOMENT = Narrowable(("exp_avg",))
_BOTH_MOMENTS = Narrowable(("exp_avg",), ("exp_avg_sq",))
# Muon gives all directions of its momentum one size, and so would blow up the noise of 8 bits.
_MUON = Narrowable(("momentum_buffer",), fewest_bits=16, temporaries=10)
_LEAN_LION = Narrowable(("exp_avg",), temporaries=4)

# The keys are a package and a class, so that nothing has to be imported. A subclass may compute anything, and is not
# found. Before you add a class, read its `step()`: no trial can show that it never looks at other parameters.
ONE_BY_ONE = {
    ("torch", "Muon"): _MUON,
    ("torch", "Adafactor"): Narrowable(temporaries=4),
    ("torch", "NAdam"): _BOTH_MOMENTS,
    ("torch", "RAdam"): _BOTH_MOMENTS,
    # `exp_inf` is a running maximum, which would keep the highest error.
    ("torch", "Adamax"): Narrowable(("exp_avg",), fewest_bits=16, temporaries=4),
    ("torch", "Adadelta"): Narrowable(squares=("square_avg", "acc_delta")),
    ("torch", "ASGD"): Narrowable(temporaries=0),
    ("torch", "Rprop"): Narrowable(temporaries=12),
    ("torch", "SparseAdam"): Narrowable(),  # Widening a whole table's moments for a few rows would raise the peak.
    ("lion_pytorch", "Lion"): _FIRST_MOMENT,
    ("pytorch_optimizer", "Lion"): _LEAN_LION,
    ("timm", "Lion"): _LEAN_LION,
    ("timm", "Adafactor"): _FIRST_MOMENT,
    ("timm", "Muon"): _MUON,
    ("transformers", "Adafactor"): _FIRST_MOMENT,
}


def narrowable(optimizer: Optimizer) -> Narrowable | None:
    """The optimizer's entry in ONE_BY_ONE, if it has one."""
    kind = type(optimizer)
    return ONE_BY_ONE.get((kind.__module__.partition(".")[0], kind.__qualname__))
