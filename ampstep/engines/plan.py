"""The table of pointers that a fused update runs on, and the check that it still tells the truth."""

from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ampstep.core import layout, torch_internals
from ampstep.core.layout import LayoutGuard
from ampstep.core.parameters import ParameterSet, Slot, states_of
from ampstep.engines import rules, tables
from ampstep.engines.base import Update
from ampstep.engines.tables import KINDS, NONE

# Rows of `Plan.table`, which has a column per tensor. The first seven are addresses, 0 where there is no such tensor.
GRAD, TARGET, WEIGHT, MOMENT1, MOMENT2, MOMENT3, STEP, GROUP, DECAYS, FRESH = range(10)
ROWS = 10

Variant = tuple[int, int, int]
"""What a kernel is compiled for: the rule, the gradient's kind and the 16-bit weight's kind."""


_master, _step = attrgetter("master"), itemgetter("step")


def group_rules(parameters: ParameterSet) -> list[int]:
    return list(map(rules.rule_of, parameters.owners, parameters.groups))


def variant_of(slot: Slot, gradient: Tensor, rule: int) -> Variant:
    return rule, KINDS[gradient.dtype], NONE if slot.master is None else KINDS[slot.parameter.dtype]


class Plan:
    """Addresses of everything that one update of `slots` touches. Building it creates missing optimizer state.

    It holds none of the optimizer's large tensors, so it never keeps their memory alive; `is_current` must pass
    before each use. The caller has checked that the tensors are dense fp32 or 16-bit ones on its device.
    """

    def __init__(self, update: Update, gradients_alike: LayoutGuard) -> None:
        parameters, self.slots = update.parameters, list(update.gradients.slots)
        self._generation, self._gradients_alike = parameters.generation, gradients_alike
        self._rules = group_rules(parameters)
        self._sharded = parameters.any_sharded
        self.weights = [slot.parameter for slot in self.slots]
        self.sizes = [tensor.numel() for tensor in update.gradients.tensors]
        self.table = np.zeros((ROWS, len(self.slots)), dtype=np.int64)
        """FRESH marks momentum buffers that this update must fill; the engine clears it afterwards."""
        self.variants: dict[Variant, list[int]] = {}
        self.launch_data: Any = None
        """What an engine derives from the table."""
        self.set_gradients = tables.writer(self.table[GRAD])
        fresh = self._complete_state(parameters)
        self.has_fresh = bool(fresh)
        for index, (slot, gradient) in enumerate(zip(self.slots, update.gradients.tensors, strict=True)):
            rule, state, column = self._rules[slot.group], parameters.state_of(slot), self.table[:, index]
            self.variants.setdefault(variant_of(slot, gradient, rule), []).append(index)
            column[TARGET] = _address(slot.target)
            column[WEIGHT] = 0 if slot.master is None else _address(slot.parameter)
            for row, key in enumerate(rules.MOMENTS[rule], MOMENT1):
                column[row] = _address(state[key])
            column[STEP] = _address(state["step"]) if rule >= rules.ADAM else 0
            column[GROUP], column[DECAYS], column[FRESH] = slot.group, slot.decays, slot in fresh
        self._mastered = [slot for slot in self.slots if slot.master is not None]
        runs = [(group, list(run)) for group, run in groupby(self.slots, attrgetter("group"))]
        self._runs = [
            (parameters.owners[group], [slot.parameter for slot in run], self._rules[group])
            for group, run in runs
            if self._rules[group] != rules.PLAIN_SGD
        ]
        written, steps = self._written()
        # An allocator hands a freed address out again, so addresses alone prove nothing. For the step counts they do,
        # since those few bytes are kept from being freed.
        self._addresses, self._written_alike = layout.pointers(written + steps), LayoutGuard(written)
        self._kept_steps = [step.detach() for step in steps]

    def _complete_state(self, parameters: ParameterSet) -> set[Slot]:
        created = {}
        for slot in self.slots:
            rule, state = self._rules[slot.group], parameters.state_of(slot)
            if not rules.has_state(state, rule):
                created[slot] = rules.new_state(slot, parameters.groups[slot.group], rule)
                continue
            for key in rules.MOMENTS[rule]:
                if not layout.same_order(torch_internals.local(state[key]), torch_internals.local(slot.target)):
                    state[key] = torch.empty_like(slot.target).copy_(state[key])
        # Only now, so that running out of memory above leaves no parameter with a zero momentum buffer.
        for slot, new in created.items():
            parameters.owners[slot.group].state[slot.parameter].update(new)
        return set(created)

    def is_current(self, update: Update, gradients_alike: LayoutGuard) -> bool:
        parameters, gradients = update.parameters, update.gradients
        if (
            parameters.generation != self._generation
            or gradients.slots != self.slots
            or not (gradients_alike is self._gradients_alike or self._gradients_alike.holds_for(gradients.tensors))
            or group_rules(parameters) != self._rules
        ):
            return False
        try:
            written, steps = self._written()
            return self._written_alike.holds_for(written) and layout.pointers(written + steps) == self._addresses
        except (KeyError, TypeError):  # State is gone, or is no tensor.
            return False

    def _written(self) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors of the parameters' shapes, and the step counts. Looked up afresh at each update, hence `map`."""
        tensors = self.weights + list(map(_master, self._mastered))
        steps: list[Tensor] = []
        for optimizer, members, rule in self._runs:
            states = states_of(optimizer, members)
            for key in rules.MOMENTS[rule]:
                tensors += map(itemgetter(key), states)
            if rule >= rules.ADAM:
                steps += map(_step, states)
        return list(map(torch_internals.local, tensors)) if self._sharded else tensors, steps


def _address(tensor: Tensor) -> int:
    return torch_internals.local(tensor).data_ptr()
