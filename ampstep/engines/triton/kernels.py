# mypy: allow-untyped-decorators
"""The GPU kernels. They reach tensors through tables of 64-bit addresses, one program for each chunk of a tensor.

Every sum is taken in a fixed order, and the update is strict IEEE arithmetic, so a run repeats bit for bit. Three
habits keep the interpreter and the hardware in agreement: bf16 is converted with integer operations, since the
interpreter truncates; real numbers come in fp64 tables, since a float argument is fp32; and loops are `while` loops,
since older interpreters cannot give `range` a tensor under a newer numpy.
"""

import triton
import triton.language as tl

from ampstep.engines import base, options, plan
from ampstep.engines.base import Merge
from ampstep.engines.rules.base import MAX_COEFFICIENTS
from ampstep.engines.triton.memory import (
    BLOCK,
    FP16,
    FP32,
    NONE,
    load,
    load_master,
    load_state,
    random_bits,
    round_to,
    store,
    store_master,
    store_state,
)

# A kernel can read only those globals that are `constexpr`.
COPY, ADD = map(tl.constexpr, (int(Merge.COPY), int(Merge.ADD)))
GRAD, TARGET, WEIGHT, STEP, STATE = map(tl.constexpr, (plan.GRAD, plan.TARGET, plan.WEIGHT, plan.STEP, plan.STATE))
GROUP, DECAYS, FRESH, KEY, SCALES = map(tl.constexpr, (plan.GROUP, plan.DECAYS, plan.FRESH, plan.KEY, plan.SCALES))
FACTOR, LIMIT, KEEP, L2 = map(tl.constexpr, (options.FACTOR, options.LIMIT, options.KEEP, options.L2))
OWN, OPTION_COLUMNS = map(tl.constexpr, (options.OWN, options.OPTION_COLUMNS))

# `decide` writes a row of fp32 numbers per tensor: the columns of the options up to OWN, the rule's coefficients from
# there on, and then these.
SECOND_FACTOR, GO, ROW_LENGTH = (tl.constexpr(options.OWN + MAX_COEFFICIENTS + index) for index in range(3))

# Fields of the `check` argument of `decide`.
UNSCALE, MAX_NORM, NORM_EPSILON, PER_GROUP, MEASURED, FIRST = map(tl.constexpr, range(6))

LANES = tl.constexpr(128)
"""Tensors, or partial sums, per turn of a loop."""
TINY_FACTOR = tl.constexpr(base.TINY_FACTOR)


@triton.jit(do_not_specialize=["chunks", "addresses", "partials"])
def measure(
    chunks: tl.tensor, addresses: tl.tensor, partials: tl.tensor, KIND: tl.constexpr, PEAKS: tl.constexpr
) -> None:
    """A row of `partials` receives the sum of squares and the largest magnitude of each chunk."""
    chunk = tl.program_id(0).to(tl.int64)
    gradient = tl.load(addresses + tl.load(chunks + 3 * chunk))
    first = tl.load(chunks + 3 * chunk + 1)
    end = first + tl.load(chunks + 3 * chunk + 2)
    # Lane by lane, and added up only at the end, so that the sum is the same whichever loop a block went through.
    squares = tl.full([BLOCK], 0, tl.float32)
    peaks = tl.full([BLOCK], 0, tl.float32)
    while ((gradient & 15) == 0) & (first + BLOCK <= end):
        values = load(gradient, first, end - first, KIND, True)
        squares += values * values
        if PEAKS:
            peaks = tl.where(tl.abs(values) > peaks, tl.abs(values), peaks)
        first += BLOCK
    while first < end:
        values = load(gradient, first, end - first, KIND, False)
        squares += values * values
        if PEAKS:
            peaks = tl.where(tl.abs(values) > peaks, tl.abs(values), peaks)
        first += BLOCK
    tl.store(partials + 2 * chunk, tl.sum(squares, 0).to(tl.float64))
    if PEAKS:
        tl.store(partials + 2 * chunk + 1, tl.max(peaks, 0).to(tl.float64))


