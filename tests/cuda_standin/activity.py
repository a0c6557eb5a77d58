"""What code asks of a CUDA device, in order: launches, and waits. It works on the stand-in and on a real GPU."""

import collections
import contextlib
import math
import sys
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ampstep
from tests import cuda_standin
from tests.cuda_standin.cuda_habits import takes_fast_path

PACKAGE = str(Path(ampstep.__file__).parent)
_NO_KERNEL = ("empty", "new_empty", "detach", "unsqueeze", "set_", "lift", "record_stream", "is_pinned")


class Entry(NamedTuple):
    what: str
    place: str
    """The package's line that caused it."""
    launches: int = 0
    waits: bool = False


class Activity(TorchDispatchMode):
    """A launch is a call of a CUDA operation outside autograd. A `_foreach` call that loops counts once per tensor."""

    def __init__(self):
        super().__init__()
        self.entries = []

    @property
    def launches(self):
        return sum(entry.launches for entry in self.entries)

    @property
    def waits(self):
        return [f"{entry.what} at {entry.place}" for entry in self.entries if entry.waits]

    def __str__(self):
        counts = collections.Counter()
        for entry in self.entries:
            counts[f"{'wait: ' if entry.waits else ''}{entry.what} at {entry.place}"] += entry.launches or 1
        return "\n".join(f"{count} × {what}" for what, count in counts.items())

    def note(self, what, waits):
        self.entries.append(Entry(what, _place(), waits=waits))

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        name, result = operation._schema.name.removeprefix("aten::"), operation(*args, **(kwargs or {}))
        is_kernel = operation.namespace == "aten" and not operation.is_view and not name.startswith(_NO_KERNEL)
        on_device = any(isinstance(each, torch.Tensor) and each.is_cuda for each in tree_leaves((args, result)))
        if is_kernel and on_device and torch._C._current_graph_task_id() == -1:
            self.entries.append(Entry(name, _place(), _launches(name, args)))
        return result


@contextlib.contextmanager
def watching():
    activity = Activity()
    if cuda_standin.is_installed():
        from tests.cuda_standin.installed import listening
    else:
        listening = _listening_to_a_gpu
    with listening(activity.note), activity:
        yield activity


@contextlib.contextmanager
def _listening_to_a_gpu(listener):
    """torch's debug mode warns of every wait but that for an event."""

    def heard(what, waits, method):
        return lambda *args: (listener(what, waits), method(*args))[1]

    def warned(message, *_):
        if "called a synchronizing" in str(message):
            listener("stream", True)

    event = torch.cuda.Event
    with (
        warnings.catch_warnings(),
        mock.patch.object(event, "record", heard("record", False, event.record)),
        mock.patch.object(event, "synchronize", heard("event", True, event.synchronize)),
    ):
        warnings.simplefilter("always")
        warnings.showwarning = warned
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


def _launches(name, args):
    if name in ("cat", "stack"):
        return 1 if len({each.dtype for each in args[0]}) == 1 else len(args[0])
    if not name.startswith("_foreach"):
        return 1
    lists = [each for each in args if isinstance(each, list) and isinstance(each[0], torch.Tensor)]
    is_fast = takes_fast_path(*lists, dtypes_may_differ=name == "_foreach_copy_")
    if name == "_foreach_norm":
        is_fast &= len(args) < 2 or args[1] in (1, 2, math.inf)
    elif len(args) > 1 and isinstance(args[1], torch.Tensor) and args[1].is_cuda:
        is_fast &= args[1].dtype is lists[0][0].dtype
    return 1 if is_fast else len(lists[0])


def _place():
    frame = sys._getframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if file.startswith(PACKAGE) and not file.endswith("torch_internals.py"):
            return f"{Path(file).relative_to(PACKAGE)}:{frame.f_lineno}"
        frame = frame.f_back
    return "-"
