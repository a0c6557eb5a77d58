"""The trial of `apply`, against the same rule and formats in plain torch on the CPU."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ampstep.engines import plan
from ampstep.engines.options import FACTOR, KEEP, L2, LIMIT, OWN
from ampstep.engines.plan import GRAD, SCALES, STATE, TARGET, WEIGHT, Variant
from ampstep.engines.rules.base import MAX_COEFFICIENTS
from ampstep.engines.triton import kernels, launches
from ampstep.engines.triton.trial.decision import coefficients_for
from ampstep.engines.triton.trial.scratch import CHUNK, Scratch, chunks_for, compare, doubles, in_format, uniform
from ampstep.storage import paired_moments, pairs
from ampstep.storage.keys import keys_for
from ampstep.storage.moments import DTYPES, PAIR, Moment, Moments
from ampstep.storage.packs import Pack
from ampstep.storage.split import LOW_DTYPES, SplitMasters
from ampstep.storage.sums import Sums
from ampstep.tensors.batches import Piece
from ampstep.tensors.tables import BF16, FP16, FP32, NONE, SIGNED8, UNSIGNED8
from ampstep.weights.saved_master import with_edits

# The largest relative spacing of each format, and of split masters by their bits.
_STEPS = {FP32: 0.0, FP16: 2.0**-10, BF16: 2.0**-7, SIGNED8: 2.0**-3, UNSIGNED8: 2.0**-3}
_MASTER_STEPS = {0: 0.0, 32: 0.0, 24: 2.0**-15, 16: 2.0**-7}

_Tensors = dict[int, Tensor]
"""The tensors of one parameter, by their rows in the plan's table."""


class _Case(NamedTuple):
    """One scratch parameter, and the numbers that it is updated with."""

    size: int
    misaligned: tuple[int, ...] = ()
    """The rows of the plan's table whose tensors start one element past an aligned address."""
    limit: float = math.inf
    l2: float = 0.0
    options: tuple[float, ...] = (0.25, 0.75, 0.875, 0.125)
    magnitude: float = 1.0
    """The magnitude of the true gradient and of the state."""
    is_spread: bool = False
    """Whether every seventh gradient and moment is so much smaller that it gets a subnormal 8-bit code."""
    goes: bool = True


def _cases() -> list[_Case]:
    # With no epsilon and squares this small, a root that flushes subnormals makes the update infinite. A CPU that has
    # been told to flush them cannot be the judge of that.
    tiny = 2.0**-65 if float(doubles(2.0**-130).float() * 0.5) else 2.0**-30
    return [
        _Case(CHUNK + 1024 + 512 + 131, limit=1.25, l2=0.0625),
        _Case(1024 + 3, is_spread=True),
        _Case(1029, misaligned=(GRAD,), is_spread=True),
        _Case(1025, misaligned=(TARGET, WEIGHT, STATE), options=(0.25, 0.5, 0, 0), magnitude=tiny),
        _Case(131, goes=False),
        _Case(1),
    ]


def _drawn(variant: Variant, case: _Case) -> _Tensors:
    rule, size = variant.formula.rule, case.size
    moments: dict[int, Moment] = {}
    # The master's sign is the opposite of the gradient's, so that the update adds to its magnitude.
    master = uniform(size, -2, -1, 0)
    if size > 3 and not case.l2:
        master[3] = -math.inf  # A mask holds infinities.
    spread = doubles(np.where((np.arange(size) % 7 == 0) & case.is_spread, 2.0**-15, 1)).float()
    tensors = {GRAD: in_format(uniform(size, 1, 2, 1) * spread, variant.gradient_kind)}
    if variant.weight_kind != NONE:
        tensors[WEIGHT] = master.to(DTYPES[variant.weight_kind])
        tensors[WEIGHT][::5] *= 3  # These are the user's edits.
    if not variant.master_bits:
        tensors[TARGET] = master
    elif variant.master_bits > 16:
        dtype = LOW_DTYPES[variant.master_bits]
        tensors[TARGET] = uniform(size, 0, torch.iinfo(dtype).max, 2).to(dtype)
    for place, (key, kind) in enumerate(zip(rule.state, variant.state_kinds, strict=False)):
        if kind != NONE:
            values = uniform(size, 0.01, 0.5, 3 + place) * spread * case.magnitude
            values = (values.abs() + case.magnitude) * case.magnitude if key in rule.squares else values
            moments[place] = Moment(values).converted(values, kind)
    if variant.state_bits == 4:
        moments = {0: paired_moments.paired(moments[0], moments[1], master, None)}
    for place, moment in moments.items():
        tensors.update(zip((STATE + place, SCALES + place), moment.tensors, strict=False))
    return tensors


def _stored(variant: Variant, tensors: _Tensors) -> tuple[Pack, SplitMasters | None, dict[str, Moments]]:
    """A pack of the whole parameter, its master if that is split, and its moments."""
    moments = {
        key: Moments([Moment(tensors[STATE + place], tensors.get(SCALES + place))])
        for place, key in enumerate(variant.formula.rule.state)
        if STATE + place in tensors
    }
    if variant.state_bits == 4:
        moments = {key: Moments([Moment(tensors[STATE], tensors[SCALES], part)]) for key, part in PAIR.items()}
    lows = [tensors[TARGET]] if TARGET in tensors else []
    split = SplitMasters([tensors[WEIGHT]], lows) if variant.master_bits else None
    return Pack([Piece(0, 0, len(tensors[GRAD]))], tensors[GRAD].device), split, moments


