"""The CPU kernels. Each is a C function of one argument, the address of a task, that any number of threads run at once.

Threads claim chunks from a shared counter. What a chunk computes never depends on who runs it, so neither does the
result. Only the sums of squares may be reordered by the compiler; the update is strict IEEE arithmetic.
"""

import contextlib
import math
import sys
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numpy import float32, int32

from ampstep.engines import plan, rules, tables
from ampstep.engines.base import Merge
from ampstep.engines.numba import memory as numba_memory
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
from ampstep.engines.plan import DECAYS, FRESH, GRAD, GROUP, MOMENT1, MOMENT2, MOMENT3, STEP, TARGET, WEIGHT
from ampstep.engines.rules import (
    ADAM,
    AMSGRAD,
    BETA1,
    BETA2,
    EPS,
    FACTOR,
    KEEP,
    L2,
    LIMIT,
    LR,
    MOMENTUM,
    NESTEROV,
    OPTION_COLUMNS,
)

# Fields of a task, all int64. CHUNKS: rows as from `chunks_of`. TABLE: addresses, one column for each of TENSORS.
NEXT, COUNT, CHUNKS, TABLE, TENSORS, DATA = range(6)
TASK_FIELDS = 6

# Squares are summed in fp32 over this many elements, and those sums in fp64.
_BLOCK = 4096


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

    return _compile(measure, kind, int(peaks), fastmath={"reassoc", "contract"})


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

    return _compile(merge, int(how), kind)


@cache
def count_kernel() -> Any:
    """Adds 1 to each of Adam's step counts. It runs on one thread, before the update."""

    def count(task: int) -> None:
        table, tensors = load_i64(task, TABLE), load_i64(task, TENSORS)
        for tensor in range(tensors):
            step = load_i64(table, STEP * tensors + tensor)
            if step != 0:
                store_f32(step, 0, load_f32(step, 0) + float32(1))

    return _compile(count)


@cache
def apply_kernel(rule: int, gradient_kind: int, weight_kind: int) -> Any:
    """TABLE is `Plan.table`, and DATA is `rules.options`."""
    gradient_width = ITEM_BYTES[gradient_kind]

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
            first = load_i64(column, MOMENT1 * tensors) + 4 * start
            second = load_i64(column, MOMENT2 * tensors) + 4 * start
            third = load_i64(column, MOMENT3 * tensors) + 4 * start

            options = load_i64(task, DATA) + 8 * OPTION_COLUMNS * load_i64(column, GROUP * tensors)
            factor, limit = float32(load_f64(options, FACTOR)), float32(load_f64(options, LIMIT))
            keep = float32(load_f64(options, KEEP) if load_i64(column, DECAYS * tensors) else 1.0)
            l2, eps = float32(load_f64(options, L2)), float32(load_f64(options, EPS))
            lr, beta1, beta2 = load_f64(options, LR), load_f64(options, BETA1), load_f64(options, BETA2)
            nesterov = load_f64(options, NESTEROV) != 0
            correction = 1.0
            if rule >= ADAM:
                step = float(load_f32(load_i64(column, STEP * tensors), 0))
                lr /= 1 - beta1**step
                correction = 1 / math.sqrt(1 - beta2**step)
            elif load_i64(column, FRESH * tensors):
                beta2 = 0.0  # The first gradient enters the zeroed momentum buffer undamped.
            rate, unbias = float32(lr), float32(correction)
            old1, new1, old2, new2 = float32(beta1), float32(1 - beta1), float32(beta2), float32(1 - beta2)

            for i in range(load_i64(chunks, 3 * chunk + 2)):
                p = unless_edited(load_f32(target, i), weight, i, weight_kind) * keep
                g = load(gradient, i, gradient_kind) * factor
                g = limit if g > limit else g
                g = -limit if g < -limit else g
                # Not `g + 0 * p`: a weight may be a mask's infinity.
                g = g + l2 * p if l2 != 0 else g
                if rule >= ADAM:
                    m = load_f32(first, i)
                    m += (g - m) * new1
                    v = load_f32(second, i) * old2 + new2 * g * g
                    store_f32(first, i, m)
                    store_f32(second, i, v)
                    if rule == AMSGRAD:
                        highest = load_f32(third, i)
                        v = highest if highest > v else v
                        store_f32(third, i, v)
                    g = m / (float32(math.sqrt(v)) * unbias + eps)
                elif rule == MOMENTUM:
                    m = load_f32(first, i) * old1 + new2 * g
                    store_f32(first, i, m)
                    g = g + old1 * m if nesterov else m
                p -= rate * g
                store_f32(target, i, p)
                store_rounded(weight, i, p, weight_kind)

    return _compile(apply, rule, gradient_kind, weight_kind)


def _compile(function: Callable[[int], None], *variant: int, **options: Any) -> Any:
    # A name of its own gives each variant its own cache file; processes that share one can overwrite each other's.
    function.__qualname__ = "_".join([function.__name__, *map(str, variant), _source_stamp()])
    signature = numba.void(numba.int64)
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy", **options)(function)
    except Exception:  # No cache directory is writable, or a cache file is damaged. A real fault is raised again.
        with contextlib.suppress(Exception):
            numba.core.caching.FunctionCache(function).flush()
            return numba.cfunc(signature, cache=True, error_model="numpy", **options)(function)
        return numba.cfunc(signature, error_model="numpy", **options)(function)


@cache
def _source_stamp() -> str:
    """numba's cache log changes to this file only, and the kernels also bake in code and constants from these."""
    files = [Path(module.__file__ or "") for module in (tables, numba_memory, plan, rules, sys.modules[__name__])]
    return f"{zlib.crc32(b''.join(file.read_bytes() for file in files if file.is_file())):x}"
