"""The bytes that a step's run stores on this rank, for `print(step)`. What does not exist yet is foreseen."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ampstep.compat.optimizers import state_holders
from ampstep.compat.torch_internals import local, stored_bytes
from ampstep.diagnostics import peak
from ampstep.distributed.base import Ranks
from ampstep.engines.rules import RULE_OF
from ampstep.gradients.compact_sums import kind_of_sum
from ampstep.storage.optimizers import narrowable
from ampstep.storage.packs import blocks_in
from ampstep.tensors.batches import LARGE
from ampstep.tensors.precision import HALF_DTYPES, at_least_fp32
from ampstep.tensors.tables import BF16, FP32, NONE, PAIRED_SECOND
from ampstep.weights.parameters import ParameterSet, Slot
from ampstep.weights.saved_master import WHOLE
from ampstep.weights.state_probe import trial_state

# A stand-in keeps shorter sides as they are, since some optimizers treat a thin matrix as a vector.
_LONG_SIDE = 32


class MemoryReport:
    """`kinds` gives the formats of a slot's moments. `is_summed` is false if a window keeps one plain gradient."""

    def __init__(
        self,
        parameters: ParameterSet,
        kinds: Callable[[Slot], dict[str, int]],
        is_summed: bool,
        ranks: Ranks,
        engine: str,
    ) -> None:
        self._parameters, self._kinds, self._is_summed = parameters, kinds, is_summed
        self._ranks, self._engine = ranks, engine
        self._tried: dict[object, dict[str, Tensor] | None] = {}

    def __str__(self) -> str:
        slots = [slot for slot in self._parameters.slots if not is_lazy(slot.in_model)]
        trained = [slot for slot in slots if slot.in_model.requires_grad]
        idle = [slot.in_model for slot in slots if not slot.in_model.requires_grad]
        idle += [parameter for _, parameter in self._parameters.outsiders() if not is_lazy(parameter)]
        states = list(map(self._state, slots))
        rows = {
            "weights": sum(_size(slot) * slot.weight_dtype.itemsize for slot in trained),
            "masters": sum(map(_master, slots)),
            "state": None if None in states else sum(filter(None, states)),
            "gradients": sum(map(self._gradient, trained)),
        }
        rows["total"] = None if None in states else sum(filter(None, rows.values()))
        count = sum(map(_size, trained))
        lines = [f"Stored for {count:,} trained parameters{' on this rank' * self._parameters.any_sharded}:"]
        lines += _lines(rows, count)
        if others := sum(map(stored_bytes, idle)):
            lines.append(f"Weights that this step does not train take {others:,} bytes more.")
        if trained and (total := rows["total"]) is not None:
            on_host = sum(self._offloaded(slot, state or 0) for slot, state in zip(slots, states, strict=True))
            peaks = {
                "device": total + others - on_host + self._passing(trained),
                **({"host": on_host} if on_host else {}),
            }
            lines += ["Expected peak, without activations:", *_lines(peaks, count)]
        return "\n".join(lines)

    def _offloaded(self, slot: Slot, state: int) -> int:
        if slot.state_host is None or local(slot.in_model).is_cpu:
            return 0
        has_sum = slot.sum_host is not None and slot.in_model.requires_grad and slot.in_model.numel() >= LARGE
        return _master(slot) + state + self._gradient(slot) * has_sum

    def _passing(self, trained: list[Slot]) -> int:
        def is_added(slot: Slot) -> bool:
            is_offloaded = slot.sum_host is not None and not local(slot.in_model).is_cpu
            return self._is_summed or is_offloaded or kind_of_sum(slot) != NONE

        peaks = [peak.in_backward(self._parameters, trained, self._ranks, is_added)]
        for optimizer in self._parameters.optimizers:
            if own := [slot for slot in trained if self._parameters.owners[slot.group] is optimizer]:
                peaks.append(peak.in_update(optimizer, own, self._engine, self._kinds, self._is_summed))
        return max(peaks)

    def _gradient(self, slot: Slot) -> int:
        if (kind := kind_of_sum(slot)) != NONE:
            return _bytes_in(kind, _size(slot))
        dtype = slot.weight_dtype
        is_wide = self._is_summed or slot.buffer is not None or slot.parameter is not slot.in_model
        return _size(slot) * (at_least_fp32(dtype) if is_wide else dtype).itemsize

    def _state(self, slot: Slot) -> int | None:
        optimizer = self._parameters.owners[slot.group]
        states = {id(state): state for each in state_holders(optimizer) if (state := each.state.get(slot.parameter))}
        if states or not slot.in_model.requires_grad:
            return _bytes_of(value for state in states.values() for value in state.values())
        if type(optimizer) in RULE_OF or narrowable(optimizer) is not None:
            return self._foreseen_state(slot)
        # Another optimizer may choose its state by a tensor's size, as 8-bit ones do, so a trial would mislead.
        return 0 if any(each.state for each in state_holders(optimizer)) else None

    def _foreseen_state(self, slot: Slot) -> int | None:
        """Scales up the state that the optimizer makes for a small stand-in whose sides stand for the weight's."""
        shape, kinds = local(slot.parameter).shape, self._kinds(slot)
        long_sides = sorted({side for side in shape if side >= _LONG_SIDE})
        sides = dict(enumerate(long_sides, _LONG_SIDE))
        small = {side: short for short, side in sides.items()}
        dtype = at_least_fp32(slot.weight_dtype)
        if (state := self._try_out(slot.group, tuple(small.get(side, side) for side in shape), dtype)) is None:
            return None
        total = 0
        for key, value in state.items():
            size = math.prod(sides.get(side, side) for side in value.shape)
            total += _bytes_in(kinds[key], size) if key in kinds else size * value.element_size()
        return total

    def _try_out(self, group: int, shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, Tensor] | None:
        if (key := (group, shape, dtype)) not in self._tried:
            self._tried[key] = trial_state(self._parameters.owners[group], self._parameters.groups[group], shape, dtype)
        return self._tried[key]


def _lines(rows: Mapping[str, int | None], count: int) -> Iterator[str]:
    for name, total in rows.items():
        known = "" if total is None else f"{total / max(count, 1):6.2f} bytes each {total:>18,} bytes"
        yield f"  {name:<9} {known or '  not known until the optimizer has made its state'}"


def _size(slot: Slot) -> int:
    return local(slot.in_model).numel()


def _master(slot: Slot) -> int:
    if slot.parameter is not slot.in_model:  # apex and `shared_model` give the optimizer tensors of their own.
        return stored_bytes(slot.parameter)
    if slot.master is not None:
        bits = slot.master.bits
    elif slot.in_model.requires_grad and slot.in_model.dtype in HALF_DTYPES:
        bits = slot.storage.master_bits if slot.storage and slot.in_model.dtype is torch.bfloat16 else WHOLE
    else:
        return 0
    return _size(slot) * (4 if bits == WHOLE else (bits - 16) // 8)


def _bytes_in(kind: int, size: int) -> int:
    return {FP32: 4 * size, BF16: 2 * size, PAIRED_SECOND: 0}.get(kind, size + 2 * blocks_in(size))


def _bytes_of(values: Iterable[object]) -> int:
    """Some optimizers keep lists or dicts of tensors, as Shampoo does for its preconditioners."""
    total = 0
    for value in values:
        if isinstance(value, Tensor):
            total += stored_bytes(value)
        elif isinstance(value, list | tuple | dict):
            total += _bytes_of(value.values() if isinstance(value, dict) else value)
    return total
