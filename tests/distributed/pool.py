"""Real processes in a process group on loopback. They are kept between tests, since starting them is slow."""

import faulthandler
import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests import cuda_standin
from tests.cuda_standin import hazards
from tests.default_device import DefaultDevice

TIME_LIMIT = 300
# Once a rank has failed the others may be waiting for it, so they get only this long to report.
GRACE = 2
STAND_INS = ["tests.cuda_standin.installed", "tests.ptx_standin.installed"]
PRELOADED = [
    "ampstep",
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
]


class RankFailure(Exception):
    pass


class Pool:
    def __init__(self, size, device):
        method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
        context = multiprocessing.get_context(method)
        context.set_forkserver_preload([name for name in STAND_INS if name in sys.modules] + PRELOADED)
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self.processes = [], []
        self.closed = False
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = theirs, rank, size, device, Path(self._folder.name)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def run(self, function, time_limit=TIME_LIMIT, **arguments):
        """Calls a module-level function on every rank, and returns the results. Any failure closes the pool."""
        try:
            for pipe in self._pipes:
                pipe.send((function.__module__, function.__name__, arguments))
            replies = self._replies(time_limit)
        except BaseException:
            self.close()
            raise
        if {kind for kind, _ in replies} == {"skipped"}:
            pytest.skip(replies[0][1])
        if failures := [f"rank {rank} {kind}: {value}" for rank, (kind, value) in enumerate(replies) if kind != "ok"]:
            self.close()
            raise RankFailure("\n".join(failures))
        return [value for _, value in replies]

    def _replies(self, time_limit):
        replies, deadline = {}, time.monotonic() + time_limit
        while waiting := [pipe for pipe in self._pipes if pipe not in replies]:
            if not (ready := wait(waiting, max(0, deadline - time.monotonic()))):
                break
            for pipe in ready:
                try:
                    replies[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    replies[pipe] = "died", self._last_words(self._pipes.index(pipe))
                if replies[pipe][0] == "failed":
                    deadline = min(deadline, time.monotonic() + GRACE)
        return [replies.get(pipe, ("hung", "no answer in time")) for pipe in self._pipes]

    def _last_words(self, rank):
        """A rank that crashes has no traceback, but its exit code and the stacks of its threads tell why."""
        self.processes[rank].join(GRACE)
        stacks = Path(self._folder.name, f"crash-{rank}")
        return f"exit code {self.processes[rank].exitcode}\n{stacks.read_text() if stacks.exists() else ''}"

    def close(self):
        self.closed = True
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self._folder.cleanup()


def _let_old_fsdp_run_on_a_cpu():
    """In torch 2.6, FSDP2 needs a GPU for two things only: events on streams, and collectives that average."""

    def averaging(collective):
        def call(*args, **kwargs):
            if kwargs.get("op", dist.ReduceOp.SUM) != dist.ReduceOp.AVG:
                return collective(*args, **kwargs)
            collective(*args, **kwargs | {"op": dist.ReduceOp.SUM})
            (args[0] if args else kwargs["output"]).div_(dist.get_world_size(kwargs["group"]))

        return call

    torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: torch.cpu.Event()
    dist.all_reduce, dist.reduce_scatter_tensor = averaging(dist.all_reduce), averaging(dist.reduce_scatter_tensor)


def _serve(pipe, rank, size, device, folder):
    faulthandler.enable((folder / f"crash-{rank}").open("w"))
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    elif not hasattr(torch.cpu.Stream, "record_event"):
        _let_old_fsdp_run_on_a_cpu()
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device == "cuda" and not cuda_standin.is_installed() else "gloo",
        store=dist.FileStore(str(folder / "store"), size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=2 * TIME_LIMIT),
    )
    if device == "cuda":
        DefaultDevice(f"cuda:{rank}").__enter__()
    if bug := os.environ.get("PLANTED_BUG"):
        importlib.import_module("tests.distributed.planted_bugs").BUGS[bug][0](pytest.MonkeyPatch())
    gc.freeze()  # Makes the collection after each test cheap.
    while True:
        try:
            module, name, arguments = pipe.recv()
        except EOFError:
            return
        try:
            torch.manual_seed(0)
            with hazards.forbidden():
                result = getattr(importlib.import_module(module), name)(**arguments)
            pipe.send(("ok", result))
            del result
        except pytest.skip.Exception as skipped:
            pipe.send(("skipped", str(skipped)))
        except BaseException:
            pipe.send(("failed", traceback.format_exc()))
        gc.collect()
