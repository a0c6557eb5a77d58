"""A whole step under DDP on two ranks, in turns with plain DDP, `no_sync()` and the fused recipe."""

import contextlib
import json
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ampstep import OptimizerStep
from ampstep.demo.model import CONTEXT, ByteTransformer
from bench.contenders import ADAMW, BASELINE, MAX_NORM, SCALE, make
from bench.race import finish


def run_rank(rank, folder, device, engine, micro_batches, small):
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    if device != "cpu":
        torch.cuda.set_device(rank)
    dist.init_process_group("gloo" if device == "cpu" else "nccl", f"file://{folder}/store", rank=rank, world_size=2)

    def wrapped():
        torch.manual_seed(0)
        model = ByteTransformer(16, 1) if small else ByteTransformer(256, 4)
        return DistributedDataParallel(model.to(device), gradient_as_bucket_view=True)

    ours, theirs = wrapped(), wrapped()
    recipe = make(BASELINE).build(theirs, device)
    optimizer = torch.optim.AdamW(ours.parameters(), **ADAMW)
    # Both scale the loss and compute in fp32. A CPU's slow fp16 products would hide the communication.
    options = {"loss_scale": SCALE, "max_grad_norm": MAX_NORM, "accumulation_steps": micro_batches}
    step = OptimizerStep(optimizer, ours, precision="fp32", engine=engine, **options)
    torch.manual_seed(rank)
    batches = torch.randint(256, (micro_batches, 4, CONTEXT + 1), device=device)

    def with_step():
        for batch in batches:
            step(loss := ours(batch))
        return loss

    def by_hand():
        for index, batch in enumerate(batches, 1):
            with theirs.no_sync() if index < micro_batches else contextlib.nullcontext():
                recipe.accumulate(loss := theirs(batch), micro_batches, retain_graph=False)
        recipe.update()
        return loss

    seconds, losses = {with_step: [], by_hand: []}, {}
    for index in range(3 if small else 43):
        for train in seconds:
            dist.barrier()
            started = time.perf_counter()
            loss = train()
            finish(device)
            seconds[train].append(time.perf_counter() - started)
            if index == 2:
                losses[train] = loss.item()
    if rank == 0:
        medians = [statistics.median(times[2:]) for times in seconds.values()]
        figures = zip(("seconds", "baseline", "loss", "baseline_loss"), (*medians, *losses.values()), strict=True)
        print(json.dumps({"engine": step.engine, **dict(figures)}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (folder, *sys.argv[1:3], *map(int, sys.argv[3:])), nprocs=2)
