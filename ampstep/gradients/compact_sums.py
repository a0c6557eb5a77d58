"""Adding gradients to sums that are kept in 16 or 8 bits, as `Compact(grad_bits=...)` asks."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ampstep._log import Log
from ampstep.compat.torch_internals import local
from ampstep.gradients.closed_window import find_borrowed
from ampstep.gradients.window import Window
from ampstep.storage.keys import keys_for_sums, shifted
from ampstep.storage.split import in_order_of
from ampstep.storage.sums import KIND_WITH, Addition, SumVariant, empty_sum, is_coded, write_stretch
from ampstep.tensors.batches import LARGE
from ampstep.tensors.layout import has_formats, is_dense, same_order
from ampstep.tensors.merging import Merge, Merger
from ampstep.tensors.offload import empty_like, goes_to_host
from ampstep.tensors.tables import BF16, KINDS, NONE
from ampstep.weights.parameters import Slot, in_shares

LONGEST_8_BIT_WINDOW = 64
"""Each addition rounds the sum again. docs/performance.md has the effect on windows of several lengths."""


class Adder(Merger, Protocol):
    def add(self, addition: Addition, batch: object = None) -> None:
        """Runs `addition`. `batch` names lists that recur, so that an engine can keep tables for each."""


def kind_of_sum(slot: Slot) -> int:
    """The compact format that the slot's sum is to have, or NONE if it is to be fp32."""
    if slot.storage is None or slot.storage.grad_bits == 32 or is_lazy(slot.in_model) or slot.in_model.numel() < LARGE:
        return NONE
    weight = local(slot.in_model)
    return KIND_WITH[slot.storage.grad_bits] if has_formats(weight) and is_dense(weight) else NONE


class CompactSums:
    """Makes a window's compact sums and adds to them. `seed` gives the seed of the next update's rounding noise."""

    def __init__(self, engines: Adder, seed: Callable[[], int], log: Log) -> None:
        self._engines, self._seed, self._log = engines, seed, log

    def takes(self, window: Window, slot: Slot, gradient: Tensor) -> bool:
        """Whether `gradient` goes into a compact sum. A sum that has begun in fp32 stays so until its window closes."""
        if window.is_exact or not has_formats(gradient):
            return False
        if (total := window.sums.get(slot)) is None:
            return kind_of_sum(slot) != NONE
        return slot in window.roundings and total.device == gradient.device

    def add(self, window: Window, gradients: dict[Slot, Tensor], batch: object = None) -> None:
        """Adds the gradients that it `takes`, and empties the dict on the way, so that they can be freed."""
        if batch is not None:
            self._add(window, gradients, list(gradients), batch)
            return
        for slots in in_shares(list(gradients)):
            self._add(window, gradients, slots, slots[0])

    def _add(self, window: Window, gradients: dict[Slot, Tensor], slots: list[Slot], batch: object) -> None:
        alike: dict[tuple[SumVariant, torch.device], list[Slot]] = {}
        for slot in slots:
            total, gradient = window.sums.get(slot), gradients[slot]
            if is_first := total is None:
                kind, weight = kind_of_sum(slot), local(slot.in_model)
                window.editable.add(slot)
                window.roundings.setdefault(slot, 0)
                if not goes_to_host(gradient.nbytes, gradient.device, slot.sum_host) and _can_be_the_sum(
                    gradient, weight, kind
                ):
                    window.roundings[slot] += 1  # The later noise must not depend on whether this one was copied.
                    window.sums[slot] = gradients.pop(slot)
                    continue
                total = window.sums[slot] = empty_sum(weight, kind, slot.sum_host)
            variant = SumVariant(KINDS[total.dtype], KINDS[gradient.dtype], is_first)
            alike.setdefault((variant, total.device), []).append(slot)
        for (variant, _), members in alike.items():
            addends = [in_order_of(window.sums[slot], gradients.pop(slot)) for slot in members]
            self._run(window, variant, members, addends, 1.0, batch)
        if window.pending > LONGEST_8_BIT_WINDOW and any(is_coded(window.sums[slot]) for slot in slots):
            self._log.warn_once(
                "long window",
                f"This window has more than {LONGEST_8_BIT_WINDOW} micro-batches, which is too long for grad_bits=8. "
                "Each one rounds the sums again, and that noise slows the training down. Use grad_bits=16, or larger "
                "micro-batches.",
            )

    def rescale(self, window: Window, factor: float) -> None:
        alike: dict[tuple[int, torch.device], list[Slot]] = {}
        for slot, total in window.sums.items():
            if slot in window.roundings:
                alike.setdefault((KINDS[total.dtype], total.device), []).append(slot)
        for (kind, _), slots in alike.items():
            self._run(window, SumVariant(kind, NONE, False), slots, [], factor, None)

    def widen(self, targets: Sequence[Tensor], codes: Sequence[Tensor], batch: object) -> None:
        """Writes the values of 8-bit sums into fp32 tensors."""
        self._engines.merge(Merge.COPY, targets, codes, batch)

    def narrowed(self, slots: Sequence[Slot], totals: Sequence[Tensor], batch: object) -> list[Tensor]:
        """Compact copies of fp32 sums over all ranks, on one device. Every rank gets the same bits."""
        found: dict[Slot, Tensor] = {}
        for kind in set(map(kind_of_sum, slots)):
            given = {slot: total for slot, total in zip(slots, totals, strict=True) if kind_of_sum(slot) == kind}
            if kind == NONE:
                found |= {slot: empty_like(each, each.dtype, slot.sum_host).copy_(each) for slot, each in given.items()}
                continue
            sums, wide = [empty_sum(total, kind, slot.sum_host) for slot, total in given.items()], list(given.values())
            keys = keys_for_sums(self._seed(), [slot.position for slot in given], [0] * len(given))
            self._engines.add(Addition(SumVariant(kind, KINDS[wide[0].dtype], True), sums, wide, keys), batch)
            found.update(zip(given, sums, strict=True))
        return [found[slot] for slot in slots]

    def narrow_stretch(self, slot: Slot, wide: Tensor, total: Tensor, start: int) -> None:
        """Stores a stretch of the slot's sum over all ranks in `total`, with the bits that `narrowed` would give it."""
        kind, keys = kind_of_sum(slot), shifted(keys_for_sums(self._seed(), [slot.position], [0]), [start])
        part = empty_sum(wide, kind)
        self._engines.add(Addition(SumVariant(kind, KINDS[wide.dtype], True), [part], [wide], keys), len(wide))
        write_stretch(total, start, part)

    def _run(
        self, window: Window, variant: SumVariant, slots: list[Slot], terms: list[Tensor], factor: float, batch: object
    ) -> None:
        for slot in slots:
            window.roundings[slot] += 1
        keys = keys_for_sums(self._seed(), [slot.position for slot in slots], [window.roundings[s] for s in slots])
        self._engines.add(Addition(variant, [window.sums[slot] for slot in slots], terms, keys, factor), batch)


def _can_be_the_sum(gradient: Tensor, weight: Tensor, kind: int) -> bool:
    """Whether a first gradient has the sum's format already, and is the step's to overwrite."""
    fits = kind == BF16 and gradient.dtype is torch.bfloat16 and same_order(gradient, weight)
    return fits and not find_borrowed([gradient])
