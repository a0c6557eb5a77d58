"""The table of pointers that a fused update runs on, and the check that it still tells the truth."""

from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ampstep.core import layout
from ampstep.core.layout import LayoutGuard
from ampstep.core.parameters import ParameterSet, Slot, states_of
from ampstep.core.torch_internals import local
from ampstep.engines import optimizer_state, tables
from ampstep.engines.base import Update
from ampstep.engines.rules import RULE_OF
from ampstep.engines.rules.base import MAX_STATE, Formula
from ampstep.engines.tables import KINDS, NONE

# Rows of `Plan.table`, which has a column per tensor. From GRAD on they are addresses, 0 where there is no such
# tensor. STATE is the first of a row for each key in `Rule.state`.
GROUP, DECAYS, FRESH, GRAD, TARGET, WEIGHT, STEP, STATE = range(8)
ROWS = STATE + MAX_STATE

_master, _step = attrgetter("master"), itemgetter("step")


class Variant(NamedTuple):
    """What a kernel is compiled for."""

    formula: Formula
    gradient_kind: int
    weight_kind: int
    """That of the 16-bit weight beside the master, or NONE."""

    @staticmethod
    def of(slot: Slot, gradient: Tensor, formula: Formula) -> "Variant":
        return Variant(formula, KINDS[gradient.dtype], NONE if slot.master is None else KINDS[slot.parameter.dtype])


def formulas_of(update: Update) -> dict[int, Formula]:
    """For each group of the update's one optimizer."""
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
        self.sharded = parameters.any_sharded
        self.weights = [slot.parameter for slot in self.slots]
        self.device = update.gradients.tensors[0].device
        self.sizes = [tensor.numel() for tensor in update.gradients.tensors]
        self.table = np.zeros((ROWS, len(self.slots)), dtype=np.int64)
        """GROUP counts within the optimizer. FRESH marks new state, until the engine has updated it once."""
        self.variants: dict[Variant, list[int]] = {}
        self.launch_data: Any = None
        """What an engine derives from the table."""
        self.set_gradients = tables.writer(self.table[GRAD])
        fresh = self._complete_state(parameters)
        self.has_fresh = bool(fresh)
        first_group = parameters.group_indices[self.optimizer].start
        for index, (slot, gradient) in enumerate(zip(self.slots, update.gradients.tensors, strict=True)):
            formula, state, column = self.formulas[slot.group], parameters.state_of(slot), self.table[:, index]
            self.variants.setdefault(Variant.of(slot, gradient, formula), []).append(index)
            column[GROUP], column[DECAYS], column[FRESH] = slot.group - first_group, slot.decays, slot in fresh
            column[TARGET] = _address(slot.target)
            column[WEIGHT] = 0 if slot.master is None else _address(slot.parameter)
            column[STEP] = _address(state["step"]) if self.rule.counts_steps else 0
            for key in formula.state:
                column[STATE + self.rule.state.index(key)] = _address(state[key])
        self._mastered = [slot for slot in self.slots if slot.master is not None]
        self._runs = [
            ([slot.parameter for slot in run], list(map(itemgetter, formula.state)))
            for formula, run in groupby(self.slots, lambda slot: self.formulas[slot.group])
            if formula.state or self.rule.counts_steps
        ]
        written, steps = self._written()
        # An allocator hands a freed address out again, so addresses alone prove nothing. For the step counts they do,
        # since those few bytes are kept from being freed.
        self._addresses, self._written_guard = layout.pointers(written + steps), LayoutGuard(written)
        self._kept_steps = [step.detach() for step in steps]

    def _complete_state(self, parameters: ParameterSet) -> set[Slot]:
        missing = []
        for slot in self.slots:
            formula, state = self.formulas[slot.group], parameters.state_of(slot)
            if optimizer_state.is_missing(state, formula):
                missing.append((slot, parameters.groups[slot.group], formula))
                continue
            for key in formula.state:
                if not layout.same_order(local(state[key]), local(slot.target)):
                    state[key] = torch.empty_like(slot.target).copy_(state[key])
        created = optimizer_state.new_states(self.optimizer, missing)
        # Only now, so that running out of memory above leaves no parameter with a zero momentum buffer.
        for slot, new in created.items():
            self.optimizer.state[slot.parameter].update(new)
        return set(created)

    def is_current(self, update: Update, gradient_guard: LayoutGuard) -> bool:
        gradients = update.gradients
        if (
            update.parameters.generation != self._generation
            or gradients.slots != self.slots
            or not (gradient_guard is self._gradient_guard or self._gradient_guard.holds_for(gradients.tensors))
        ):
            return False
        for group, option, is_on in self._switches:
            if bool(group[option]) is not is_on:
                return False
        try:
            written, steps = self._written()
            return self._written_guard.holds_for(written) and layout.pointers(written + steps) == self._addresses
        except (KeyError, TypeError):  # State is gone, or is no tensor.
            return False

    def _written(self) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors of the parameters' shapes, and the step counts. Looked up afresh at each update, hence `map`."""
        tensors = self.weights + list(map(_master, self._mastered))
        steps: list[Tensor] = []
        for members, getters in self._runs:
            states = states_of(self.optimizer, members)
            for getter in getters:
                tensors += map(getter, states)
            if self.rule.counts_steps:
                steps += map(_step, states)
        return list(map(local, tensors)) if self.sharded else tensors, steps


def _address(tensor: Tensor) -> int:
    return local(tensor).data_ptr()
