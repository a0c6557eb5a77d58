"""Compact storage for an optimizer that has no rule. Its own `step()` runs on one widened batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.torch_internals import local
from ampstep.engines.base import Update
from ampstep.engines.torch import engine as torch_engine
from ampstep.engines.torch.groups import in_parts
from ampstep.engines.torch.scratch import Scratch
from ampstep.gradients.closed_window import Gradients, widened
from ampstep.storage.conversions import Conversion
from ampstep.storage.keys import keys_for
from ampstep.storage.moments import Moment, show_values
from ampstep.storage.split import alike, in_order_of
from ampstep.tensors import layout, multi_tensor
from ampstep.tensors.merging import Merge, Merger
from ampstep.tensors.tables import FP32, KINDS, Table
from ampstep.weights.parameters import ParameterSet, Slot, masters_of
from ampstep.weights.swapping import keep_replacements

BATCHES = 64
SMALLEST_BATCH = 2**20
"""A batch has at least this many elements, since each call of `step()` has a cost of its own."""

Kinds = Callable[[Slot], dict[str, int]]
"""Gives the format of each of a slot's moments."""


class Converter(Merger, Protocol):
    def convert(self, conversion: Conversion, batch: object = None) -> None:
        """Runs `conversion`. `batch` names lists that recur, so that an engine can keep tables for each."""


def shares_memory(parameters: ParameterSet, slots: Sequence[Slot]) -> bool:
    """Whether any of `slots` overlaps another weight. Batches would change the order of their updates."""
    wanted = set(slots)
    trained = [slot for slot in parameters.slots if slot in wanted or slot.source.requires_grad]
    overlaps = layout.overlapping([local(slot.parameter) for slot in trained])
    return any(trained[index] in wanted for indices in overlaps for index in indices)


def batches_of(slots: Sequence[Slot]) -> list[list[int]]:
    """The indices of each batch. It goes by whole sizes, not by shards, so all ranks find the same batches."""
    sizes = [slot.parameter.numel() for slot in slots]
    bound = max(sum(sizes) / BATCHES, SMALLEST_BATCH)
    batches: list[list[int]] = []
    waiting, total = [], 0
    for index, size in enumerate(sizes):
        if size >= bound:
            batches.append([index])
            continue
        waiting.append(index)
        if (total := total + size) >= bound:
            batches.append(waiting)
            waiting, total = [], 0
    return [*batches, waiting] if waiting or not batches else batches


@outside_inference_mode
def apply(update: Update, engines: Converter, kinds: Kinds) -> None:
    """Runs one optimizer, and frees each gradient when it has been widened. Whole masters must be swapped in."""
    (optimizer,), slots = update.optimizers, update.gradients.slots
    gradients = dict(zip(slots, update.gradients.tensors, strict=True))
    update.gradients.tensors.clear()
    batches = [[slots[index] for index in indices] for indices in batches_of(slots)]
    groups = update.parameters.group_indices[optimizer]
    scratch = Scratch([[like for slot in each for like in _fp32_copies(slot, kinds)] for each in batches])
    with in_parts(optimizer) as show:
        for number, members in enumerate(batches):
            scratch.clear()
            show([[slot.parameter for slot in members if slot.group == group] for group in groups])
            _Batch(update, members, engines, scratch, (groups.start, number)).run(gradients, kinds)


def _fp32_copies(slot: Slot, kinds: Kinds) -> list[Tensor]:
    """The weight once for each fp32 tensor of its size that a batch needs: its gradient, its master and its moments."""
    return [local(slot.parameter)] * (1 + bool(slot.split_bits) + sum(kind != FP32 for kind in kinds(slot).values()))


