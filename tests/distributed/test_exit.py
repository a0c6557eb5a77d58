"""A job ends with status 0, even if gloo's threads get no time until Python has begun to end."""

import subprocess
import sys

import pytest

JOBS = """
import os, sys
import torch, torch.distributed as dist
import ampstep

def job(rank, file):
    dist.init_process_group("gloo", init_method=f"file://{file}", rank=rank, world_size=2)
    cores = sorted(os.sched_getaffinity(0))
    for thread in map(int, os.listdir("/proc/self/task")):
        os.sched_setaffinity(thread, {cores[rank % len(cores)]})
        if thread != os.getpid():
            os.setpriority(os.PRIO_PROCESS, thread, 19)
    layers = torch.nn.Sequential(*[torch.nn.Linear(128, 128) for _ in range(6)]).bfloat16()
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.1)
    step = ampstep.OptimizerStep(torch.optim.AdamW(model.parameters()), model, storage="24/8/8", engine="torch")
    step(model(torch.ones(128).bfloat16()).float().sum())
    return step

torch.optim.SGD([torch.zeros(1)])  # The forks are spared the imports that this causes.
for number in range(8):
    ranks = []
    for rank in range(2):
        if not (child := os.fork()):
            step = job(rank, f"{sys.argv[1]}/{number}")
            sys.exit()
        ranks.append(child)
    print(*(os.waitpid(child, 0)[1] for child in ranks), flush=True)
"""


@pytest.mark.full
@pytest.mark.cpu_only
@pytest.mark.skipif(sys.platform != "linux", reason="sets the priorities of threads")
def test_no_rank_aborts(tmp_path):
    done = subprocess.run([sys.executable, "-c", JOBS, tmp_path], capture_output=True, text=True, timeout=200)
    assert done.stdout.split() == ["0"] * 16, done.stderr
