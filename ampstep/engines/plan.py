"""The table of pointers that a fused update runs on, and the check that it still tells the truth."""

from itertools import groupby
from operator import attrgetter, is_, itemgetter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ampstep.compat.torch_internals import local
from ampstep.engines import optimizer_state
from ampstep.engines.base import Update
from ampstep.engines.rules import RULE_OF
from ampstep.engines.rules.base import MAX_STATE, Formula
from ampstep.storage.keys import keys_for
from ampstep.storage.moments import names_of, state_bits_of
from ampstep.tensors import layout, tables
from ampstep.tensors.layout import LayoutGuard
from ampstep.tensors.precision import HALF_DTYPES
from ampstep.tensors.tables import KINDS, NONE, Table
from ampstep.weights.parameters import Slot, states_of

# Rows of `Plan.table`, which has a column per tensor. KEY is for the noise of compact storage. From GRAD on they are
# addresses, 0 where there is no such tensor. TARGET is the low bits of a split master. STATE is the first of a row for
# each key in `Rule.state`, and SCALES of a row for each one's scales.
GROUP, DECAYS, FRESH, KEY, GRAD, TARGET, WEIGHT, STEP, STATE = range(9)
SCALES = STATE + MAX_STATE
ROWS = SCALES + MAX_STATE

_values, _low, _place = attrgetter("master.values"), attrgetter("master.low"), attrgetter("master.place")
_step = itemgetter("step")


class Variant(NamedTuple):
    """The facts that one build of the update kernel is compiled for."""

    formula: Formula
    gradient_kind: int
    weight_kind: int
    """The kind of a 16-bit weight, which has a master. NONE for an fp32 weight."""
    master_bits: int = 0
    """The bits of a split master, and otherwise 0."""
    state_bits: int = 32

    @staticmethod
    def of(slot: Slot, gradient: Tensor, formula: Formula) -> "Variant":
        weight_kind = KINDS[slot.parameter.dtype] if slot.parameter.dtype in HALF_DTYPES else NONE
        is_paired = formula.may_pair and state_bits_of(slot) == 4
        state_bits = 4 if is_paired else max(state_bits_of(slot), 8)
        return Variant(
            formula._replace(may_pair=is_paired), KINDS[gradient.dtype], weight_kind, slot.split_bits, state_bits
        )

    @property
    def state_kinds(self) -> tuple[int, ...]:
        return self.formula.kinds(self.state_bits)

    @property
    def needs_noise(self) -> bool:
        return self.master_bits in (16, 24) or self.state_bits < 32


def formulas_of(update: Update) -> dict[int, Formula]:
    """The formula of each group, for an update that has one optimizer."""
    (optimizer,), parameters = update.optimizers, update.parameters
    rule = RULE_OF[type(optimizer)]
    return {index: rule.formula(parameters.groups[index]) for index in parameters.group_indices[optimizer]}