@triton.jit(do_not_specialize=["spans", "partials", "results"])
def total(spans: tl.tensor, partials: tl.tensor, results: tl.tensor, PEAKS: tl.constexpr) -> None:
    """One program per tensor combines the rows of `partials` that its row of `spans` names."""
    tensor = tl.program_id(0)
    first = tl.load(spans + 2 * tensor)
    end = tl.load(spans + 2 * tensor + 1)
    squares = tl.full([LANES], 0, tl.float64)
    peaks = tl.full([LANES], 0, tl.float64)
    while first < end:
        rows = first + tl.arange(0, LANES)
        squares += tl.load(partials + 2 * rows, mask=rows < end, other=0)
        if PEAKS:
            peaks = tl.maximum(peaks, tl.load(partials + 2 * rows + 1, mask=rows < end, other=0))
        first += LANES
    tl.store(results + tensor, tl.sum(squares, 0))
    if PEAKS:
        tl.store(results + tl.num_programs(0) + tensor, tl.max(peaks, 0))


@triton.jit(do_not_specialize=["chunks", "table", "tensors"])
def merge(chunks: tl.tensor, table: tl.tensor, tensors: tl.tensor, HOW: tl.constexpr, KIND: tl.constexpr) -> None:
    """`table` has a row of fp32 addresses, then one of 16-bit addresses."""
    chunk = tl.program_id(0).to(tl.int64)
    column = table + tl.load(chunks + 3 * chunk)
    wide = tl.load(column)
    narrow = tl.load(column + tensors)
    first = tl.load(chunks + 3 * chunk + 1)
    end = first + tl.load(chunks + 3 * chunk + 2)
    while (((wide | narrow) & 15) == 0) & (first + BLOCK <= end):
        _merge_block(wide, narrow, first, end - first, HOW, KIND, True)
        first += BLOCK
    while first < end:
        _merge_block(wide, narrow, first, end - first, HOW, KIND, False)
        first += BLOCK


