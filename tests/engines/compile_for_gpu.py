"""Compiles what the triton engine would launch on a GPU, on a machine without one, and prints a report as JSON.

Run as `python -m tests.engines.compile_for_gpu 90`, without TRITON_INTERPRET. Real steps on CPU tensors make the
launches, so each kernel is compiled for the very arguments that the engine gives it. No kernel runs.
"""

import contextlib
import json
import re
import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from torch.optim import SGD, AdamW
from triton.backends.compiler import GPUTarget

from ampstep import ClipValue, Compact
from ampstep.engines.triton import kernels, trial
from ampstep.engines.triton.engine import TritonEngine
from tests.engines.formulas import FORMULAS, optimizer_for
from tests.support import gradient, make_step, parameter

OPTIMIZERS = [partial(optimizer_for, formula) for formula in FORMULAS]


def pretend(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    torch.cuda.device = lambda _: contextlib.nullcontext()
    torch.cuda.current_stream = lambda _: SimpleNamespace(cuda_stream=0)
    torch.empty = torch.zeros  # Sums that no kernel writes must still be finite.
    TritonEngine.why_unsupported_hardware = lambda *_: None
    trial.require = lambda *_: None


def plain(constant):
    """A rule's function goes by its name, without the stamp of its source."""
    return int(constant) if isinstance(constant, int) else constant.__name__.rpartition("_")[0]


def compile_instead_of_launching(name, report):
    kernel = getattr(kernels, name)
    run, seen = kernel.run, set()

    def compile_only(*args, grid, warmup, **options):
        compiled = run(*args, grid=grid, warmup=True, **options)
        if compiled.hash in seen:
            return
        seen.add(compiled.hash)
        report.append(
            {
                "kernel": name,
                "variant": [plain(args[p.num]) for p in kernel.params if p.is_constexpr],
                "cubin_bytes": len(compiled.asm["cubin"]),
                "shared_bytes": compiled.metadata.shared,
                "target": re.search(r"\.target (\w+)", compiled.asm["ptx"])[1],
                "instructions": re.findall(r"^[\s{]*(?:@!?%p\d+\s+)?([a-z][\w.:]+)\s", compiled.asm["ptx"], re.M),
            }
        )

    kernel.run = compile_only


def train(mode, optimizer, sizes, **options):
    parameters = [parameter(torch.ones(size), mode) for size in sizes]
    step = make_step(optimizer(parameters), mode=mode, engine="triton", **options)
    for _ in range(4):
        step(sum(gradient(p, 1) for p in parameters))
    list(step.named_parameters())


def main(capability):
    pretend(capability)
    report = []
    for name in ("measure", "total", "merge", "decide", "apply"):
        compile_instead_of_launching(name, report)
    for mode in ("fp32", "fp16-master", "bf16-master"):
        for optimizer in OPTIMIZERS:
            # triton specialises a kernel for an integer of 1 or a multiple of 16, unless it is told not to.
            train(mode, optimizer, [5], max_grad_norm=1.0)
            train(mode, optimizer, [5] * 16, accumulation_steps=2)
        train(mode, SGD, [5, 3, 20_000], clip=ClipValue(1.0))
    for bits in ((32, 32), (32, 16), (16, 16), (24, 8)):
        train("bf16-master", AdamW, [5], storage=Compact(*bits))
    train("fp32", AdamW, [5], storage=Compact(32, 8))
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
