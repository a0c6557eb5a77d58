"""One optimizer's second pass: block by block for weights with masters, and at once for the others."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ampstep.compat.torch_internals import local
from ampstep.engines.base import Update
from ampstep.engines.plan import FRESH, Plan
from ampstep.engines.torch_fused import edits
from ampstep.engines.torch_fused.blocks import Block, Scratch, blocks_of
from ampstep.engines.torch_fused.counts import Counts
from ampstep.engines.torch_fused.kernels import Kind, Lists, Settings
from ampstep.tensors import multi_tensor
from ampstep.tensors.tables import NONE
from ampstep.weights.parameters import Slot, states_of

Launch = Callable[[Settings, Lists], None]
_Members = dict[Kind, list[int]]


class SecondPass:
    """What is derived from a plan. Like the plan, it holds none of the optimizer's large tensors."""

    def __init__(self, plan: Plan, gradients: Sequence[Tensor], scratch: Scratch, infinite: set[Slot]) -> None:
        self._infinite, self._keys = infinite, {formula: formula.state for formula in plan.formulas.values()}
        self._slots, self._sharded, self._formulas = plan.slots, plan.sharded, plan.formulas
        self._optimizer, self._parameters = plan.optimizer, plan.weights
        self._counts = Counts(plan) if plan.rule.counts_steps else None
        by_gradient: dict[int, list[int]] = {}
        self._plain: list[int] = []
        for variant, indices in plan.variants.items():
            if variant.weight_kind == NONE:
                self._plain += (index for index in indices if plan.sizes[index])
            else:
                by_gradient.setdefault(variant.gradient_kind, []).extend(indices)
        self._blocks = [block for indices in by_gradient.values() for block in blocks_of(gradients, indices, scratch)]
        self._mastered = [index for indices in by_gradient.values() for index in indices]
        self._rounding_is_due = False
        self._sort(plan.table[FRESH].tolist())

    def _sort(self, fresh: Sequence[int]) -> None:
        def members(indices: Sequence[int]) -> _Members:
            found: _Members = {}
            for index in indices:
                slot = self._slots[index]
                kind = Kind(slot.group, slot.decays, bool(fresh[index]), slot in self._infinite)
                found.setdefault(kind, []).append(index)
            return found

        # The fp32 weights share the launches of the last block, if that has whole tensors.
        self._batches: list[tuple[Block | None, _Members]] = [(each, members(each.indices)) for each in self._blocks]
        if self._blocks and self._blocks[-1].is_whole:
            self._batches[-1] = self._blocks[-1], members(self._blocks[-1].indices + self._plain)
        elif self._plain:
            self._batches.append((None, members(self._plain)))
        self._kinds, self._has_fresh = {kind for _, found in self._batches for kind in found}, any(fresh)

    def _targets_and_weights(self) -> tuple[list[Tensor], list[Tensor]]:
        weights = self._parameters
        targets = [slot.optimized for slot in self._slots] if self._mastered else weights
        return (list(map(local, targets)), list(map(local, weights))) if self._sharded else (targets, weights)

    def edit_flags(self) -> Iterator[Tensor]:
        targets, weights = self._targets_and_weights()
        return (edits.any_edited(block, block.pick(targets), block.pick(weights)) for block in self._blocks)

    def run(
        self, update: Update, scale_of: Callable[[int], int], launch: Launch, *, adopts_edits: bool, is_certain: bool
    ) -> None:
        """`scale_of(group)` gives `Settings.scale`. An update that is not certain leaves the 16-bit weights alone."""
        (targets, weights), gradients = self._targets_and_weights(), list(update.gradients.tensors)
        states = states_of(self._optimizer, self._parameters)
        counts = () if self._counts is None else self._counts.next()
        settings = {
            kind: Settings.of(update, self._formulas[kind.group], kind, scale_of(kind.group)) for kind in self._kinds
        }
        for block, members in self._batches:
            cut = list if block is None else block.cut
            widened = None
            if block is not None:
                its_masters, its_weights = block.pick(targets), block.pick(weights)
                if adopts_edits:
                    edits.adopt(block, its_masters, its_weights)
                widened = _widen(block, gradients)
            launches: dict[Settings, list[int]] = {}
            for kind, indices in members.items():
                launches.setdefault(settings[kind], []).extend(indices)
            for each, indices in launches.items():
                state = [[states[index][key] for index in indices] for key in self._keys[each.formula]]
                lists = Lists(
                    cut([targets[index] for index in indices]),
                    widened or cut([gradients[index] for index in indices]),
                    [cut(list(map(local, tensors)) if self._sharded else tensors) for tensors in state],
                    [counts[index] for index in indices] if counts else [],
                )
                launch(each, lists)
            if block is not None and is_certain:
                multi_tensor.copy_(its_weights, its_masters)
        self._rounding_is_due = not is_certain

    def finish(self) -> None:
        """The update has happened, or the device is at it."""
        if self._rounding_is_due and self._mastered:
            targets, weights = self._targets_and_weights()
            multi_tensor.copy_([weights[i] for i in self._mastered], [targets[i] for i in self._mastered])
        if self._counts is not None:
            self._counts.advance()
        if self._has_fresh:
            self._sort([0] * len(self._slots))


def _widen(block: Block, gradients: list[Tensor]) -> list[Tensor] | None:
    """Stages 16-bit gradients in fp32. Whole ones are replaced in the list, and a stretch of one is returned."""
    if gradients[block.indices[0]].dtype is torch.float32:
        return None
    _, staged = block.staged(torch.float32)
    multi_tensor.copy_(staged, block.pick(gradients))
    if not block.is_whole:
        return staged
    for index, each in zip(block.indices, staged, strict=True):
        gradients[index] = each
    return None
