"""One read from the device per update, no graph kept, and no state outside the step."""

import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode

from ampstep import EMA, AdaptiveClip, ClipNorm, ClipValue, GradNormLogger, History
from tests.support import make_step, mlp, mlp_loss

READS = {"item", "tolist", "numpy", "cpu", "equal", "__bool__", "__float__", "__int__", "__array__"}


class CountReads(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.reads = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.reads += function.__name__ in READS
        return function(*args, **kwargs or {})


OPTIONS = {
    "plain": lambda device: {},
    "norm": lambda device: {"max_grad_norm": 0.1, "weight_decay": "decouple"},
    "value": lambda device: {"clip": ClipValue(0.01)},
    "1-norm": lambda device: {"clip": ClipNorm(0.1, 1, per_group=True)},
    "adaptive": lambda device: {"clip": AdaptiveClip()},
    "hooks": lambda device: {"hooks": [GradNormLogger(lambda *_: None), EMA(0.9), History()]},
    "scaler": lambda device: {"loss_scale": used_scaler(device)},
}


def used_scaler(device):
    scaler = torch.amp.GradScaler(device, init_scale=4.0)
    scaler.scale(torch.ones(1))
    return scaler


@pytest.mark.parametrize("options", OPTIONS)
def test_an_update_reads_once_and_other_micro_batches_never(mode, engine, options, device):
    model = mlp(mode)
    # Fused: torch's other implementations read their step counts, which are on the host.
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    step = make_step(optimizer, model, mode=mode, engine=engine, accumulation_steps=3, **OPTIONS[options](device))
    reads = []
    for index in range(6):
        loss = mlp_loss(step, model, index)
        with CountReads() as counter:
            step(loss, weight=index + 1)
        reads.append(counter.reads)
    # On a GPU the first update reads more, though it waits only once: see tests/cuda.
    assert reads[:2] + reads[3:] == [0, 0, 0, 0, 1] and (reads[2] == 1 or device != "cpu") and step.updates == 2


def test_no_loss_or_gradient_is_kept(mode, engine):
    model, seen = mlp(mode), []
    step = make_step(torch.optim.AdamW(model.parameters()), model, mode=mode, engine=engine, accumulation_steps=2)
    model[0].weight.register_post_accumulate_grad_hook(lambda p: seen.append(weakref.ref(p.grad)))
    gc.disable()
    try:
        for index in range(2):
            loss = mlp_loss(step, model, index)
            step(loss, retain_graph=True)
            kept = weakref.ref(loss)
            del loss
            assert kept() is None
        assert [gradient() for gradient in seen] == [None, None]
    finally:
        gc.enable()


@pytest.mark.cpu_only
def test_importing_changes_nothing_and_imports_no_extras():
    script = """
import logging, signal, sys, threading, torch
def state():
    return (torch.get_num_threads(), threading.active_count(), signal.getsignal(2), logging.root.handlers[:],
            torch.get_rng_state().tolist(), dict(vars(torch.optim.Optimizer)), dict(vars(torch.Tensor)))
before, modules = state(), set(sys.modules)
import ampstep
assert state() == before
extras = {"numba", "triton", "apex", "matplotlib", "accelerate", "lightning", "transformers"}
print(sorted(extras & (set(sys.modules) - modules)))
"""
    assert subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout == "[]\n"
