"""What only a fresh process shows: the cost of the first update, and memory."""

import gc
import json
import re
import sys
import time
from pathlib import Path

import torch

from bench.contenders import make
from bench.race import Entrant, finish
from bench.workloads import Weights, count, shapes_of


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


def memory(name, device, micro_batches, small):
    """Weights, gradients and optimizer state. The loss is a sum of the weights, which has no activations."""

    def train(shapes):
        contender = make(name)
        model = Weights(shapes, device, contender.dtype)
        model.slopes.clear()
        contender.build(model, device)
        loss = torch.stack([p.sum().float() for p in model.parameters()]).sum()
        contender.close_window(loss, micro_batches)
        used_bytes(device)
        for _ in range(2):
            contender.close_window(loss, micro_batches)
        return used_bytes(device)

    train([(512, 512)] * 2)  # Loads the code and the kernels.
    shapes = shapes_of("gpt2", small)
    before, _ = used_bytes(device)
    resident, peak = train(shapes)
    return {"resident": (resident - before) / count(shapes), "peak": (peak - before) / count(shapes)}


if __name__ == "__main__":
    measure = {"first_update": first_update, "memory": memory}[sys.argv[1]]
    print(json.dumps(measure(*sys.argv[2:4], *map(int, sys.argv[4:]))))
