"""An optimizer's own state, as the fused engines need it and as torch would create it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ampstep.compat.torch_internals import local
from ampstep.engines.rules.base import Formula
from ampstep.storage.moments import Moment, names_of, show_values, state_bits_of
from ampstep.tensors import multi_tensor
from ampstep.tensors.layout import same_order
from ampstep.tensors.tables import PAIRED_SECOND
from ampstep.weights.parameters import ParameterSet, Slot


def stored_names(formula: Formula, state_bits: int) -> list[str]:
    """The keys under which a formula's tensors are kept in `optimizer.state`, without the step count."""
    return list({name: None for key in formula.state for name in names_of(key, formula.kind_of(key, state_bits))})


def is_missing(state: dict[str, Any], slot: Slot, formula: Formula) -> bool:
    """Whether this is the parameter's first update. torch's SGD may hold `None` until then."""
    keys = ["step"] * formula.rule.counts_steps + list(formula.state)
    if slot.storage is not None:
        keys += stored_names(formula, slot.storage.state_bits)
    return bool(keys) and all(dict.get(state, key) is None for key in keys)


def complete(parameters: ParameterSet, slots: Sequence[Slot], formulas: Mapping[int, Formula]) -> set[Slot]:
    """Creates missing state, and returns the slots that had none. All state is then laid out like its weight."""
    created: dict[Slot, dict[str, Tensor]] = {}
    zeros: list[Tensor] = []
    for slot in slots:
        formula, state = formulas[slot.group], parameters.state_of(slot)
        if is_missing(state, slot, formula):
            created[slot] = _new_state(parameters, slot, formula, zeros)
            continue
        for key in formula.state:
            moment, like = Moment.find(state, key), local(slot.parameter)
            if moment is not None and not same_order(moment.values, like):
                moment.converted(like, moment.kind, slot.state_host).put(state, key, slot)
    multi_tensor.zero_(zeros)
    # The state is stored last, so that running out of memory above leaves no parameter with a zero momentum buffer.
    for slot, new in created.items():
        state = parameters.owners[slot.group].state[slot.parameter]
        for key in formulas[slot.group].state:
            state.pop(key, None)
        state.update(new)
        show_values(parameters.owners[slot.group], slot)
    return set(created)


def _new_state(parameters: ParameterSet, slot: Slot, formula: Formula, zeros: list[Tensor]) -> dict[str, Tensor]:
    """A parameter's first state. The tensors that the caller has yet to fill with 0 are appended to `zeros`."""
    group, like = parameters.groups[slot.group], local(slot.parameter)
    state, initial = {}, formula.rule.initial_state(parameters.owners[slot.group])
    if formula.rule.counts_steps:
        on_device = group.get("fused") or group.get("capturable")
        state["step"] = torch.empty((), dtype=torch.float32, device=like.device if on_device else "cpu")
        zeros.append(state["step"])
    for key in formula.state:
        kind = formula.kind_of(key, state_bits_of(slot))
        if kind == PAIRED_SECOND:
            continue  # It shares the tensors of the first.
        if initial.get(key):
            moment = Moment(torch.full_like(like, initial[key], dtype=torch.float32)).converted(
                like, kind, slot.state_host
            )
        else:
            moment = Moment.empty(like, kind, slot.state_host)
            zeros += moment.tensors
        moment.put(state, key, slot)
    return state


def why_unsupported(state: dict[str, Any], slot: Slot, formula: Formula) -> str | None:
    if is_missing(state, slot, formula):
        return None
    target = local(slot.parameter)
    for key in formula.state:
        moment = Moment.find(state, key)
        wanted = formula.kind_of(key, state_bits_of(slot)), target.shape, target.device
        if moment is None or not moment.is_intact or (moment.kind, moment.values.shape, moment.values.device) != wanted:
            return f"the optimizer's {key} for {slot.name} is not a dense fp32 tensor of its shape on its device"
        if moment.values.is_cpu and moment.values.is_shared() and not same_order(moment.values, target):
            return f"the optimizer's shared {key} for {slot.name} has another memory format than the parameter"
    step = state.get("step")
    if formula.rule.counts_steps and not (
        isinstance(step, Tensor)
        and (step.dtype, step.numel()) == (torch.float32, 1)
        and (step.is_cpu or step.device == target.device)
    ):
        return f"the optimizer's step count for {slot.name} is not an fp32 tensor"
    return None