@triton.jit
def _merge_block(
    wide: tl.tensor,
    narrow: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    HOW: tl.constexpr,
    KIND: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    values = load(narrow, first, count, KIND, WHOLE)
    if HOW != COPY:
        old = load(wide, first, count, FP32, WHOLE)
        if HOW == ADD:
            values += old
        else:
            _, rounded = round_to(old, KIND)
            values = tl.where(rounded == values, old, values)
    store(wide, first, count, values, WHOLE)


@triton.jit
def _check(
    table: tl.tensor, tensors: tl.tensor, check: tl.tensor, squares: tl.tensor, loss: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Whether all is finite, and this program's group's clip factor.

    There are MEASURED `squares`, for the tensors of all optimizers. Those of `table` begin at FIRST.
    """
    measured = tl.load(check + MEASURED).to(tl.int32)
    first = tl.load(check + FIRST).to(tl.int32)
    everything = tl.full([LANES], 0, tl.float64)
    members = tl.full([LANES], 0, tl.float64)
    seen = tl.full([], 0, tl.int32)
    while seen < measured:
        others = seen + tl.arange(0, LANES)
        values = tl.load(squares + others, mask=others < measured, other=0)
        everything += values
        column = others - first
        owners = tl.load(table + GROUP * tensors + column, mask=(column >= 0) & (column < tensors), other=-1)
        members += tl.where(owners == tl.program_id(0), values, 0)
        seen += LANES
    overall = tl.sum(everything, 0)
    norm = tl.sqrt(tl.where(tl.load(check + PER_GROUP) != 0, tl.sum(members, 0), overall))
    clip = tl.load(check + MAX_NORM) / (norm * tl.load(check + UNSCALE) + tl.load(check + NORM_EPSILON))
    return tl.abs(overall + tl.load(loss)) < float("inf"), tl.where((clip < 1) & (norm > 0), clip, 1)


@triton.jit(do_not_specialize=["table", "tensors", "groups", "counts", "check", "squares", "loss", "rows"])
def decide(
    table: tl.tensor,
    tensors: tl.tensor,
    groups: tl.tensor,
    counts: tl.tensor,
    check: tl.tensor,
    squares: tl.tensor,
    loss: tl.tensor,
    rows: tl.tensor,
    COEFFICIENTS: tl.constexpr,
    CHECKS: tl.constexpr,
) -> None:
    """One program per group, of one warp, writes the `rows` of its tensors and counts their steps.

    `groups` is the `option_table`. `table` is `Plan.table`, but with no address for a step count that lives on the
    host; `counts` has the values of those, and -1 for a rule that keeps none. With `CHECKS`, the `squares` give the
    clip factor, and if one of them or the `loss` is not finite then GO is 0 and no step is counted.
    """
    group = tl.program_id(0)
    options = groups + OPTION_COLUMNS * group
    factor = tl.load(options + FACTOR)
    go = tl.full([], 1, tl.int1)
    if CHECKS:
        go, clip = _check(table, tensors, check, squares, loss)
        factor *= clip
    second_factor = tl.where((tl.abs(factor) < TINY_FACTOR) & (factor != 0), tl.sqrt(tl.abs(factor)), 1)
    own = options + OWN

    first = tl.full([], 0, tl.int32)
    while first < tensors:
        index = first + tl.arange(0, LANES)
        mine = tl.load(table + GROUP * tensors + index, mask=index < tensors, other=-1) == group
        address = tl.load(table + STEP * tensors + index, mask=mine, other=0)
        counter = address.to(tl.pointer_type(tl.float32))
        on_host = tl.load(counts + index, mask=mine, other=-1).to(tl.float32)
        count = tl.where(address != 0, tl.load(counter, mask=address != 0, other=0), on_host) + 1
        tl.debug_barrier()  # The compiler may have several threads load a count that one of them stores.
        tl.store(counter, count, mask=tl.where(go, address, 0) != 0)
        decays = tl.load(table + DECAYS * tensors + index, mask=mine, other=0) != 0
        fresh = tl.load(table + FRESH * tensors + index, mask=mine, other=0).to(tl.float32)
        step = tl.where(count > 0, count, 2 - fresh).to(tl.float64)
        c0, c1, c2, c3, c4, c5 = COEFFICIENTS(step, tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3))

        row = rows + ROW_LENGTH * index
        tl.store(row + GO, go.to(tl.float32), mask=mine)
        tl.store(row + FACTOR, factor / second_factor, mask=mine)
        tl.store(row + SECOND_FACTOR, second_factor, mask=mine)
        tl.store(row + LIMIT, tl.load(options + LIMIT), mask=mine)
        tl.store(row + KEEP, tl.where(decays, tl.load(options + KEEP), 1), mask=mine)
        tl.store(row + L2, tl.load(options + L2), mask=mine)
        tl.store(row + OWN, c0, mask=mine)
        tl.store(row + OWN + 1, c1, mask=mine)
        tl.store(row + OWN + 2, c2, mask=mine)
        tl.store(row + OWN + 3, c3, mask=mine)
        tl.store(row + OWN + 4, c4, mask=mine)
        tl.store(row + OWN + 5, c5, mask=mine)
        first += LANES


@triton.jit(do_not_specialize=["chunks", "table", "tensors", "rows"])
def apply(
    chunks: tl.tensor,
    table: tl.tensor,
    tensors: tl.tensor,
    rows: tl.tensor,
    UPDATE: tl.constexpr,
    KIND0: tl.constexpr,
    KIND1: tl.constexpr,
    KIND2: tl.constexpr,
    GRADIENT_KIND: tl.constexpr,
    WEIGHT_KIND: tl.constexpr,
    MASTER_BITS: tl.constexpr,
) -> None:
    """The update of one chunk. It touches no tensor unless `decide` said GO."""
    chunk = tl.program_id(0).to(tl.int64)
    tensor = tl.load(chunks + 3 * chunk)
    row = rows + ROW_LENGTH * tensor
    first = tl.load(chunks + 3 * chunk + 1)
    end = first + tl.where(tl.load(row + GO) != 0, tl.load(chunks + 3 * chunk + 2), 0)
    gradient = tl.load(table + GRAD * tensors + tensor)
    target = tl.load(table + TARGET * tensors + tensor)
    weight = tl.load(table + WEIGHT * tensors + tensor)
    state0 = tl.load(table + STATE * tensors + tensor)
    state1 = tl.load(table + (STATE + 1) * tensors + tensor)
    state2 = tl.load(table + (STATE + 2) * tensors + tensor)
    scales0 = tl.load(table + SCALES * tensors + tensor)
    scales1 = tl.load(table + (SCALES + 1) * tensors + tensor)
    scales2 = tl.load(table + (SCALES + 2) * tensors + tensor)
    key = tl.load(table + KEY * tensors + tensor).to(tl.int32)
    aligned = ((gradient | target | weight | state0 | state1 | state2) & 15) == 0
    factor = tl.load(row + FACTOR)
    second_factor = tl.load(row + SECOND_FACTOR)
    limit = tl.load(row + LIMIT)
    keep = tl.load(row + KEEP)
    l2 = tl.load(row + L2)
    own = row + OWN
    c0, c1, c2 = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    c3, c4, c5 = tl.load(own + 3), tl.load(own + 4), tl.load(own + 5)

    # Unrolled into two loops: one over full and aligned blocks, with vector loads, and one over what is left.
    for part in tl.static_range(2):
        while (aligned & (first + BLOCK <= end)) if part == 0 else (first < end):
            count = end - first
            # All loads come before the first store, which the compiler would not move them past.
            g = load(gradient, first, count, GRADIENT_KIND, part == 0)
            s0 = load_state(state0, scales0, first, count, KIND0, part == 0) if KIND0 != NONE else g
            s1 = load_state(state1, scales1, first, count, KIND1, part == 0) if KIND1 != NONE else g
            s2 = load_state(state2, scales2, first, count, KIND2, part == 0) if KIND2 != NONE else g
            if MASTER_BITS > 0:
                p = load_master(weight, target, first, count, MASTER_BITS, part == 0)
            else:
                p = load(target, first, count, FP32, part == 0)
                if WEIGHT_KIND >= FP16:
                    seen = load(weight, first, count, WEIGHT_KIND, part == 0)
                    _, rounded = round_to(p, WEIGHT_KIND)
                    p = tl.where(rounded == seen, p, seen)

            p *= keep
            g = g * factor * second_factor
            g = tl.where(g > limit, limit, tl.where(g < -limit, -limit, g))
            g = tl.where(l2 != 0, g + l2 * p, g)  # Not `g + 0 * p`: a weight may be a mask's infinity.
            p, s0, s1, s2 = UPDATE(p, g, s0, s1, s2, c0, c1, c2, c3, c4, c5)
            noise = random_bits(key, first.to(tl.int32) + tl.arange(0, BLOCK))
            store_state(state0, scales0, first, count, s0, noise, KIND0, part == 0)
            store_state(state1, scales1, first, count, s1, noise, KIND1, part == 0)
            store_state(state2, scales2, first, count, s2, noise, KIND2, part == 0)
            if MASTER_BITS > 0:
                store_master(weight, target, first, count, p, noise, MASTER_BITS, part == 0)
            else:
                store(target, first, count, p, part == 0)
                if WEIGHT_KIND >= FP16:
                    narrow, _ = round_to(p, WEIGHT_KIND)
                    store(weight, first, count, narrow, part == 0)
            first += BLOCK
