"""The trials of the kernels that add up: `measure`, `total` and `merge`."""

import math

import numpy as np
import torch

from ampstep.engines.triton import launches
from ampstep.engines.triton.trial.scratch import CHUNK, Scratch, WrongResult, chunks_for, compare, doubles, uniform
from ampstep.storage.moments import DTYPES
from ampstep.tensors.merging import Merge

# The sizes give two chunks with whole blocks and a rest, two tensors that fill a block if aligned, and tiny ones.
_SIZES = [CHUNK + 1024 + 131, 1029, 1025, 1, 0]


def try_measure(device: torch.device, kind: int, peaks: bool) -> None:
    scratch = Scratch(device)
    gradients = [uniform(size, 0.5, 2, seed).to(DTYPES[kind]) for seed, size in enumerate(_SIZES)]
    # An infinity and a NaN must reach the sum, or no window would be skipped.
    gradients += [doubles([1, poison, 1]).to(DTYPES[kind]) for poison in (math.inf, math.nan)]
    placed = [scratch.add(each, is_output=False, is_aligned=index != 1) for index, each in enumerate(gradients)]
    chunks = chunks_for(list(map(len, gradients)))
    partials = scratch.add(doubles(np.full((len(chunks), 2), -1)), is_output=True)
    tables = scratch.add_table(chunks), scratch.add_table([each.data_ptr() for each in placed])
    scratch.run(launches.measure(kind, peaks), len(chunks), *tables, partials)

    found = scratch.read(partials).view(-1, 2)
    pieces = [gradients[tensor][first : first + count].double() for tensor, first, count in chunks[:-1].tolist()]
    compare("the sums of squares", found[:-1, 0], doubles([float(each.square().sum()) for each in pieces]))
    if not math.isnan(found[-1, 0]):
        raise WrongResult("a NaN did not reach the sum of squares")
    if peaks:
        compare("the peaks", found[:-1, 1], doubles([max(each.abs().tolist(), default=0) for each in pieces]))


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
    narrow = [each.to(DTYPES[kind]) for each in wide]
    for each in narrow:
        each[::5] *= 3  # These stand for the user's edits.
    outputs = [scratch.add(each, is_output=True, is_aligned=index != 1) for index, each in enumerate(wide)]
    inputs = [scratch.add(each, is_output=False, is_aligned=index != 2) for index, each in enumerate(narrow)]
    chunks = chunks_for(_SIZES)
    tables = scratch.add_table(chunks), scratch.add_table([each.data_ptr() for each in outputs + inputs])
    scratch.run(launches.merge(how, kind), len(chunks), *tables, len(_SIZES))

    old, new = torch.cat(wide), torch.cat(narrow).float()
    unless_edited = torch.where(old.to(DTYPES[kind]).float() == new, old, new)
    expected = {Merge.COPY: new, Merge.ADD: old + new, Merge.EDITS: unless_edited}[how]
    compare("the fp32 tensors", torch.cat(list(map(scratch.read, outputs))), expected)