def _update(variant: Variant, tensors: _Tensors, row: Tensor, key: int) -> None:
    """Applies the update in torch. `row` is what `decide` would have written for this parameter."""
    (pack, split, moments), (rule, switches, _) = _stored(variant, tensors), variant.formula
    grad = Sums([tensors[GRAD]]).load(pack) * row[FACTOR] * row[kernels.SECOND_FACTOR.value]
    grad.clamp_(-row[LIMIT], row[LIMIT])
    weight = pack.read([tensors[TARGET]]) if split is None else split.load(pack)
    if has_whole_master := split is None and WEIGHT in tensors:
        weight = with_edits(weight, pack.read([tensors[WEIGHT]]))
    weight = weight * row[KEEP]
    if row[L2]:
        grad += row[L2] * weight
    coefficients = [each for each in row[OWN : OWN + MAX_COEFFICIENTS] if not each.isnan()]
    state = [moments[name].load(pack) if name in moments else grad for name in rule.state]
    moved, *state = rule.update(weight, grad, *state, *coefficients, *switches)
    noise = pack.noise(np.array([key]))
    if variant.state_bits == 4:
        stored = paired_moments.store([Moment(tensors[STATE], tensors[SCALES])], pack, state[0], state[1], noise)
        weight = pairs.settled(
            weight, state[0], stored, state[1], *paired_moments.Step(*map(float, coefficients[3:])), 0
        )
    else:
        weight = moved
        for name, each in moments.items():
            each.store(pack, state[rule.state.index(name)], noise)
    if split is None:
        pack.write([tensors[TARGET]], weight)
    else:
        split.store(pack, weight, noise)
    if has_whole_master:
        pack.write([tensors[WEIGHT]], weight.to(tensors[WEIGHT].dtype))


def _values(variant: Variant, tensors: _Tensors) -> dict[tuple[str, float], Tensor]:
    """All that the parameter stores, in fp32, keyed by its name and the spacing of its format."""
    pack, split, moments = _stored(variant, tensors)
    found = {
        ("the weights", _MASTER_STEPS[variant.master_bits]): tensors[TARGET] if split is None else split.load(pack)
    }
    if WEIGHT in tensors:
        found["the 16-bit weights", _STEPS[variant.weight_kind]] = tensors[WEIGHT].float()
    for key, each in moments.items():
        found[key, _STEPS.get(each.kind, 1.0)] = each.load(pack)
    return {key: values.reshape(-1)[: len(tensors[GRAD])] for key, values in found.items()}


def _row_for(variant: Variant, case: _Case) -> Tensor:
    """The row that `decide` would write for a case. The places that the rule has no coefficient for are NaN."""
    row = doubles([math.nan] * kernels.ROW_LENGTH.value)
    row[FACTOR], row[kernels.SECOND_FACTOR.value], row[kernels.GO.value] = 0.375 * case.magnitude, 2, case.goes
    row[LIMIT], row[KEEP], row[L2] = case.limit, 0.9375, case.l2
    for column, value in enumerate(coefficients_for(variant.formula.rule, doubles(3), case.options), OWN):
        row[column] = value
    return row.float()


def try_apply(device: torch.device, variant: Variant) -> None:
    scratch, cases = Scratch(device), _cases()
    expected = [_drawn(variant, case) for case in cases]
    rows = [_row_for(variant, case) for case in cases]
    # The last column is an empty tensor, whose addresses are all 0.
    table, chunks = np.zeros((plan.ROWS, len(cases) + 1), np.int64), chunks_for([*(case.size for case in cases), 0])
    table[plan.KEY] = keys_for(0, range(len(cases) + 1))
    placed: list[_Tensors] = [{} for _ in cases]
    for index, (case, tensors) in enumerate(zip(cases, expected, strict=True)):
        for place, tensor in tensors.items():
            is_output, is_aligned = case.goes and place != GRAD, place not in case.misaligned
            placed[index][place] = scratch.add(tensor, is_output=is_output, is_aligned=is_aligned)
            table[place, index] = placed[index][place].data_ptr()
        if case.goes:  # The scratch memory has taken copies.
            _update(variant, tensors, rows[index], table[plan.KEY, index])
    tables = scratch.add_table(chunks), scratch.add_table(table)
    placed_rows = scratch.add(torch.stack([*rows, rows[0]]), is_output=False)
    scratch.run(launches.apply(variant), len(chunks), *tables, len(cases) + 1, placed_rows)

    ours = [_values(variant, {place: scratch.read(each) for place, each in one.items()}) for one in placed]
    theirs = [_values(variant, tensors) for tensors in expected]
    for name, step in theirs[0]:
        found, right = (torch.cat([each[name, step] for each in side]) for side in (ours, theirs))
        compare(name, found, right, step)
