"""The step's own time per update as the number of ranks grows: `python -m bench.many_ranks`.

One process plays rank 0 in torch's fake process group, whose collectives return at once. The peer is the loop that
people write by hand under the same wrapper, and the two take turns.
"""

import argparse
import statistics
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

from ampstep import ClipNorm, OptimizerStep
from bench.report import DOCS, ms, rewrite, table

SIZES = 2, 64, 1024
LAYERS = 5
PASSES = 3
CASES = {
    "DDP": ("ddp", 2.0),
    "DDP, clipped by the largest element": ("ddp", torch.inf),
    "FSDP2": ("fsdp", 2.0),
    "FSDP2, clipped by the largest element": ("fsdp", torch.inf),
}


def wrapped(wrapper):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(LAYERS)))
    if wrapper == "ddp":
        return DistributedDataParallel(model, init_sync=False)
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def seconds_of(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def measure(wrapper, order, rounds):
    """Medians of what the step and the hand-written loop each take beyond the backward pass."""
    ours, theirs, x = wrapped(wrapper), wrapped(wrapper), torch.ones(2, 8)
    step = OptimizerStep(torch.optim.AdamW(ours.parameters()), ours, clip=ClipNorm(1.0, order))
    optimizer = torch.optim.AdamW(theirs.parameters(), fused=True)

    def by_hand():
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0, order)
        optimizer.step()
        optimizer.zero_grad()

    times = []
    for _ in range(3 + rounds):
        whole = seconds_of(step, ours(x).sum())
        # DDP's own reduction cannot run on the fake group, so the peer is spared it.
        with theirs.no_sync() if wrapper == "ddp" else nullcontext():
            backward = seconds_of(theirs(x).sum().backward)
        times.append((whole - backward, seconds_of(by_hand)))
    assert step.updates == 3 + rounds, step
    return [statistics.median(column) for column in zip(*times[3:], strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=301)
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder that has distributed.md")
    options = parser.parse_args()
    torch.set_num_threads(1)
    timings = {(name, size): [] for name in CASES for size in SIZES}
    for size in SIZES * PASSES:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
        for name, case in CASES.items():
            timings[name, size].append(measure(*case, options.rounds))
        dist.destroy_process_group()
    # Other work on the machine only ever adds time, so the fastest pass is the one that it disturbed least.
    rows = {name: [name] for name in CASES}
    for (name, _), passes in timings.items():
        ours, theirs = min(passes)
        rows[name].append(f"{ms(ours)} ms ({theirs / ours:.2f}×)")
    text = table(["", *(f"{size:,} ranks" for size in SIZES)], rows.values())
    print(text)
    rewrite(options.docs / "distributed.md", {"many ranks": text})


if __name__ == "__main__":
    main()
