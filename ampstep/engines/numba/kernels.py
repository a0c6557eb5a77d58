"""The CPU kernels. Each is a C function of one argument, the address of a task, that any number of threads run at once.

Threads claim chunks from a shared counter. What a chunk computes never depends on who runs it, so neither does the
result. Only the sums of squares may be reordered by the compiler; the update is strict IEEE arithmetic.
"""

from functools import cache
from typing import Any

from numpy import float32, float64, int32

from ampstep.engines.base import Merge
from ampstep.engines.numba.compact import compact_update
from ampstep.engines.numba.compilation import RULE_COMPILER, compile_kernel
from ampstep.engines.numba.memory import (
    ITEM_BYTES,
    claim,
    from_bits,
    larger_magnitude,
    load,
    load_f32,
    load_f64,
    load_i64,
    store_f32,
    store_f64,
    store_rounded,
    unless_edited,
)
from ampstep.engines.options import FACTOR, KEEP, L2, LIMIT, OPTION_COLUMNS, OWN
from ampstep.engines.plan import DECAYS, FRESH, GRAD, GROUP, STATE, STEP, TARGET, WEIGHT, Variant
from ampstep.engines.rules.binding import with_globals
from ampstep.engines.tables import NONE

# Fields of a task, all int64. CHUNKS: rows as from `chunks_of`. TABLE: addresses, one column for each of TENSORS.
NEXT, COUNT, CHUNKS, TABLE, TENSORS, DATA = range(6)
TASK_FIELDS = 6

# Squares are summed in fp32 over this many elements, and those sums in fp64.
_BLOCK = 4096

# `apply_kernel` puts a rule's functions here. In a closure, they would keep numba from finding the kernel in its cache.
rule_coefficients: Any = None
rule_update: Any = None
update_compact: Any = None
_coefficients_of, _update_of = cache(RULE_COMPILER.coefficients), cache(RULE_COMPILER.update)


@cache
def measure_kernel(kind: int, peaks: bool) -> Any:
    """DATA receives the sum of squares and the largest magnitude of each chunk."""

    def measure(task: int) -> None:
        chunks, table, results = load_i64(task, CHUNKS), load_i64(task, TABLE), load_i64(task, DATA)
        while True:
            chunk = claim(task)
            if chunk >= load_i64(task, COUNT):
                return
            gradient = load_i64(table, load_i64(chunks, 3 * chunk))
            start = load_i64(chunks, 3 * chunk + 1)
            end = start + load_i64(chunks, 3 * chunk + 2)
            total, peak = 0.0, int32(0)
            while start < end:
                stop, partial = min(start + _BLOCK, end), float32(0)
                for i in range(start, stop):
                    value = load(gradient, i, kind)
                    partial += value * value
                    if peaks:
                        peak = larger_magnitude(peak, value)
                total += partial  # type: ignore[assignment]
                start = stop
            store_f64(results, 2 * chunk, total)
            store_f64(results, 2 * chunk + 1, from_bits(peak))

    return compile_kernel(measure, [kind, int(peaks)], fastmath={"reassoc", "contract"})


@cache
def merge_kernel(how: Merge, kind: int) -> Any:
    """TABLE has a row of fp32 addresses, then one of 16-bit addresses."""
    adds, copies, width = how is Merge.ADD, how is Merge.COPY, ITEM_BYTES[kind]

    def merge(task: int) -> None:
        chunks, table = load_i64(task, CHUNKS), load_i64(task, TABLE)
        while True:
            chunk = claim(task)
            if chunk >= load_i64(task, COUNT):
                return
            tensor, start = load_i64(chunks, 3 * chunk), load_i64(chunks, 3 * chunk + 1)
            wide = load_i64(table, tensor) + 4 * start
            narrow = load_i64(table, load_i64(task, TENSORS) + tensor) + width * start
            for i in range(load_i64(chunks, 3 * chunk + 2)):
                if copies:
                    store_f32(wide, i, load(narrow, i, kind))
                elif adds:
                    store_f32(wide, i, load_f32(wide, i) + load(narrow, i, kind))
                else:
                    store_f32(wide, i, unless_edited(load_f32(wide, i), narrow, i, kind))

    return compile_kernel(merge, [int(how), kind])


