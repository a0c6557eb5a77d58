"""Finding a weight that a file has in parts: a model stacks its experts, and `save_pretrained` gives each its keys."""

import re
from collections.abc import Iterator, Mapping
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Stacking(NamedTuple):
    whole: Tensor
    keys: list[list[str]]
    """For each expert, the keys of the matrices that are joined by rows."""
    is_transposed: bool

    def split(self, values: Tensor) -> dict[str, Tensor]:
        pairs = zip(self.keys, values.mT if self.is_transposed else values, strict=True)
        return {
            k: part.clone(memory_format=torch.contiguous_format)
            for keys, rows in pairs
            for k, part in zip(keys, rows.chunk(len(keys)), strict=True)
        }


def stackings(entry: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Iterator[Stacking]:
    """Each way to stack some of `weights` to the shape in an entry of `run.parameters`. Only the values can tell which.

    The parts may have other names than the whole, but they have its layer's number.
    """
    shape, layer = tuple(entry["shape"]), re.findall(r"\.(\d+)\.", entry["name"])
    series: dict[tuple[str, str], dict[int, str]] = {}
    for key, weight in weights.items() if len(shape) == 3 else ():
        match = re.fullmatch(r"(.*\.)(\d+)(\..*)", key)
        if match and weight.ndim == 2 and re.findall(r"\.(\d+)\.", match[1]) == layer:
            series.setdefault((match[1], match[3]), {})[int(match[2])] = key
    complete = [each for each in series.values() if sorted(each) == list(range(shape[0]))]
    for chosen in (*permutations(complete, 1), *permutations(complete, 2)):
        keys = [[each[expert] for each in chosen] for expert in range(shape[0])]
        if len(shapes := {weights[key].shape for row in keys for key in row}) > 1:
            continue
        ((rows, columns),) = shapes
        for is_transposed in (False, True):
            if (rows * len(chosen), columns) == (shape[:0:-1] if is_transposed else shape[1:]):
                whole = torch.stack([torch.cat([weights[key] for key in row]) for row in keys])
                yield Stacking(whole.mT.contiguous() if is_transposed else whole, keys, is_transposed)
