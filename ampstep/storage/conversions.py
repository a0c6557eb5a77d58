"""Widening compact masters or moments to fp32 and narrowing them again, in plain torch operations."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ampstep.storage import formats
from ampstep.storage.moments import Moment, Moments
from ampstep.storage.packs import packs_of
from ampstep.storage.split import SplitMasters
from ampstep.tensors import multi_tensor
from ampstep.tensors.layout import pointers
from ampstep.tensors.offload import Host, empty_like
from ampstep.tensors.tables import BF16, PAIRED_FIRST, Table


class ConversionVariant(NamedTuple):
    """The facts that one build of the kernel that converts is compiled for."""

    kind: int
    """The format of a moment. For masters it is BF16."""
    master_bits: int
    """The bits of split masters. For moments it is 0."""
    narrows: bool

    @property
    def is_paired(self) -> bool:
        """Such moments are only widened here, and no kernel does it."""
        return self.kind >= PAIRED_FIRST


class Conversion(NamedTuple):
    """Stored tensors of one format, and their fp32 forms. All are dense, on one device, and laid out alike in pairs.

    With `keys` for the rounding noise it stores `wide`. Without, it fills `wide`.
    """

    variant: ConversionVariant
    stored: Sequence[Tensor]
    extras: Sequence[Tensor]
    """The masters' low bits or the moments' scales, if the format has any."""
    wide: Sequence[Tensor]
    keys: Table | None

    @staticmethod
    def of_masters(masters: SplitMasters, wide: Sequence[Tensor], keys: Table | None = None) -> Conversion:
        variant = ConversionVariant(BF16, masters.bits, keys is not None)
        return Conversion(variant, masters.weights, masters.lows, wide, keys)

    @staticmethod
    def of_moments(moments: Sequence[Moment], wide: Sequence[Tensor], keys: Table | None = None) -> Conversion:
        variant = ConversionVariant(moments[0].kind, 0, keys is not None)
        scales = [each.scales for each in moments if each.scales is not None]
        return Conversion(variant, [each.values for each in moments], scales, wide, keys)

    def table(self) -> Table:
        """For kernels, a column per tensor: the addresses of its stored, extra and wide parts, and its key."""
        zeros = [0] * len(self.wide)
        keys = zeros if self.keys is None else self.keys
        return np.array([pointers(self.stored), pointers(self.extras) or zeros, pointers(self.wide), keys], np.int64)


class SmallBatch(NamedTuple):
    """What speeds up the plain conversions of a batch whose size is bounded."""

    capacity: int
    """The bound, so that the batch is one pack."""
    noises: dict[object, Tensor]
    """The rounding noise, which a parameter's master and moments share and which is slow to make."""


class Workspace:
    """Gives the fp32 memory for compact tensors, and converts them. This one takes new memory and plain operations."""

    def __init__(self, host: Host | None = None) -> None:
        self._host = host

    def like(self, tensor: Tensor) -> Tensor:
        return empty_like(tensor, torch.float32, self._host)

    def convert(self, conversion: Conversion) -> None:
        convert(conversion)


def convert(conversion: Conversion, small: SmallBatch | None = None) -> None:
    variant, stored, extras, wide, keys = conversion
    if not (variant.narrows or extras):
        multi_tensor.copy_(wide, stored)
        return
    compact: SplitMasters | Moments
    if variant.master_bits:
        compact = SplitMasters(stored, extras)
    else:
        compact = Moments(list(map(Moment, stored, extras or repeat(None), repeat(variant.kind * variant.is_paired))))
    for pack in packs_of(wide, least=0 if small is None else small.capacity):
        if keys is None:
            pack.write(wide, compact.load(pack))
            continue
        name = *pack.pieces, keys.tobytes(), wide[0].device
        known = {} if small is None else small.noises
        if name not in known and variant.master_bits != 32:
            known[name] = pack.noise(keys)
        compact.store(pack, formats.with_plain_nans(pack.read(wide)), known.get(name))
