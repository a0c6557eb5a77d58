"""Running an optimizer's own `step()` on fp32 masters, moments and gradients. Compact ones are widened in batches."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import compress
from typing import Protocol

import torch
from torch import Tensor

from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.torch_internals import local
from ampstep.engines import optimizer_state
from ampstep.engines.base import Update
from ampstep.engines.plan import formulas_of
from ampstep.engines.rules import RULE_OF, adam
from ampstep.engines.torch import engine as torch_engine
from ampstep.engines.torch import stretches
from ampstep.engines.torch.groups import in_parts
from ampstep.engines.torch.scratch import Scratch
from ampstep.gradients.closed_window import Gradients, widened
from ampstep.storage import paired_moments
from ampstep.storage.conversions import Conversion, SmallBatch, Workspace
from ampstep.storage.moments import PAIR, Moment, show_values
from ampstep.storage.split import in_order_of
from ampstep.tensors import multi_tensor
from ampstep.tensors.batches import Piece, batches
from ampstep.tensors.layout import has_formats, is_dense, same_order
from ampstep.tensors.merging import Merge, Merger
from ampstep.tensors.tables import FP32, PAIRED_FIRST, PAIRED_SECOND
from ampstep.tensors.transfers import read
from ampstep.weights.parameters import Slot, in_shares, keys_of
from ampstep.weights.step_weights import StepWeights

SMALLEST_BATCH = 2**20
"""A batch may always have this many elements, since each call of `step()` has a cost of its own."""
STRETCH = {"cpu": 2**19, "other": 2**22}
"""The most elements in a batch of an optimizer that has a rule. That is elementwise, so longer tensors are cut."""


class Converter(Merger, Protocol):
    def convert(self, conversion: Conversion, batch: object, small: SmallBatch | None) -> None:
        """Runs `conversion`. `batch` names lists that recur, so that an engine can keep tables for each."""


@dataclass(frozen=True)
class OwnSteps:
    """Runs the optimizers that no kernel stands in for."""

    engines: Converter
    weights: StepWeights
    kinds: Callable[[Slot], dict[str, int]]
    """Gives the format of each of a slot's moments."""

    def apply_at_once(self, update: Update) -> None:
        """Calls each `step()` once, with all of its parameters in fp32. The gradients must be editable."""
        used = set(update.gradients.slots)
        slots = [slot for slot in update.parameters.slots_of(update.optimizers) if slot in used or not slot.split_bits]
        _Batch(self, update, Scratch([]), None).run(slots, update.gradients)

    @outside_inference_mode
    def apply_in_batches(self, update: Update) -> None:
        """Runs one optimizer, and frees each gradient when it has been widened."""
        (optimizer,), parameters = update.optimizers, update.parameters
        gradients = dict(zip(update.gradients.slots, update.gradients.tensors, strict=True))
        update.gradients.tensors.clear()
        whole, pieces = _divided(update, gradients)
        fresh = optimizer_state.complete(parameters, list(dict(pieces)), formulas_of(update)) if pieces else set()
        groups = parameters.group_indices[optimizer]
        scratch = Scratch(
            [[room for slot in each for room in self._rooms(slot, local(slot.parameter).numel())] for each in whole]
            + [self._rooms(slot, piece.size) for slot, piece in pieces]
        )
        with in_parts(optimizer) as show:

            def run(slots: list[Slot], tensors: list[Tensor], name: object) -> None:
                scratch.clear()
                batch = _Batch(self, update, scratch, (groups.start, name))
                batch.run(slots, Gradients(slots, batch.widened(tensors)))

            for number, slots in enumerate(whole):
                show([[slot.parameter for slot in slots if slot.group == group] for group in groups])
                run(slots, [gradients.pop(slot) for slot in slots], number)
            for slot, piece in pieces:
                is_last = piece.start + piece.size == gradients[slot].numel()
                gradient = gradients.pop(slot) if is_last else gradients[slot]
                with stretches.stretch(parameters, slot, piece) as part:
                    # SGD takes its first gradient undamped. It cannot tell that from a buffer that is all zeros.
                    options = {"dampening": 0} if slot in fresh and "dampening" in optimizer.defaults else {}
                    show([[part.parameter] * (slot.group == group) for group in groups], **options)
                    run([part], [stretches.gradient_of(gradient, piece)], piece[2:])
                # Autograd must notice that weights it has saved were overwritten.
                torch.autograd.graph.increment_version(slot.parameter)

    def _rooms(self, slot: Slot, size: int) -> list[tuple[torch.device, int]]:
        """Room for each fp32 tensor that a batch needs of the slot: its gradient, its master and its moments."""
        copies = 1 + bool(slot.split_bits) + sum(kind != FP32 for kind in self.kinds(slot).values())
        return [(local(slot.parameter).device, size)] * copies