class _Batch:
    """The slots of one call of `step()`. Its launches go by the formats that they have, and not by their number."""

    def __init__(self, update: Update, slots: list[Slot], engines: Converter, scratch: Scratch, name: object) -> None:
        self._update, self._slots, self._engines, self._scratch, self._name = update, slots, engines, scratch, name

    def run(self, gradients: dict[Slot, Tensor], kinds: Kinds) -> None:
        with torch.no_grad():
            wide = self._widened([gradients.pop(slot) for slot in self._slots])
        with self._wide_masters(), self._wide_moments(kinds):
            try:
                torch_engine.apply(replace(self._update, gradients=Gradients(self._slots, wide)))
            finally:
                for slot in self._slots:
                    slot.parameter.grad = None
                self._update.parameters.restore_grad_dtypes()

    def _widened(self, gradients: list[Tensor]) -> list[Tensor]:
        """Copies that the optimizer may edit. The gradients themselves may be borrowed, or share memory."""
        plain = [each for each in gradients if _is_plain(each)]
        copies = list(map(self._scratch.like, plain))
        for indices in multi_tensor.indices_by_kind(plain):
            wide, narrow = [copies[i] for i in indices], [plain[i] for i in indices]
            if narrow[0].dtype is torch.float32:
                multi_tensor.copy_(wide, narrow)
            else:
                self._engines.merge(Merge.COPY, wide, narrow, (self._name, narrow[0].dtype, narrow[0].device))
        found = iter(copies)
        return [next(found) if _is_plain(each) else widened(each).clone() for each in gradients]

    @contextmanager
    def _wide_masters(self) -> Iterator[None]:
        sets = [
            (members, split, list(map(self._scratch.like, split.weights)))
            for members, split in alike([slot for slot in self._slots if slot.split_bits])
        ]
        for _, split, wide in sets:
            self._convert(Conversion.of_masters(split, wide))
        masters = masters_of(slot for members, _, _ in sets for slot in members)
        try:
            for members, _, wide in sets:
                for slot, master, values in zip(members, masters_of(members), wide, strict=True):
                    master.values = slot.distributed(values)
                    master.swap_in()
            yield
            keep_replacements(masters)
        finally:
            for master in masters:
                if master.is_swapped_in:
                    master.swap_out()
                master.values = None
            for members, split, wide in sets:
                self._convert(Conversion.of_masters(split, wide, self._keys(members)))
            # Autograd must notice that weights it has saved were overwritten.
            torch.autograd.graph.increment_version([master.weight for master in masters])

    @contextmanager
    def _wide_moments(self, kinds: Kinds) -> Iterator[None]:
        state_of = self._update.parameters.state_of
        sets: dict[tuple[str, int, torch.device], list[Slot]] = {}
        for slot in self._slots:
            for key, kind in kinds(slot).items():
                if kind != FP32:
                    sets.setdefault((key, kind, local(slot.parameter).device), []).append(slot)
        stored: dict[tuple[Slot, str], Moment] = {}
        try:
            for (key, kind, _), members in sets.items():
                found = {slot: each for slot in members if (each := Moment.find(state_of(slot), key)) is not None}
                found = {slot: _dense(each) for slot, each in found.items() if each.kind == kind}
                if wide := [self._scratch.like(each.values) for each in found.values()]:
                    self._convert(Conversion.of_moments(list(found.values()), wide), key)
                for (slot, moment), values in zip(found.items(), wide, strict=True):
                    stored[slot, key] = moment
                    Moment(values).put(state_of(slot), key, slot)
            yield
        finally:
            for (key, kind, _), members in sets.items():
                self._narrow(key, kind, members, stored)

    def _narrow(self, key: str, kind: int, members: list[Slot], stored: dict[tuple[Slot, str], Moment]) -> None:
        """Stores what the state holds under `key`. That may be a new tensor, as after a parameter's first update."""
        parameters, slots, moments, wide = self._update.parameters, [], [], []
        for slot in members:
            found, like = Moment.find(parameters.state_of(slot), key), local(slot.parameter)
            if found is not None and found.kind == FP32 and found.values.shape == like.shape:
                slots.append(slot)
                moments.append(stored.get((slot, key)) or Moment.empty(like, kind))
                wide.append(in_order_of(moments[-1].values, found.values.detach()))
        if slots:
            self._convert(Conversion.of_moments(moments, wide, self._keys(slots)), key)
        for slot, moment in zip(slots, moments, strict=True):
            moment.put(parameters.state_of(slot), key, slot)
            show_values(parameters.owners[slot.group], slot)

    def _keys(self, slots: Sequence[Slot]) -> Table:
        return keys_for(self._update.seed, [slot.position for slot in slots])

    def _convert(self, conversion: Conversion, key: str = "") -> None:
        if any(map(Tensor.numel, conversion.wide)):
            with torch.no_grad():
                self._engines.convert(conversion, (self._name, key, conversion.variant, conversion.wide[0].device))


def _is_plain(tensor: Tensor) -> bool:
    is_strided = type(tensor) is Tensor and tensor.layout is torch.strided
    return is_strided and tensor.dtype in KINDS and layout.is_dense(tensor) and not tensor.is_neg()


def _dense(moment: Moment) -> Moment:
    return moment if layout.is_dense(moment.values) else Moment(moment.values.contiguous())