class Plan:
    """Addresses of everything that one optimizer's update touches. Building it creates missing optimizer state.

    It holds none of the optimizer's large tensors, so it never keeps their memory alive; `is_current` must pass
    before each use. The caller has checked that the tensors are dense fp32 or 16-bit ones on its device.
    """

    def __init__(self, update: Update, gradient_guard: LayoutGuard) -> None:
        parameters, self.slots = update.parameters, list(update.gradients.slots)
        (self.optimizer,) = update.optimizers
        self.rule = RULE_OF[type(self.optimizer)]
        self._generation, self._gradient_guard = parameters.generation, gradient_guard
        self.formulas = formulas_of(update)
        self._switches = [
            (parameters.groups[index], option, is_on)
            for index, formula in self.formulas.items()
            for option, is_on in zip(self.rule.switches, formula.switches, strict=True)
        ]
        wanting = {slot.group for slot in self.slots if state_bits_of(slot) == 4}
        self._pairing = [(parameters.groups[index], self.formulas[index].may_pair) for index in wanting]
        self.sharded = parameters.any_sharded
        self.weights = [slot.parameter for slot in self.slots]
        self.device = update.gradients.tensors[0].device
        self.sizes = [tensor.numel() for tensor in update.gradients.tensors]
        self.table = np.zeros((ROWS, len(self.slots)), dtype=np.int64)
        """Its row GROUP numbers the optimizer's own groups, and FRESH marks state that has had no update yet."""
        self.variants: dict[Variant, list[int]] = {}
        self.launch_data: Any = None
        """What an engine derives from the table."""
        self.set_gradients = tables.writer(self.table[GRAD])
        fresh = optimizer_state.complete(parameters, self.slots, self.formulas)
        self.has_fresh = bool(fresh)
        first_group = parameters.group_indices[self.optimizer].start
        for index, (slot, gradient) in enumerate(zip(self.slots, update.gradients.tensors, strict=True)):
            variant, column = Variant.of(slot, gradient, self.formulas[slot.group]), self.table[:, index]
            self.variants.setdefault(variant, []).append(index)
            column[GROUP], column[DECAYS], column[FRESH] = slot.group - first_group, slot.decays, slot in fresh
            _fill_addresses(column, slot, parameters.state_of(slot), variant)
        needs_noise = any(variant.needs_noise for variant in self.variants)
        self._positions = np.array([slot.noise for slot in self.slots], dtype=np.int64) if needs_noise else None
        self._mastered = [slot for slot in self.slots if slot.master is not None and not slot.split_bits]
        self._split = [slot for slot in self.slots if slot.split_bits]
        self._places, self._with_low = list(map(_place, self._split)), [s for s in self._split if s.split_bits > 16]
        self._runs = [
            ([slot.parameter for slot in run], list(map(itemgetter, optimizer_state.stored_names(formula, state_bits))))
            for (formula, state_bits), run in groupby(self.slots, lambda s: (self.formulas[s.group], state_bits_of(s)))
            if formula.state or self.rule.counts_steps
        ]
        self._entries = self._count_entries() if any(each.state_bits <= 8 for each in self.variants) else None
        written, steps = self._written()
        # An allocator hands a freed address out again, so addresses alone prove nothing. For the step counts they do,
        # since those few bytes are kept from being freed.
        self._addresses, self._written_guard = layout.pointers(written + steps), LayoutGuard(written)
        self._kept_steps = [step.detach() for step in steps]

    def set_keys(self, update: Update) -> None:
        if self._positions is not None:
            self.table[KEY] = keys_for(update.seed, self._positions)

    def is_current(self, update: Update, gradient_guard: LayoutGuard) -> bool:
        gradients = update.gradients
        if update.parameters.generation != self._generation or gradients.slots != self.slots:
            return False
        if gradient_guard is not self._gradient_guard:
            if not self._gradient_guard.holds_for(gradients.tensors):
                return False
            self._gradient_guard = gradient_guard  # Both hold for these tensors, so they are the same test.
        for group, option, is_on in self._switches:
            if bool(group[option]) is not is_on:
                return False
        for group, may_pair in self._pairing:
            if self.rule.may_pair(group) is not may_pair:
                return False
        if self._entries is not None and self._entries != self._count_entries():
            return False  # The user has put values beside the 8-bit codes.
        try:
            if not all(map(is_, map(_place, self._split), self._places)):
                return False  # Another step has made a split master whole, or wider.
            written, steps = self._written()
            return self._written_guard.holds_for(written) and layout.pointers(written + steps) == self._addresses
        except (AttributeError, KeyError, TypeError):  # A master or some state is gone, or is no tensor.
            return False

    def _count_entries(self) -> list[int]:
        return list(map(len, states_of(self.optimizer, self.weights)))

    def _written(self) -> tuple[list[Tensor], list[Tensor]]:
        """All that the kernels write: the large tensors, and the step counts. `map` is faster here than a loop."""
        tensors = self.weights + list(map(_values, self._mastered)) + list(map(_low, self._with_low))
        steps: list[Tensor] = []
        for members, getters in self._runs:
            states = states_of(self.optimizer, members)
            for getter in getters:
                tensors += map(getter, states)
            if self.rule.counts_steps:
                steps += map(_step, states)
        return list(map(local, tensors)) if self.sharded else tensors, steps


def _fill_addresses(column: Table, slot: Slot, state: dict[str, Any], variant: Variant) -> None:
    rule = variant.formula.rule
    column[TARGET] = _address(_low(slot) if variant.master_bits else slot.optimized)
    column[WEIGHT] = 0 if variant.weight_kind == NONE else _address(slot.parameter)
    column[STEP] = _address(state["step"]) if rule.counts_steps else 0
    for place, (key, kind) in enumerate(zip(rule.state, variant.state_kinds, strict=False)):
        for row, name in zip((STATE, SCALES), names_of(key, kind), strict=False) if kind != NONE else ():
            column[row + place] = _address(state[name])


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else local(tensor).data_ptr()
