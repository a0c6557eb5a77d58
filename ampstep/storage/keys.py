"""Keys that make the rounding noise of one parameter in one update differ from all others."""

from collections.abc import Sequence

import numpy as np

from ampstep.storage.formats import NOISE_STRIDE
from ampstep.tensors.tables import Table


def keys_for(seed: int, positions: Sequence[int] | Table) -> Table:
    """A signed 32-bit hash for each parameter: the output of SplitMix64 (Steele, Lea and Flood, OOPSLA 2014)."""
    mixed = np.asarray(positions, dtype=np.uint64) + np.uint64(((seed + 1) << 32) % 2**64)
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed.view(np.int64) >> 32


def shifted(keys: Table, first_elements: Sequence[int]) -> Table:
    """Keys with which stretches of tensors get the noise that their elements have in the whole."""
    return (keys + np.array(first_elements, np.int64) * NOISE_STRIDE).astype(np.int32).astype(np.int64)


def keys_for_sums(seed: int, positions: Sequence[int], roundings: Sequence[int]) -> Table:
    """Keys for the n-th rounding of each parameter's sum of gradients. They differ from those of the update."""
    return keys_for(seed, [position + ((n + 1) << 20) for position, n in zip(positions, roundings, strict=True)])
