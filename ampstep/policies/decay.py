"""Decoupled weight decay for any optimizer (Loshchilov and Hutter, arXiv:1711.05101)."""

import re
from collections.abc import Sequence

from torch import Tensor

from ampstep._validation import nonnegative_number
from ampstep.weights.parameters import Group

_BIAS_OR_NORM = re.compile(r"(^|[._])bias$|(^|[._])(ln|[a-z]*norm)(_?\d+|_f)?\.\w+$", re.IGNORECASE)


def biases_and_norms(name: str, parameter: Tensor) -> bool:
    """For `no_decay`: true for parameters of fewer than two dimensions, and for those named like a bias or a norm."""
    return parameter.ndim < 2 or _BIAS_OR_NORM.search(name) is not None


class Decay:
    def __init__(self, weight_decay: float | str | None, no_decay: object, groups: Sequence[Group]) -> None:
        if no_decay is not None and not callable(no_decay):
            raise TypeError(f"no_decay must be a function of (name, parameter), got {no_decay!r}.")
        if no_decay is not None and weight_decay is None:
            raise ValueError(
                "no_decay has no effect without weight_decay. Pass a number, or weight_decay='decouple' to take over "
                "the optimizer's own."
            )
        if isinstance(weight_decay, str) and weight_decay != "decouple":
            raise ValueError(f"weight_decay must be None, a number or 'decouple', got {weight_decay!r}.")
        self._active = weight_decay is not None
        self._rate = None
        if weight_decay is not None and not isinstance(weight_decay, str):
            self._rate = nonnegative_number("weight_decay", weight_decay)
        self.check(groups)

    def check(self, groups: Sequence[Group]) -> None:
        if not self._active:
            return
        for index, group in enumerate(groups):
            if group.get("lr") is None:
                raise ValueError(
                    f"weight_decay needs a learning rate, and parameter group {index} has none. Give the optimizer "
                    "an lr, or leave the decay to it."
                )
            if self._rate is None and "weight_decay" not in group:
                raise ValueError(
                    f"weight_decay='decouple' takes each group's own weight_decay, and parameter group {index} has "
                    "none. Pass a number instead."
                )
            if self._rate is not None and group.get("weight_decay"):
                raise ValueError(
                    f"weight_decay={self._rate} would decay twice: the optimizer has weight_decay="
                    f"{group['weight_decay']} in parameter group {index}. Set that to 0, or pass "
                    "weight_decay='decouple' to use it."
                )

    def rates(self, groups: Sequence[Group]) -> list[float] | None:
        """Each group's decoupled decay, in place of any of the optimizer's own."""
        if not self._active:
            return None
        return [float(group["weight_decay"] if self._rate is None else self._rate) for group in groups]
