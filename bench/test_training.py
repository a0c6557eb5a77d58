"""A whole training step of a real transformer, on one process and on two, and what many of them reach."""

import contextlib
import math

import pytest
import torch

from ampstep import cast_model
from ampstep.demo.model import CONTEXT, ByteTransformer
from bench.contenders import BASELINE, FORMATS, MODES, Ampstep, make
from bench.products import fast_bf16_products
from bench.race import in_subprocess, race


def _products(dtype, device):
    return fast_bf16_products() if (dtype, device) == (torch.bfloat16, "cpu") else contextlib.nullcontext()


def trainer(contender, compute_dtype, device, small):
    torch.manual_seed(0)
    # A GPU would finish the CPU's model before the host had launched it.
    width, layers, rows = (16, 1, 2) if small else (256, 4, 2) if device == "cpu" else (1024, 8, 128)
    model = ByteTransformer(width, layers).to(device)
    contender.build(cast_model(model, contender.dtype), device)
    batch = torch.randint(256, (rows, CONTEXT + 1), device=device)
    losses = []

    def train():
        with torch.autocast(device, compute_dtype, enabled=compute_dtype is not None), _products(compute_dtype, device):
            loss = model(batch)
        contender.close_window(loss, 1, retain_graph=False)
        losses.append(loss.detach())

    return (lambda: None, train), losses


@pytest.mark.parametrize("mode", MODES + FORMATS)
@pytest.mark.parametrize("engine", ["auto", "other"])
def test_training_step(benchmark, mode, engine, device, small):
    """The rival does its forward pass in the same dtype, and has a scaler only for fp16."""
    if engine == "other":  # The fused engine that "auto" does not take.
        engine = "torch-fused" if device == "cpu" else pytest.importorskip("triton").__name__
    contender = Ampstep(mode, engine)
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(contender.mode[:4])
    ours, our_losses = trainer(contender, dtype, device, small)
    rival = make(BASELINE if dtype is torch.float16 else "no scaler + fused AdamW")
    theirs, their_losses = trainer(rival, dtype, device, small)
    for _ in range(3):
        ours[1]()
        theirs[1]()
    torch.testing.assert_close(our_losses, their_losses, rtol=0.02, atol=0)
    benchmark.group, benchmark.extra_info["engine"] = "training step", contender.step.engine
    race(benchmark, device, 1 if small else 15, ours, baseline=theirs)


@pytest.mark.parametrize("engine", ["auto", "torch-fused"])
@pytest.mark.parametrize("micro_batches", [1, 4])
def test_two_ranks(benchmark, engine, micro_batches, device, small):
    if device != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    benchmark.group = "separate processes"
    figures = in_subprocess(benchmark, "bench.two_ranks", device, engine, micro_batches, int(small))
    assert figures["loss"] == pytest.approx(figures["baseline_loss"], rel=0.01)


def test_quality(benchmark, name, device, small, request):
    benchmark.group, seeds = "separate processes", 1 if small else request.config.getoption("--seeds")
    figures = in_subprocess(benchmark, "bench.quality", name, device, seeds, int(small))
    assert figures["loss"] < (1.1 if small else 0.6) * math.log(256)