def _stretch_for(update: Update) -> int:
    return STRETCH.get(local(update.parameters.slots[0].parameter).device.type, STRETCH["other"])


def _divided(update: Update, gradients: dict[Slot, Tensor]) -> tuple[list[list[Slot]], list[tuple[Slot, Piece]]]:
    """The batches of whole tensors, and the stretches that are each a batch."""
    slots = list(gradients)
    if not slots or type(update.optimizers[0]) not in RULE_OF:
        return in_shares(slots, SMALLEST_BATCH) or [[]], []
    formulas, whole, pieces = formulas_of(update), [], []
    for batch in batches((local(slot.parameter).numel() for slot in slots), _stretch_for(update), cuts=True):
        slot = slots[batch[0].tensor]
        weight, gradient, state = local(slot.parameter), gradients[slot], update.parameters.state_of(slot)
        if (
            batch[0].size < weight.numel()
            and all(has_formats(each) and is_dense(each) for each in (weight, gradient))
            and same_order(gradient, weight)
            and not optimizer_state.why_unsupported(state, slot, formulas[slot.group])
        ):
            pieces.append((slot, batch[0]))
        elif batch[0].start == 0:
            whole.append([slots[piece.tensor] for piece in batch])
    return whole, pieces


class _Batch(Workspace):
    """One call of each optimizer's `step()`. Its launches go by the formats that it has, and not by its tensors."""

    def __init__(self, steps: OwnSteps, update: Update, scratch: Scratch, name: object) -> None:
        self._steps, self._update, self._scratch, self._name = steps, update, scratch, name
        self._engines, self._conversions = steps.engines, 0
        is_small = name is not None and type(update.optimizers[0]) in RULE_OF
        self._small = SmallBatch(_stretch_for(update), {}) if is_small else None

    def run(self, slots: Sequence[Slot], gradients: Gradients) -> None:
        update = replace(self._update, gradients=gradients)
        compact = [slot for slot in gradients.slots if slot.storage is not None]
        with self._steps.weights.masters_swapped_in(slots, self, update.seed), self._wide_moments(compact):
            try:
                torch_engine.apply(update)
            finally:
                for slot in gradients.slots:
                    slot.parameter.grad = None
                update.parameters.restore_grad_dtypes()
        if update.parameters.state_host is not None:
            update.parameters.place_state(gradients.slots)

    def like(self, tensor: Tensor) -> Tensor:
        return self._scratch.like(tensor)

    @torch.no_grad()
    def convert(self, conversion: Conversion) -> None:
        self._conversions += 1
        if any(map(Tensor.numel, conversion.wide)):
            self._engines.convert(conversion, (self._name, self._conversions), self._small)

    @torch.no_grad()
    def widened(self, gradients: list[Tensor]) -> list[Tensor]:
        """Copies that the optimizer may edit. The gradients themselves may be borrowed, or share memory."""
        fits = [has_formats(each) and is_dense(each) for each in gradients]
        plain = list(compress(gradients, fits))
        copies = list(map(self._scratch.like, plain))
        for indices in multi_tensor.indices_by_kind(plain):
            targets, narrow = [copies[i] for i in indices], [plain[i] for i in indices]
            if narrow[0].dtype is torch.float32:
                multi_tensor.copy_(targets, narrow)
            else:
                self._engines.merge(Merge.COPY, targets, narrow, (self._name, narrow[0].dtype, narrow[0].device))
        found = iter(copies)
        wide = [next(found) if fit else widened(each).clone() for each, fit in zip(gradients, fits, strict=True)]
        gradients.clear()
        return wide

    @contextmanager
    def _wide_moments(self, slots: Sequence[Slot]) -> Iterator[None]:
        state_of = self._update.parameters.state_of
        sets: dict[tuple[str, int, torch.device], list[Slot]] = {}
        for slot in slots:
            for key, kind in self._steps.kinds(slot).items():
                if kind != FP32:
                    sets.setdefault((key, kind, local(slot.parameter).device), []).append(slot)
        stored: dict[tuple[Slot, str], Moment] = {}
        has_moved = False
        try:
            for (key, kind, _), members in sets.items():
                found = {slot: each for slot in members if (each := Moment.find(state_of(slot), key)) is not None}
                found = {slot: _dense(each) for slot, each in found.items() if each.kind == kind}
                if wide := [self._scratch.like(each.values) for each in found.values()]:
                    self.convert(Conversion.of_moments(list(found.values()), wide))
                for (slot, moment), values in zip(found.items(), wide, strict=True):
                    stored[slot, key] = moment
                    Moment(values).put(state_of(slot), key, slot)
            yield
            has_moved = True
        finally:
            for (key, kind, _), members in sets.items():
                if kind == PAIRED_FIRST:
                    self._pair(members, stored, has_moved)
                elif kind != PAIRED_SECOND:
                    self._narrow(key, kind, members, stored)

    def _pair(self, members: list[Slot], stored: dict[tuple[Slot, str], Moment], has_moved: bool) -> None:
        """As `_narrow`, for both of Adam's moments. The masters are still swapped in, and pay for the rounding."""
        parameters, alike = self._update.parameters, defaultdict(list)
        states = {slot: state for slot in members if PAIR.keys() <= dict.keys(state := parameters.state_of(slot))}
        counts = read(*(torch.as_tensor(each["step"]).reshape(1) for each in states.values())) if states else []
        for slot, count in zip(states, counts, strict=True):
            alike[slot.group, count].append(slot)
        for (group, count), slots in alike.items():
            weights = [local(slot.parameter) for slot in slots]
            targets = [
                stored.get((slot, "exp_avg")) or Moment.empty(like, PAIRED_FIRST, slot.state_host)
                for slot, like in zip(slots, weights, strict=True)
            ]
            moments = [[local(states[slot][key]) for slot in slots] for key in PAIR]
            step = adam.step_for_pairs(count, parameters.groups[group]) if has_moved else None
            paired_moments.narrow(targets, moments, weights, keys_of(self._update.seed, slots), step)
            for slot, target in zip(slots, targets, strict=True):
                target.put(states[slot], "exp_avg", slot)
                show_values(parameters.owners[group], slot)

    def _narrow(self, key: str, kind: int, members: list[Slot], stored: dict[tuple[Slot, str], Moment]) -> None:
        """Stores what the state holds under `key`. That may be a new tensor, as after a parameter's first update."""
        parameters, slots, moments, wide = self._update.parameters, [], [], []
        for slot in members:
            found, like = Moment.find(parameters.state_of(slot), key), local(slot.parameter)
            if found is not None and found.kind == FP32 and found.values.shape == like.shape:
                slots.append(slot)
                moments.append(stored.get((slot, key)) or Moment.empty(like, kind, slot.state_host))
                wide.append(in_order_of(moments[-1].values, found.values.detach()))
        if slots:
            self.convert(Conversion.of_moments(moments, wide, keys_of(self._update.seed, slots)))
        for slot, moment in zip(slots, moments, strict=True):
            moment.put(parameters.state_of(slot), key, slot)
            show_values(parameters.owners[slot.group], slot)


def _dense(moment: Moment) -> Moment:
    return moment if is_dense(moment.values) else Moment(moment.values.contiguous())
