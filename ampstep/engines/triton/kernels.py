# mypy: allow-untyped-decorators
"""The GPU kernels. They reach tensors through tables of 64-bit addresses, one program for each chunk of a tensor.

A kernel's `for part` unrolls into two loops: one over whole and aligned blocks, and one over what is left.

Every sum is taken in a fixed order, and the update is strict IEEE arithmetic, so a run repeats bit for bit. Three
habits keep the interpreter and the hardware in agreement: bf16 is converted with integer operations, since the
interpreter truncates; real numbers come in fp64 tables, since a float argument is fp32; and loops are `while` loops,
since older interpreters cannot give `range` a tensor under a newer numpy.
"""

import triton
import triton.language as tl

from ampstep.engines import base, options, plan
from ampstep.engines.rules.base import MAX_COEFFICIENTS
from ampstep.engines.triton.memory import (
    BLOCK,
    FP16,
    FP32,
    MAGNITUDE,
    NONE,
    PAIRED,
    PER_SCALE,
    TAIL,
    address_of,
    end_of_whole_blocks,
    load,
    load_gradient,
    load_master,
    load_pair,
    load_state,
    random_bits,
    round_to,
    settled,
    store,
    store_master,
    store_pair,
    store_state,
    store_sum,
    units_of,
)
from ampstep.tensors.merging import Merge

# A kernel can read only those globals that are `constexpr`.
COPY, ADD = map(tl.constexpr, (int(Merge.COPY), int(Merge.ADD)))
GRAD, TARGET, WEIGHT, STEP, STATE = map(tl.constexpr, (plan.GRAD, plan.TARGET, plan.WEIGHT, plan.STEP, plan.STATE))
GROUP, DECAYS, FRESH, KEY, SCALES = map(tl.constexpr, (plan.GROUP, plan.DECAYS, plan.FRESH, plan.KEY, plan.SCALES))
FACTOR, LIMIT, KEEP, L2 = map(tl.constexpr, (options.FACTOR, options.LIMIT, options.KEEP, options.L2))
OWN, OPTION_COLUMNS = map(tl.constexpr, (options.OWN, options.OPTION_COLUMNS))

# `decide` writes a row of fp32 numbers per tensor: the columns of the options up to OWN, the rule's coefficients from
# there on, and then these.
SECOND_FACTOR, GO, ROW_LENGTH = (tl.constexpr(options.OWN + MAX_COEFFICIENTS + index) for index in range(3))

# These are the fields of the `check` argument of `decide`. From SCALE_OF on there is one for each group.
JUDGE, UNSCALE, MAX_NORM, NORM_EPSILON, PER_GROUP, MEASURED, FIRST, SCALE_OF = map(tl.constexpr, range(8))
# These are the values of JUDGE, which says who works out the clip factor and the skip.
BY_HOST, BY_KERNEL, BY_TORCH = map(tl.constexpr, range(3))

LANES = tl.constexpr(128)
"""The number of tensors, or of partial sums, that a loop takes per turn."""
TINY_FACTOR = tl.constexpr(base.TINY_FACTOR)