@cache
def count_kernel() -> Any:
    """Adds 1 to each step count. It runs on one thread, before the update."""

    def count(task: int) -> None:
        table, tensors = load_i64(task, TABLE), load_i64(task, TENSORS)
        for tensor in range(tensors):
            step = load_i64(table, STEP * tensors + tensor)
            if step != 0:
                store_f32(step, 0, load_f32(step, 0) + float32(1))

    return compile_kernel(count, [])


@cache
def apply_kernel(variant: Variant) -> Any:
    """TABLE is `Plan.table`, and DATA is the `option_table`."""
    formula, gradient_kind, weight_kind, master_bits, _ = variant
    is_compact = master_bits > 0 or variant.needs_noise
    gradient_width, counts_steps = ITEM_BYTES[gradient_kind], formula.rule.counts_steps
    has0, has1, has2 = (kind != NONE for kind in variant.state_kinds)

    def apply(task: int) -> None:
        chunks, tensors = load_i64(task, CHUNKS), load_i64(task, TENSORS)
        while True:
            chunk = claim(task)
            if chunk >= load_i64(task, COUNT):
                return
            column = load_i64(task, TABLE) + 8 * load_i64(chunks, 3 * chunk)
            start = load_i64(chunks, 3 * chunk + 1)
            gradient = load_i64(column, GRAD * tensors) + gradient_width * start
            target = load_i64(column, TARGET * tensors) + 4 * start
            weight = load_i64(column, WEIGHT * tensors) + 2 * start
            state0 = load_i64(column, STATE * tensors) + 4 * start
            state1 = load_i64(column, (STATE + 1) * tensors) + 4 * start
            state2 = load_i64(column, (STATE + 2) * tensors) + 4 * start

            options = load_i64(task, DATA) + 8 * OPTION_COLUMNS * load_i64(column, GROUP * tensors)
            factor, limit = float32(load_f64(options, FACTOR)), float32(load_f64(options, LIMIT))
            keep = float32(load_f64(options, KEEP) if load_i64(column, DECAYS * tensors) else 1.0)
            l2, own = float32(load_f64(options, L2)), options + 8 * OWN
            if counts_steps:
                step = float64(load_f32(load_i64(column, STEP * tensors), 0))
            else:
                step = float64(1 if load_i64(column, FRESH * tensors) else 2)
            c = rule_coefficients(step, load_f64(own, 0), load_f64(own, 1), load_f64(own, 2), load_f64(own, 3))
            c0, c1, c2 = float32(c[0]), float32(c[1]), float32(c[2])
            c3, c4, c5 = float32(c[3]), float32(c[4]), float32(c[5])

            if is_compact:
                numbers = factor, limit, keep, l2, c0, c1, c2, c3, c4, c5
                update_compact(column, tensors, start, load_i64(chunks, 3 * chunk + 2), numbers)
                continue
            for i in range(load_i64(chunks, 3 * chunk + 2)):
                p = unless_edited(load_f32(target, i), weight, i, weight_kind) * keep
                g = load(gradient, i, gradient_kind) * factor
                g = limit if g > limit else g
                g = -limit if g < -limit else g
                # Not `g + 0 * p`: a weight may be a mask's infinity.
                g = g + l2 * p if l2 != 0 else g
                s0 = load_f32(state0, i) if has0 else g
                s1 = load_f32(state1, i) if has1 else g
                s2 = load_f32(state2, i) if has2 else g
                p, s0, s1, s2 = rule_update(p, g, s0, s1, s2, c0, c1, c2, c3, c4, c5)
                if has0:
                    store_f32(state0, i, s0)
                if has1:
                    store_f32(state1, i, s1)
                if has2:
                    store_f32(state2, i, s2)
                store_f32(target, i, p)
                store_rounded(weight, i, p, weight_kind)

    update = _update_of(formula)
    rule = {"rule_coefficients": _coefficients_of(formula.rule), "rule_update": update}
    name = [update.__name__, gradient_kind, weight_kind, master_bits, *variant.state_kinds]
    return compile_kernel(with_globals(apply, rule | {"update_compact": compact_update(variant)}), name)
