"""The trial of `convert`, against the same conversion in plain torch on the CPU."""

import math

import torch
from torch import Tensor

from ampstep.engines.triton import launches
from ampstep.engines.triton.trial.scratch import CHUNK, Scratch, chunks_for, compare, uniform
from ampstep.storage.conversions import Conversion, ConversionVariant, convert
from ampstep.storage.keys import keys_for
from ampstep.storage.moments import Moment
from ampstep.storage.split import LOW_DTYPES
from ampstep.tensors.tables import BF16, UNSIGNED8

_SIZES = [CHUNK + 1024 + 512 + 131, 1029, 1025, 1, 0]


def try_convert(device: torch.device, variant: ConversionVariant) -> None:
    scratch, keys = Scratch(device), keys_for(0, range(len(_SIZES)))
    wide = [uniform(size, 0.001, 2, seed) for seed, size in enumerate(_SIZES)]
    if variant.kind == UNSIGNED8:
        wide = [each.square() for each in wide]
    if variant.master_bits:
        wide[0][3] = -math.inf  # A mask holds infinities.
    parts = [_stored_like(each, variant) for each in wide]
    stored, extras = [each[0] for each in parts], [extra for _, *rest in parts for extra in rest]
    narrowing = Conversion(variant._replace(narrows=True), stored, extras, wide, keys)
    if not variant.narrows:
        convert(narrowing)

    def placed(tensors: list[Tensor], is_output: bool, misaligned: int) -> list[Tensor]:
        return [scratch.add(each, is_output=is_output, is_aligned=i != misaligned) for i, each in enumerate(tensors)]

    ours = Conversion(
        variant,
        placed(stored, variant.narrows, 1),
        placed(extras, variant.narrows, 1),
        placed(wide, not variant.narrows, 2),
        keys,
    )
    chunks = chunks_for(_SIZES)
    tables = scratch.add_table(chunks), scratch.add_table(ours.table())
    scratch.run(launches.convert(variant), len(chunks), *tables, len(_SIZES))

    if variant.narrows:
        convert(narrowing)
        found = _widened(variant, list(map(scratch.read, ours.stored)), list(map(scratch.read, ours.extras)))
    else:
        found = torch.cat(list(map(scratch.read, ours.wide)))
    compare("the converted values", found, _widened(variant, stored, extras))


def _stored_like(values: Tensor, variant: ConversionVariant) -> list[Tensor]:
    """Zeros for the stored tensor, and for its low bits or scales if it has any."""
    if variant.master_bits > 16:
        return [
            *_stored_like(values, ConversionVariant(BF16, 0, False)),
            values.new_zeros(values.shape, dtype=LOW_DTYPES[variant.master_bits]),
        ]
    return [each.zero_() for each in Moment.empty(values, variant.kind).tensors]


def _widened(variant: ConversionVariant, stored: list[Tensor], extras: list[Tensor]) -> Tensor:
    wide = [torch.empty_like(each, dtype=torch.float32) for each in stored]
    convert(Conversion(variant._replace(narrows=False), stored, extras, wide, None))
    return torch.cat(wide)