@triton.jit
def _own_chunk(chunks: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row of `chunks`: the index of its tensor, its first element, and its number of elements."""
    row = chunks + 3 * tl.program_id(0).to(tl.int64)
    return tl.load(row), tl.load(row + 1), tl.load(row + 2).to(tl.int32)


@triton.jit(do_not_specialize=["chunks", "addresses", "partials"])
def measure(
    chunks: tl.tensor, addresses: tl.tensor, partials: tl.tensor, KIND: tl.constexpr, PEAKS: tl.constexpr
) -> None:
    """Writes the sum of squares and the largest magnitude of each chunk to its row of `partials`."""
    tensor, first, end = _own_chunk(chunks)
    gradient, units = address_of(addresses + tensor, first, KIND), units_of(addresses + tensor, first)
    whole_end = end_of_whole_blocks(gradient, end)
    # Each lane keeps its own sum until the end, so that the total is the same whichever loop a block went through.
    squares = tl.full([BLOCK], 0, tl.float32)
    peaks = tl.full([BLOCK], 0, tl.int32)  # The bits of magnitudes are in the order of their values.
    at = tl.full([], 0, tl.int32)
    for part in tl.static_range(2):
        while at < (whole_end if part == 0 else end):
            values = load_gradient(gradient, units, at, tl.arange(0, BLOCK), end, KIND, part == 0, BLOCK)
            squares += values * values
            if PEAKS:
                peaks = tl.maximum(peaks, values.to(tl.int32, bitcast=True) & MAGNITUDE)
            at += BLOCK
    chunk = tl.program_id(0).to(tl.int64)
    tl.store(partials + 2 * chunk, tl.sum(squares, 0).to(tl.float64))
    if PEAKS:
        tl.store(partials + 2 * chunk + 1, tl.max(peaks, 0).to(tl.float32, bitcast=True).to(tl.float64))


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
    """Merges 16-bit tensors into fp32 ones. `table` has a row of fp32 addresses, then one of 16-bit addresses."""
    tensor, first, end = _own_chunk(chunks)
    wide = address_of(table + tensor, first, FP32)
    narrow, units = address_of(table + tensors + tensor, first, KIND), units_of(table + tensors + tensor, first)
    whole_end = end_of_whole_blocks(wide | narrow, end)
    lanes = tl.arange(0, BLOCK)
    at = tl.full([], 0, tl.int32)
    for part in tl.static_range(2):
        while at < (whole_end if part == 0 else end):
            values = load_gradient(narrow, units, at, lanes, end, KIND, part == 0, BLOCK)
            if HOW != COPY:
                old = load(wide, at, lanes, end, FP32, part == 0)
                if HOW == ADD:
                    values += old
                else:
                    _, rounded = round_to(old, KIND)
                    values = tl.where(rounded == values, old, values)
            store(wide, at, lanes, end, values, part == 0)
            at += BLOCK


@triton.jit(do_not_specialize=["chunks", "table", "tensors"])
def add(
    chunks: tl.tensor,
    table: tl.tensor,
    tensors: tl.tensor,
    SUM_KIND: tl.constexpr,
    GRADIENT_KIND: tl.constexpr,
    IS_FIRST: tl.constexpr,
) -> None:
    """Adds gradients to compact sums. `table` is `Addition.table`."""
    tensor, first, end = _own_chunk(chunks)
    column = table + tensor
    total, units = address_of(column, first, SUM_KIND), units_of(column, first)
    gradient = total if GRADIENT_KIND == NONE else address_of(column + tensors, first, GRADIENT_KIND)
    key = tl.load(column + 2 * tensors).to(tl.int32)
    factor = tl.load(column + 3 * tensors).to(tl.int32).to(tl.float32, bitcast=True)
    whole_end = end_of_whole_blocks(total | gradient, end)
    lanes = tl.arange(0, BLOCK)
    at = tl.full([], 0, tl.int32)
    for part in tl.static_range(2):
        while at < (whole_end if part == 0 else end):
            if IS_FIRST:
                values = load(gradient, at, lanes, end, GRADIENT_KIND, part == 0)
            else:
                values = load_gradient(total, units, at, lanes, end, SUM_KIND, part == 0, BLOCK) * factor
                if GRADIENT_KIND != NONE:
                    values += load(gradient, at, lanes, end, GRADIENT_KIND, part == 0)
            noise = random_bits(key, first.to(tl.int32) + at + lanes)
            store_sum(total, units, at, lanes, end, values, noise, SUM_KIND, part == 0)
            at += BLOCK


@triton.jit(do_not_specialize=["chunks", "table", "tensors"])
def convert(
    chunks: tl.tensor,
    table: tl.tensor,
    tensors: tl.tensor,
    KIND: tl.constexpr,
    MASTER_BITS: tl.constexpr,
    NARROWS: tl.constexpr,
) -> None:
    """Widens or narrows compact masters or moments. `table` is `Conversion.table`."""
    tensor, first, end = _own_chunk(chunks)
    column = table + tensor
    stored, wide = address_of(column, first, KIND), address_of(column + 2 * tensors, first, FP32)
    extra = tl.load(column + tensors) + (first * (MASTER_BITS // 8 - 2) if MASTER_BITS > 0 else first // PER_SCALE * 2)
    key = tl.load(column + 3 * tensors).to(tl.int32)
    whole_end = end_of_whole_blocks(stored | wide | extra if MASTER_BITS > 0 else stored | wide, end)
    at = tl.full([], 0, tl.int32)
    for part in tl.static_range(2):
        while at < (whole_end if part == 0 else end):
            lanes = tl.arange(0, BLOCK if part == 0 else TAIL)
            if NARROWS:
                values = load(wide, at, lanes, end, FP32, part == 0)
                values = tl.where(values == values, values, float("nan"))
                noise = random_bits(key, first.to(tl.int32) + at + lanes)
                if MASTER_BITS > 0:
                    store_master(stored, extra, at, lanes, end, values, noise, MASTER_BITS, part == 0)
                else:
                    store_state(stored, extra, at, lanes, end, values, noise, KIND, part == 0)
            else:
                if MASTER_BITS > 0:
                    values = load_master(stored, extra, at, lanes, end, MASTER_BITS, part == 0)
                else:
                    values = load_state(stored, extra, at, lanes, end, KIND, part == 0)
                store(wide, at, lanes, end, values, part == 0)
            at += BLOCK if part == 0 else TAIL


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


@triton.jit(do_not_specialize=["table", "tensors", "groups", "counts", "check", "numbers", "verdict", "rows"])
def decide(
    table: tl.tensor,
    tensors: tl.tensor,
    groups: tl.tensor,
    counts: tl.tensor,
    check: tl.tensor,
    numbers: tl.tensor,
    verdict: tl.tensor,
    rows: tl.tensor,
    COEFFICIENTS: tl.constexpr,
) -> None:
    """One program per group, of one warp, writes the `rows` of its tensors and counts their steps.

    `groups` is the `option_table`. `table` is `Plan.table`, but with no address for a step count that lives on the
    host; `counts` has the values of those, and -1 for a rule that keeps none.

    If JUDGE is BY_HOST, the options hold the final factor. If it is BY_KERNEL, `numbers` are the sums of squares and
    `verdict` is the loss, and all must be finite. If it is BY_TORCH, they are a `DeviceDecision`'s scales and its
    `found_inf`, which must be 0. If the update is declined, GO is 0 and no step is counted.
    """
    group = tl.program_id(0)
    options = groups + OPTION_COLUMNS * group
    factor = tl.load(options + FACTOR)
    go = tl.full([], 1, tl.int1)
    judge = tl.load(check + JUDGE)
    if judge == BY_KERNEL:
        go, clip = _check(table, tensors, check, numbers, verdict)
        factor *= clip
    if judge == BY_TORCH:
        go = tl.load(verdict) == 0
        # The scale unscales too, so of the options' factor only the sign is left.
        factor = factor / tl.load(check + UNSCALE) / tl.load(numbers + tl.load(check + SCALE_OF + group).to(tl.int32))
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
        o0, o1, o2, o3 = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
        c0, c1, c2, c3, c4, c5, c6, c7 = COEFFICIENTS(step, o0, o1, o2, o3)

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
        tl.store(row + OWN + 6, c6, mask=mine)
        tl.store(row + OWN + 7, c7, mask=mine)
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
    tensor, first, end = _own_chunk(chunks)
    row, column = rows + ROW_LENGTH * tensor, table + tensor
    end = tl.where(tl.load(row + GO) != 0, end, 0)
    gradient = address_of(column + GRAD * tensors, first, GRADIENT_KIND)
    units = units_of(column + GRAD * tensors, first)
    target = tl.load(column + TARGET * tensors) + first * (MASTER_BITS // 8 - 2 if MASTER_BITS > 0 else 4)
    weight = tl.load(column + WEIGHT * tensors) + first * 2
    state0 = address_of(column + STATE * tensors, first, KIND0)
    state1 = address_of(column + (STATE + 1) * tensors, first, KIND1)
    state2 = address_of(column + (STATE + 2) * tensors, first, KIND2)
    scales0 = tl.load(column + SCALES * tensors) + first // PER_SCALE * 2
    scales1 = tl.load(column + (SCALES + 1) * tensors) + first // PER_SCALE * 2
    scales2 = tl.load(column + (SCALES + 2) * tensors) + first // PER_SCALE * 2
    key = tl.load(column + KEY * tensors).to(tl.int32)
    whole_end = end_of_whole_blocks(gradient | target | weight | state0 | state1 | state2, end)
    factor = tl.load(row + FACTOR)
    second_factor = tl.load(row + SECOND_FACTOR)
    limit = tl.load(row + LIMIT)
    keep = tl.load(row + KEEP)
    l2 = tl.load(row + L2)
    own = row + OWN
    c0, c1, c2, c3 = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    c4, c5, c6, c7 = tl.load(own + 4), tl.load(own + 5), tl.load(own + 6), tl.load(own + 7)

    at = tl.full([], 0, tl.int32)
    for part in tl.static_range(2):
        while at < (whole_end if part == 0 else end):
            lanes = tl.arange(0, BLOCK if part == 0 else TAIL)
            # All loads come before the first store, which the compiler would not move them past.
            g = load_gradient(gradient, units, at, lanes, end, GRADIENT_KIND, part == 0, BLOCK if part == 0 else TAIL)
            if KIND0 == PAIRED:
                s0, s1 = load_pair(state0, scales0, at, lanes, end, part == 0)
            else:
                s0 = load_state(state0, scales0, at, lanes, end, KIND0, part == 0) if KIND0 != NONE else g
                s1 = load_state(state1, scales1, at, lanes, end, KIND1, part == 0) if KIND1 != NONE else g
            s2 = load_state(state2, scales2, at, lanes, end, KIND2, part == 0) if KIND2 != NONE else g
            if MASTER_BITS > 0:
                p = load_master(weight, target, at, lanes, end, MASTER_BITS, part == 0)
            else:
                p = load(target, at, lanes, end, FP32, part == 0)
                if WEIGHT_KIND >= FP16:
                    seen = load(weight, at, lanes, end, WEIGHT_KIND, part == 0)
                    _, rounded = round_to(p, WEIGHT_KIND)
                    p = tl.where(rounded == seen, p, seen)

            p *= keep
            # `minimum` and `maximum` would turn a NaN into a number, but no update is run on a NaN.
            g = tl.minimum(tl.maximum(g * factor * second_factor, -limit), limit)
            g = tl.where(l2 != 0, g + l2 * p, g)  # `0 * p` would be NaN for a mask's infinity.
            moved, s0, s1, s2 = UPDATE(p, g, s0, s1, s2, c0, c1, c2, c3, c4, c5, c6, c7)
            noise = random_bits(key, first.to(tl.int32) + at + lanes)
            if KIND0 == PAIRED:
                stored = store_pair(state0, scales0, at, lanes, end, s0, s1, noise, part == 0)
                p = settled(p, s0, stored, s1, c3, c4, c5, c6, c7, 0)
            else:
                p = moved
                store_state(state0, scales0, at, lanes, end, s0, noise, KIND0, part == 0)
                store_state(state1, scales1, at, lanes, end, s1, noise, KIND1, part == 0)
                store_state(state2, scales2, at, lanes, end, s2, noise, KIND2, part == 0)
            if MASTER_BITS > 0:
                store_master(weight, target, at, lanes, end, p, noise, MASTER_BITS, part == 0)
            else:
                store(target, at, lanes, end, p, part == 0)
                if WEIGHT_KIND >= FP16:
                    narrow, _ = round_to(p, WEIGHT_KIND)
                    store(weight, at, lanes, end, narrow, part == 0)
            at += BLOCK if part == 0 else TAIL
