"""What only a fresh process shows: the cost of the first update, and memory."""

import gc
import json
import re
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch

from bench.contenders import PEERS, make
from bench.products import fast_muon
from bench.race import Entrant, finish
from bench.workloads import MEMORY_SET, Weights, count, shapes_of


def first_update(name, device):
    """Building the step and the first call, with the import of numba or triton. torch's own set-up comes before."""
    shapes, contender = shapes_of("tiny", small=False), make(name)
    Entrant(make("no scaler + fused AdamW"), shapes, device).checked()
    model = Weights(shapes, device, contender.dtype)
    loss, started = model(), time.perf_counter()
    contender.build(model, device).close_window(loss, 1)
    finish(device)
    return {"seconds": time.perf_counter() - started}


def used_bytes(device):
    """Now, and at the peak since the last call."""
    gc.collect()
    if device != "cpu":
        used = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return used
    status = Path("/proc/self/status").read_text()
    Path("/proc/self/clear_refs").write_text("5")
    return tuple(1024 * int(re.search(rf"{field}:\s+(\d+)", status)[1]) for field in ("VmRSS", "VmHWM"))


def memory(name, device, small):
    """Weights, gradients and optimizer state. The loss is a sum of the weights, which has no activations."""

    def train(shapes):
        contender = make(name)
        model = Weights(shapes, device, contender.dtype)
        model.slopes.clear()
        contender.build(model, device)
        loss, used = torch.stack([p.sum().float() for p in model.parameters()]).sum(), []
        for micro_batches in (1, 2):
            if micro_batches == 1 or name not in PEERS:  # State, and the step's fp32 sums, come with a first window.
                contender.close_window(loss, micro_batches)
            used_bytes(device)
            contender.close_window(loss, micro_batches)
            used += used_bytes(device)
        return used

    shapes = [(16, 16)] if small else MEMORY_SET
    # Loads the code and the kernels. torchao compiles for each shape.
    train(list(dict.fromkeys(shapes)) if name.startswith("torchao") else [(512, 512), (512,)])
    before, _ = used_bytes(device)
    titles = "resident", "peak", "resident_accumulating", "peak_accumulating"
    return {title: (used - before) / count(shapes) for title, used in zip(titles, train(shapes), strict=True)}


if __name__ == "__main__":
    measure = {"first_update": first_update, "memory": memory}[sys.argv[1]]
    with fast_muon() if sys.argv[2].startswith("Muon") else nullcontext():
        print(json.dumps(measure(*sys.argv[2:4], *map(int, sys.argv[4:]))))
