"""Bringing 16-bit tensors into fp32 ones. The engines do that for the sums of gradients and for the masters."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Protocol

from torch import Tensor


class Merge(IntEnum):
    """The ways to bring a 16-bit tensor into an fp32 one of the same shape."""

    COPY = 0
    """This one also takes 8-bit sums of gradients."""
    ADD = 1
    EDITS = 2
    """Copy only the elements that differ from the rounded fp32 value, since those were edited."""


class Merger(Protocol):
    def merge(self, how: Merge, wide: Sequence[Tensor], narrow: Sequence[Tensor], batch: object = None) -> None:
        """Merges `narrow` into `wide`. `batch` names lists that recur, so that an engine can keep tables for each."""
