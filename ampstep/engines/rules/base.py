"""A rule is an optimizer's update as plain functions. They may use arithmetic and the few operations here.

The operations here work on torch tensors, so a rule can be called and tested as it stands. Each engine replaces them
with its own when it compiles the rule.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from ampstep.storage.moments import PAIR
from ampstep.tensors.elementwise import Number
from ampstep.tensors.tables import BF16, FP32, NONE, SIGNED8, UNSIGNED8
from ampstep.weights.parameters import Group

# No rule may need more than this. The kernels spell out this many arguments, so raising one means adding to them.
MAX_STATE, MAX_OPTIONS, MAX_COEFFICIENTS = 3, 4, 8


def sqrt(x: Number) -> Number:
    return torch.sqrt(x)


def divide(x: Number, y: Number) -> Number:
    """An exact division, for a rule's `update`. On a GPU, `/` in fp32 is only approximate."""
    return x / y


def power(base: Number, exponent: Number) -> Number:
    """`base ** exponent`, for a base of 0 or more and an exponent above 0."""
    return base**exponent


def relu(x: Number) -> Number:
    """`x` where it is above 0, and else 0, also for NaN."""
    return torch.where(x > 0, x, 0)


@dataclass(frozen=True, eq=False)
class Rule:
    """An optimizer's update as data and two plain functions, which every fused engine compiles.

    The engines do what torch's optimizers have in common: `maximize`, `weight_decay` and counting steps.
    """

    name: str
    optimizers: tuple[type[Optimizer], ...]
    """The classes that the rule stands for. Their subclasses do not count, since those may compute anything."""
    state: tuple[str, ...]
    """The keys of all state that has the parameter's shape."""
    options: Callable[[Group], Sequence[Number]]
    """The group's numbers that `coefficients` takes."""
    coefficients: Callable[..., tuple[Number, ...]]
    """`(step, *options) -> coefficients`, once per tensor and in fp64. `step` is 1 in a tensor's first update."""
    update: Callable[..., tuple[Number, ...]]
    """`(weight, grad, *state, *coefficients, *switches) -> (weight, *state)`, for each element and in fp32.

    It must hold no number of its own, which numba would take for fp64, and may branch only on a switch.
    """
    switches: Mapping[str, str] = field(default_factory=dict)
    """Options that need more state when they are set, each with the key of that state."""
    squares: tuple[str, ...] = ()
    """The keys of the state that is never negative, and is divided by. Compact storage never rounds it to 0."""
    needs_fp32: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Switches under which some state cannot bear rounding, each with the keys of that state."""
    needs_16_bits: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The same for state that is divided by fp32 state. 8 bits may round a block's tiny values up many times over."""
    may_pair: Callable[[Group], bool] = lambda group: False
    """Whether the first two moments bear sharing one byte under this group's options."""
    counts_steps: bool = True
    """Whether the state has a `"step"`. Without one, `step` is 2 in every update after the first."""
    initial_state: Callable[[Optimizer], Mapping[str, float]] = lambda optimizer: {}
    """What new state is filled with, where that is not 0."""
    decouples_decay: Callable[[Optimizer, Group], bool] = lambda optimizer, group: False
    """Whether `weight_decay` shrinks the weight, rather than adding to the gradient."""

    @property
    def option_count(self) -> int:
        return self.coefficients.__code__.co_argcount - 1

    def formula(self, group: Group) -> "Formula":
        return Formula(self, tuple(bool(group[option]) for option in self.switches), self.may_pair(group))


class Formula(NamedTuple):
    """A rule with each of its switches on or off, which is what a kernel is compiled for."""

    rule: Rule
    switches: tuple[bool, ...]
    may_pair: bool = False

    @property
    def name(self) -> str:
        return "_".join([self.rule.name, *(o for o, on in zip(self.rule.switches, self.switches, strict=True) if on)])

    def kind_of(self, key: str, state_bits: int) -> int:
        """The format in which the state under `key` is stored."""
        if state_bits == 4 and self.may_pair and key in PAIR:
            return PAIR[key]
        is_on = dict(zip(self.rule.switches, self.switches, strict=True))
        if state_bits == 32 or any(is_on[switch] and key in keys for switch, keys in self.rule.needs_fp32.items()):
            return FP32
        if state_bits == 16 or any(is_on[switch] and key in keys for switch, keys in self.rule.needs_16_bits.items()):
            return BF16
        return UNSIGNED8 if key in self.rule.squares else SIGNED8

    def kinds(self, state_bits: int) -> tuple[int, ...]:
        """The format of each of a kernel's MAX_STATE state tensors, or NONE where one is not in use."""
        kinds = [self.kind_of(key, state_bits) if key in self.state else NONE for key in self.rule.state]
        return (*kinds, *[NONE] * (MAX_STATE - len(kinds)))

    @property
    def state(self) -> tuple[str, ...]:
        """The keys of the state that is in use under these switches."""
        unused = [key for key, on in zip(self.rule.switches.values(), self.switches, strict=True) if not on]
        return tuple(key for key in self.rule.state if key not in unused)
