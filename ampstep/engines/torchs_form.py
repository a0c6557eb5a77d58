"""What `optimizer.state_dict()` gives for compact state: plain tensors, which any run can load."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from ampstep.compat import torch_internals
from ampstep.compat.weak_hook import Registration
from ampstep.engines.compact_optimizers import moment_keys
from ampstep.storage.moments import Moment
from ampstep.tensors.spill import spilled
from ampstep.tensors.tables import BF16, FP32
from ampstep.weights.parameters import Slot

ATTRIBUTE = "_ampstep_fp32_form"
_CPU = torch.device("cpu")


class TorchsForm:
    """The hook that widens `optimizer.state_dict()`. It outlives the step, so that a run can leave at any time."""

    kind: int | None = FP32
    """The format that compact moments are given in. With `None` they stay as they are stored."""
    folder: str | os.PathLike[str] | None = None
    """Where the widened copies of moments that are on the CPU are kept, if not in memory."""
    loading: Sequence[Registration] = ()

    def __call__(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        if (kind := self.kind) is None:
            return
        to_spill = []
        for state, key, moment, slot in _moments(optimizer, state_dict):
            if moment.kind in (FP32, kind):
                moment.put(state, key, slot)
            elif self.folder is not None and moment.values.is_cpu and moment.values.numel():
                to_spill.append((state, key, moment, slot))
            else:
                # The copies go to the CPU, except for shards, which frameworks gather.
                moment.converted(moment.values, kind, None if slot.sharded else _CPU).put(state, key, slot)
        if self.folder is not None and to_spill:
            widened = (moment.converted(moment.values, kind).values for _, _, moment, _ in to_spill)
            for (state, key, _, slot), values in zip(to_spill, spilled(widened, self.folder), strict=True):
                Moment(values).put(state, key, slot)


def _moments(optimizer: Optimizer, state_dict: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, Moment, Slot]]:
    """Yields each moment with the dict that holds it, which is first replaced by a copy that may be edited."""
    indices = (index for group in state_dict["param_groups"] for index in group["params"])
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    for index, parameter in zip(indices, parameters, strict=True):
        if index in state_dict["state"]:
            state = state_dict["state"][index] = dict(state_dict["state"][index])
            slot = Slot("", parameter, parameter, torch_internals.is_dtensor(parameter))
            for key in moment_keys(optimizer):
                if (moment := Moment.find(state, key)) is not None:
                    yield state, key, moment, slot


@contextmanager
def _given_as(optimizer: Optimizer, kind: int | None, folder: str | os.PathLike[str] | None) -> Iterator[None]:
    hook = vars(optimizer).get(ATTRIBUTE) or TorchsForm()
    before = hook.kind, hook.folder
    try:
        hook.kind, hook.folder = kind, folder
        yield
    finally:
        hook.kind, hook.folder = before


@contextmanager
def as_stored(optimizer: Optimizer) -> Iterator[None]:
    """Inside, `optimizer.state_dict()` widens nothing."""
    with _given_as(optimizer, None, None):
        yield


@contextmanager
def as_bf16(optimizer: Optimizer, folder: str | os.PathLike[str] | None) -> Iterator[None]:
    """Inside, `optimizer.state_dict()` gives compact moments in bf16, which holds every one of their values."""
    with _given_as(optimizer, BF16, folder):
        yield
