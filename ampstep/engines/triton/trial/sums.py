"""The trials of the kernels that add up: `measure`, `total`, `merge` and `add`."""

import math

import numpy as np
import torch

from ampstep.engines.triton import launches
from ampstep.engines.triton.trial.scratch import (
    CHUNK,
    Scratch,
    WrongResult,
    chunks_for,
    compare,
    doubles,
    in_format,
    uniform,
)
from ampstep.storage import sums
from ampstep.storage.keys import keys_for
from ampstep.storage.moments import DTYPES
from ampstep.storage.sums import Addition, SumVariant, decoded
from ampstep.tensors.merging import Merge
from ampstep.tensors.tables import BF16, NONE, SQUARED8

# The sizes give two chunks with whole blocks and a rest, two tensors that fill a block if aligned, and tiny ones.
_SIZES = [CHUNK + 1024 + 131, 1029, 1025, 1, 0]


def try_measure(device: torch.device, kind: int, peaks: bool) -> None:
    scratch = Scratch(device)
    gradients = [in_format(uniform(size, 0.5, 2, seed), kind) for seed, size in enumerate(_SIZES)]
    # An infinity and a NaN must reach the sum, or no window would be skipped.
    gradients += [in_format(doubles([1, poison, 1]).float(), kind) for poison in (math.inf, math.nan)]
    placed = [scratch.add(each, is_output=False, is_aligned=index != 1) for index, each in enumerate(gradients)]
    chunks = chunks_for(list(map(len, gradients)))
    partials = scratch.add(doubles(np.full((len(chunks), 2), -1)), is_output=True)
    tables = scratch.add_table(chunks), scratch.add_table([each.data_ptr() for each in placed])
    scratch.run(launches.measure(kind, peaks), len(chunks), *tables, partials)

    found = scratch.read(partials).view(-1, 2)
    # In 8 bits an infinity has become a NaN, which is checked last.
    last = 2 if kind == SQUARED8 else 1
    pieces = [decoded(gradients[index])[first:][:count].double() for index, first, count in chunks[:-last].tolist()]
    compare("the sums of squares", found[:-last, 0], doubles([float(each.square().sum()) for each in pieces]))
    if not found[-last:, 0].isnan().all():
        raise WrongResult("a NaN did not reach the sum of squares")
    if peaks:
        compare("the peaks", found[:-last, 1], doubles([max(each.abs().tolist(), default=0) for each in pieces]))


def try_total(device: torch.device, peaks: bool) -> None:
    scratch, spans = Scratch(device), [(0, 1), (1, 132), (132, 135)]
    partials = uniform(2 * 135, 1, 2, 0).abs().double().view(-1, 2)
    partials[133] = math.inf
    results = scratch.add(doubles([-1] * len(spans) * (1 + peaks)), is_output=True)
    inputs = scratch.add_table(spans), scratch.add(partials, is_output=False)
    scratch.run(launches.total(peaks), len(spans), *inputs, results)

    expected = [float(partials[first:end, 0].sum()) for first, end in spans]
    expected += [float(partials[first:end, 1].max()) for first, end in spans if peaks]
    compare("the totals", scratch.read(results), doubles(expected))


def try_merge(device: torch.device, how: Merge, kind: int) -> None:
    scratch = Scratch(device)
    wide = [uniform(size, 1, 2, seed) for seed, size in enumerate(_SIZES)]
    edited = [each.clone() for each in wide]
    for each in edited:
        each[::5] *= 3  # These stand for the user's edits.
    narrow = [in_format(each, kind) for each in edited]
    outputs = [scratch.add(each, is_output=True, is_aligned=index != 1) for index, each in enumerate(wide)]
    inputs = [scratch.add(each, is_output=False, is_aligned=index != 2) for index, each in enumerate(narrow)]
    chunks = chunks_for(_SIZES)
    tables = scratch.add_table(chunks), scratch.add_table([each.data_ptr() for each in outputs + inputs])
    scratch.run(launches.merge(how, kind), len(chunks), *tables, len(_SIZES))

    old, expected = torch.cat(wide), torch.cat(list(map(decoded, narrow))).float()
    if how is Merge.ADD:
        expected = old + expected
    elif how is Merge.EDITS:
        expected = torch.where(old.to(DTYPES[kind]).float() == expected, old, expected)
    compare("the fp32 tensors", torch.cat(list(map(scratch.read, outputs))), expected)


def try_add(device: torch.device, variant: SumVariant) -> None:
    scratch, factor, sizes = Scratch(device), 0.75, [*_SIZES, 3, 3]
    totals = [in_format(uniform(size, 1, 2, seed), variant.sum_kind) for seed, size in enumerate(sizes)]
    wide = [uniform(size, 1, 2, 10 + seed) for seed, size in enumerate(sizes)]
    wide[-2][1], wide[-1][1] = math.inf, math.nan  # Neither may be rounded away.
    gradients = [] if variant.gradient_kind == NONE else [in_format(each, variant.gradient_kind) for each in wide]
    outputs = [scratch.add(each, is_output=True, is_aligned=index != 1) for index, each in enumerate(totals)]
    inputs = [scratch.add(each, is_output=False, is_aligned=index != 2) for index, each in enumerate(gradients)]
    addition = Addition(variant, outputs, inputs, keys_for(0, range(len(sizes))), factor)
    chunks = chunks_for(sizes)
    tables = scratch.add_table(chunks), scratch.add_table(addition.table())
    scratch.run(launches.add(variant), len(chunks), *tables, len(sizes))

    sums.add(addition._replace(sums=totals, gradients=gradients))
    found, expected = (torch.cat(list(map(decoded, side))).float() for side in ([*map(scratch.read, outputs)], totals))
    step = 2.0**-7 if variant.sum_kind == BF16 else 2.0**-5
    compare("the sums", found.nan_to_num(nan=-1), expected.nan_to_num(nan=-1), step)
