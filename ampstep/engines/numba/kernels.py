"""The CPU kernels. Each is a C function of one argument, the address of a task, that any number of threads run at once.

Threads claim chunks from a shared counter. What a chunk computes never depends on who runs it, so neither does the
result. All of it is strict IEEE arithmetic.
"""

import inspect
from functools import cache
from typing import Any

from numpy import float32, float64

from ampstep.engines.numba.compilation import RULE_COMPILER, compile_kernel
from ampstep.engines.numba.conversion_loops import conversion_loop
from ampstep.engines.numba.inner_loops import merge_loop, update_loop
from ampstep.engines.numba.memory import (
    claim,
    from_bits,
    load_f32,
    load_f64,
    load_i64,
    store_f32,
    store_f64,
)
from ampstep.engines.numba.sum_loops import add_loop, measure_loop
from ampstep.engines.options import FACTOR, KEEP, L2, LIMIT, OPTION_COLUMNS, OWN
from ampstep.engines.plan import DECAYS, FRESH, GROUP, STEP, Variant
from ampstep.engines.rules.binding import source_stamp
from ampstep.storage.conversions import ConversionVariant
from ampstep.storage.sums import SumVariant
from ampstep.tensors.elementwise import with_globals
from ampstep.tensors.merging import Merge

# These are a task's int64 fields. CHUNKS points to rows as from `chunks_of`, and TABLE to addresses, with one column
# for each of TENSORS.
NEXT, COUNT, CHUNKS, TABLE, TENSORS, DATA = range(6)
TASK_FIELDS = 6

# Squares are summed in fp32 over this many elements, and those sums in fp64.
_BLOCK = 4096

# `with_globals` replaces these for each kernel. In a closure, they would keep numba from finding it in its cache.
rule_coefficients: Any = None
inner_loop: Any = None
_coefficients_of = cache(RULE_COMPILER.coefficients)


@cache
def measure_kernel(kind: int, peaks: bool) -> Any:
    """The kernel that writes the sum of squares and the largest magnitude of each chunk to DATA."""

    def measure(task: int) -> None:
        chunks, table, results = load_i64(task, CHUNKS), load_i64(task, TABLE), load_i64(task, DATA)
        while True:
            chunk = claim(task)
            if chunk >= load_i64(task, COUNT):
                return
            gradient = load_i64(table, load_i64(chunks, 3 * chunk))
            start = load_i64(chunks, 3 * chunk + 1)
            end = start + load_i64(chunks, 3 * chunk + 2)
            total, peak = 0.0, float32(0)
            while start < end:
                partial, largest = inner_loop(gradient, start, min(_BLOCK, end - start))
                total, peak, start = total + partial, max(peak, from_bits(largest)), start + _BLOCK
            store_f64(results, 2 * chunk, total)
            store_f64(results, 2 * chunk + 1, peak)

    return compile_kernel(with_globals(measure, {"inner_loop": measure_loop(kind, peaks)}), [kind, int(peaks)])


@cache
def add_kernel(variant: SumVariant) -> Any:
    """The kernel that adds gradients to compact sums. TABLE is `Addition.table`."""
    return _four_row_kernel(add_loop(variant), ["add", *map(int, variant)])


@cache
def convert_kernel(variant: ConversionVariant) -> Any:
    """The kernel that widens or narrows compact masters or moments. TABLE is `Conversion.table`."""
    return _four_row_kernel(conversion_loop(variant), ["convert", *map(int, variant)])


def _four_row_kernel(loop: Any, name: list[object]) -> Any:
    """A kernel that calls `loop` with the four entries of a tensor's column, and a chunk's first element and count."""

    def columns(task: int) -> None:
        chunks, tensors = load_i64(task, CHUNKS), load_i64(task, TENSORS)
        while True:
            chunk = claim(task)
            if chunk >= load_i64(task, COUNT):
                return
            column = load_i64(task, TABLE) + 8 * load_i64(chunks, 3 * chunk)
            row0, row1 = load_i64(column, 0), load_i64(column, tensors)
            row2, row3 = load_i64(column, 2 * tensors), load_i64(column, 3 * tensors)
            inner_loop(row0, row1, row2, row3, load_i64(chunks, 3 * chunk + 1), load_i64(chunks, 3 * chunk + 2))

    return compile_kernel(with_globals(columns, {"inner_loop": loop}), name)


@cache
def merge_kernel(how: Merge, kind: int) -> Any:
    """The kernel that merges 16-bit tensors into fp32 ones. TABLE has a row of fp32 addresses, then one of 16-bit."""
    return _four_row_kernel(merge_loop(how, kind), ["merge", int(how), kind])


@cache
def count_kernel() -> Any:
    """The kernel that adds 1 to each step count. It runs on one thread, before the update."""

    def count(task: int) -> None:
        table, tensors = load_i64(task, TABLE), load_i64(task, TENSORS)
        for tensor in range(tensors):
            step = load_i64(table, STEP * tensors + tensor)
            if step != 0:
                store_f32(step, 0, load_f32(step, 0) + float32(1))

    return compile_kernel(count, [])


@cache
def apply_kernel(variant: Variant) -> Any:
    """The kernel that updates weights and state. TABLE is `Plan.table`, and DATA is the `option_table`."""
    formula, gradient_kind, weight_kind, master_bits, _ = variant
    counts_steps = formula.rule.counts_steps

    def apply(task: int) -> None:
        chunks, tensors = load_i64(task, CHUNKS), load_i64(task, TENSORS)
        while True:
            chunk = claim(task)
            if chunk >= load_i64(task, COUNT):
                return
            column = load_i64(task, TABLE) + 8 * load_i64(chunks, 3 * chunk)
            options = load_i64(task, DATA) + 8 * OPTION_COLUMNS * load_i64(column, GROUP * tensors)
            factor, limit = float32(load_f64(options, FACTOR)), float32(load_f64(options, LIMIT))
            keep = float32(load_f64(options, KEEP) if load_i64(column, DECAYS * tensors) else 1.0)
            l2, own = float32(load_f64(options, L2)), options + 8 * OWN
            if counts_steps:
                step = float64(load_f32(load_i64(column, STEP * tensors), 0))
            else:
                step = float64(1 if load_i64(column, FRESH * tensors) else 2)
            c = rule_coefficients(step, load_f64(own, 0), load_f64(own, 1), load_f64(own, 2), load_f64(own, 3))
            c0, c1, c2, c3 = float32(c[0]), float32(c[1]), float32(c[2]), float32(c[3])
            c4, c5, c6, c7 = float32(c[4]), float32(c[5]), float32(c[6]), float32(c[7])

            numbers = factor, limit, keep, l2, c0, c1, c2, c3, c4, c5, c6, c7
            inner_loop(column, tensors, load_i64(chunks, 3 * chunk + 1), load_i64(chunks, 3 * chunk + 2), numbers)

    stamp = source_stamp([inspect.getfile(formula.rule.coefficients), inspect.getfile(formula.rule.update)])
    name = [formula.name, stamp, gradient_kind, weight_kind, master_bits, *variant.state_kinds]
    parts = {"rule_coefficients": _coefficients_of(formula.rule), "inner_loop": update_loop(variant)}
    return compile_kernel(with_globals(apply, parts), name)
