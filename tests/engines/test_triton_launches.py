"""What the triton engine asks of the device: how many launches, and when the host waits."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.optim import AdamW
from torch.overrides import TorchFunctionMode

from ampstep import ClipNorm, ClipValue
from ampstep.tensors.tables import BF16, FP32
from tests.engines.twin import random_parameters
from tests.support import gradient, make_step, parameter, poisoned

kernels = pytest.importorskip("ampstep.engines.triton.kernels")
launches = pytest.importorskip("ampstep.engines.triton.launches")
triton_engine = pytest.importorskip("ampstep.engines.triton.engine")

GUARDED = ["measure", "total", "decide", "apply", "read"]


@pytest.fixture(autouse=True)
def _needs_a_gpu_or_the_interpreter(device):
    if obstacle := triton_engine.TritonEngine().why_unsupported_hardware(torch.device(device), torch.float32):
        pytest.skip(obstacle)


class Recorder(TorchFunctionMode):
    """Lists launches, and the calls that bring a tensor's values to the host."""

    READS = frozenset(["item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__array__", "__index__"])

    def __init__(self, monkeypatch):
        super().__init__()
        self.events, self._launching = [], False
        for name in ("measure", "total", "merge", "decide", "apply"):
            kernel = getattr(kernels, name)
            monkeypatch.setattr(kernels, name, _Watched(kernel, partial(self._launch, name)))

    def _launch(self, name, launch, *args, **options):
        self.events.append(name)
        self._launching = True  # The interpreter's own copies do not count.
        launch(*args, **options)
        self._launching = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in self.READS and not self._launching:
            self.events.append("read")
        return function(*args, **(kwargs or {}))

    def during(self, step, loss):
        self.events = []
        with self:
            step(loss)
        return self.events


class _Watched:
    def __init__(self, kernel, launch):
        self._kernel, self._launch = kernel, launch

    def __getitem__(self, grid):
        return partial(self._launch, self._kernel[grid])


def warmed_up(mode, tensors=2, fused=None, **options):
    parameters = random_parameters(mode, [(3,)] * tensors)
    optimizer = AdamW([{"params": parameters[:1]}, {"params": parameters[1:]}], fused=fused)
    step = make_step(optimizer, mode=mode, engine="triton", **options)

    def loss():
        return sum(gradient(p, 1) for p in parameters)

    while not step(loss()):  # The first window also has the kernels' trials.
        pass
    return step, optimizer, loss


@pytest.mark.parametrize("tensors", [2, 30])
@pytest.mark.parametrize("mode", ["fp32", "fp16-master"])
def test_an_update_is_four_launches_and_then_one_read(monkeypatch, mode, tensors):
    step, _, loss = warmed_up(mode, tensors, max_grad_norm=1.0)
    assert Recorder(monkeypatch).during(step, loss()) == GUARDED


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("options", [{}, {"clip": ClipNorm(1.0, per_group=True)}, {"weight_decay": "decouple"}])
def test_options_that_the_device_decides_alone(monkeypatch, options, fused):
    step, _, loss = warmed_up("fp16", fused=fused, **options)
    assert Recorder(monkeypatch).during(step, loss()) == GUARDED


def test_other_clipping_still_reads_only_once(monkeypatch):
    step, _, loss = warmed_up("fp16", clip=ClipValue(0.5))
    assert Recorder(monkeypatch).during(step, loss()) == ["measure", "total", "read", "decide", "apply"]


@pytest.mark.parametrize("tensors", [2, 12])
def test_accumulation_is_one_launch_a_micro_batch_and_no_read(monkeypatch, tensors):
    step, _, loss = warmed_up("bf16-master", tensors, accumulation_steps=4)
    recorder = Recorder(monkeypatch)
    assert [recorder.during(step, loss()) for _ in range(4)] == [*[["merge"]] * 3, ["merge", *GUARDED]]


@pytest.mark.parametrize("fused", [None, True], ids=["on the host", "on the device"])
def test_step_counts_stand_still_when_the_device_skips(monkeypatch, device, fused):
    step, optimizer, loss = warmed_up("fp16", fused=fused)
    counts = [state["step"] for state in optimizer.state.values()]
    events = Recorder(monkeypatch).during(step, poisoned(loss(), optimizer.param_groups[1]["params"][0], math.nan))
    assert events[:5] == GUARDED and "apply" not in events[5:]
    assert step.skips == 1 and [count.item() for count in counts] == [1, 1]
    step(loss())
    assert [(count.item(), count.device.type) for count in counts] == [(2, device if fused else "cpu")] * 2


def test_deciding_on_the_device_gives_the_bits_of_deciding_on_the_host():
    """The first update of a resumed run is decided on the host."""
    gradients = torch.randn(6, 50)

    def run(restarts):
        p = parameter(torch.ones(50))
        optimizer, step = AdamW([p], lr=0.1), None
        for g in gradients:
            if restarts or step is None:
                step = make_step(optimizer, mode="fp16", engine="triton", max_grad_norm=0.7)
            step(gradient(p, g))
        return torch.cat([p.detach(), optimizer.state[p]["exp_avg"]])

    assert torch.equal(run(restarts=True), run(restarts=False))


@pytest.mark.parametrize("kind", [FP32, BF16])
def test_offsets_are_64_bit(device, kind):
    """The tensor is said to start 2**33 elements before its memory does, and only the chunk that exists is run."""
    first, values = 2**33, torch.full((1500,), 2.0, dtype=torch.float32 if kind == FP32 else torch.bfloat16)
    tables = np.array([0, first, 1500]), np.array([values.data_ptr() - first * values.itemsize])
    partials = torch.zeros(2, dtype=torch.float64)
    launches.measure(kind, True).launch(1, *launches.upload(values.device, *tables), partials)
    assert partials.tolist() == [6000, 2]
