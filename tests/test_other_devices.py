"""Devices that have no fp64, and whose `data_ptr()` may be no address. They are simulated."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

from ampstep import EMA, ClipNorm, Compact, OptimizerStep, cast_model
from ampstep.gradients.closed_window import unshare
from ampstep.tensors.devices import widest_float
from ampstep.tensors.transfers import upload
from tests.simulated_device import simulated
from tests.support import MASTER_MODES, Looking, make_step, weight_dtype, weights

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def mps():
    with simulated("mps") as device:
        yield device


@pytest.fixture(params=["mps", "xpu"])
def gpu(request):
    with simulated(request.param) as device:
        yield device


def ones(size, device, mode="fp32"):
    return nn.Parameter(torch.ones(size, dtype=weight_dtype(mode), device=device))


def on_host(tensors):
    return [each.detach().cpu().double() for each in tensors]


def test_the_simulation(mps):
    first, second = torch.ones(64, device=mps), torch.ones(64).to(mps)
    assert (first + second).device == mps and first.cpu().is_cpu and second.data_ptr() == first[4:].data_ptr()
    for mistake in (first.double, partial(first.to, "cpu", torch.float64), partial(first.add, torch.ones(64))):
        with pytest.raises((TypeError, RuntimeError), match="mps"):
            mistake()


@pytest.mark.parametrize("storage", [None, Compact(32, 32)], ids=["whole", "split"])
@pytest.mark.parametrize("mode", MASTER_MODES)
def test_each_weight_has_its_own_master(mps, mode, storage):
    ours = [ones(64, mps, mode) for _ in range(3)]
    step = make_step(SGD(ours, lr=2.0**-14), mode=mode, storage=storage)
    for _ in range(2):
        step(sum(index * p.float().sum() for index, p in enumerate(ours)))
    with step.fp32_weights():
        assert [set(p.tolist()) for p in ours] == [{1 - index * 2.0**-13} for index in range(3)]


def test_weights_on_one_buffer_share_a_master(mps):
    memory, other = torch.ones(64, dtype=torch.bfloat16, device=mps), ones(64, mps, "bf16-master")
    low, high = nn.Parameter(memory[:40]), nn.Parameter(memory[24:])
    step = OptimizerStep(SGD([low, other, high], lr=2.0**-14))
    step(low.float().sum() + 2 * high.float().sum() + 4 * other.float().sum())
    moved = [((1 - each) * 2**14).tolist() for each in weights(step)]
    assert moved == [[1] * 24 + [3] * 16, [4] * 64, [3] * 16 + [2] * 24]


def test_a_cast_ties_only_what_was_tied(mps):
    """The first and the second have the same `data_ptr()`."""
    first, second = torch.zeros(8, device=mps)[4:], torch.ones(4, device=mps)
    model = cast_model(nn.ParameterList(map(nn.Parameter, (first, second, second.detach()))), torch.bfloat16)
    model[2].data.add_(1)
    assert first.data_ptr() == second.data_ptr() and [p.tolist() for p in model] == [[0] * 4, [2] * 4, [2] * 4]


def test_data_that_is_assigned_at_the_masters_data_ptr(mps):
    earlier, p = torch.full((64,), 3.0, device=mps), ones(4, mps, "bf16-master")
    step = OptimizerStep(SGD([p]))
    with step.fp32_weights():
        start = (p.data_ptr() - earlier.data_ptr()) // 4
        assert earlier[start:].data_ptr() == p.data_ptr()
        p.data = earlier[start : start + 4]
    assert p.tolist() == [3] * 4


def test_only_gradients_that_overlap_are_copied(mps):
    first, second = torch.ones(64, device=mps), torch.ones(64, device=mps)
    given = [first[:40], second, first[24:]]
    unshare(found := list(given))
    assert [one is other for one, other in zip(found, given, strict=True)] == [True, True, False]


def test_an_xpu_keeps_fp64_if_it_has_that():
    with simulated("xpu", has_fp64=True) as device:
        assert widest_float(device) is upload([0.1], torch.float64, device).dtype is torch.float64


LOSSES = {
    "on the device": lambda loss, index: loss,
    "on the CPU": lambda loss, index: loss.cpu(),
    "in fp64": lambda loss, index: loss.cpu().double(),
    "here and there": lambda loss, index: loss.cpu().double() if index % 3 else loss,
    "in parts": lambda loss, index: [loss / 2, loss.cpu().double() / 2],
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("mode", "order"), [("fp32", 2), ("fp16", 1), ("bf16-master", 3), ("fp16-master", math.inf)])
@pytest.mark.parametrize("second_on", ["the device", "cpu"])
def test_training_without_fp64(gpu, mode, loss, order, second_on):
    ours = [ones(2, device, mode) for device in (gpu, "cpu" if second_on == "cpu" else gpu)]
    exact = [torch.ones(2, dtype=torch.float64, requires_grad=True) for _ in ours]
    make = partial(AdamW, lr=0.125, eps=0.5)
    step, reference = make_step(make(ours), mode=mode, clip=ClipNorm(2.0, order), accumulation_steps=2), make(exact)
    for index in range(4):
        slopes = [torch.tensor([1.0, -2.0 - index]), torch.tensor([3.0, 0.5])]
        total = sum((p.float() * slope.to(p.device)).sum().to(gpu) for p, slope in zip(ours, slopes, strict=True))
        result = step(LOSSES[loss](total, index))
        sum((p * slope).sum() / 2 for p, slope in zip(exact, slopes, strict=True)).backward()
        if index % 2:
            assert result.grad_norm == pytest.approx(torch.cat([p.grad for p in exact]).norm().item())
            nn.utils.clip_grad_norm_(exact, 2.0, order)
            reference.step()
            reference.zero_grad()
    torch.testing.assert_close(on_host(weights(step)), exact, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("size", "order"), [(1e20, 2), (1e37, 2), (1e20, 3), (1e6, 8), (1e-8, 8)])
def test_gradients_whose_powers_do_not_fit_fp32_are_clipped(gpu, size, order):
    p = nn.Parameter(torch.zeros(4, device=gpu))
    limit = min(1.0, size)
    result = OptimizerStep(SGD([p], lr=1), clip=ClipNorm(limit, order))(p.sum() * size)
    expected = -size * limit / (size * 4 ** (1 / order) + 1e-6)
    assert result.grad_norm == pytest.approx(2 * size) and p.tolist() == pytest.approx([expected] * 4, rel=1e-5)


def test_an_infinite_gradient_is_skipped(gpu):
    p = ones(2, gpu)
    p.register_hook(lambda grad: grad * math.inf)
    assert OptimizerStep(SGD([p], lr=1))(p.sum()).reason == "nonfinite_grad" and p.tolist() == [1, 1]


@pytest.mark.parametrize("storage", [None, Compact(32, 16)], ids=["whole", "compact"])
def test_hooks_a_diagnosis_and_a_resume_in_mid_window(gpu, storage):
    def build(device):
        p, ema = ones(4, device, "bf16-master"), EMA(0.5)
        return p, OptimizerStep(SGD([p], lr=0.25), accumulation_steps=2, hooks=[Looking(), ema], storage=storage)

    p, step = build("cpu")
    step(p.float().sum())
    state, (p, step) = step.state_dict(), build(gpu)
    step.load_state_dict(state)
    assert "group0.param0" in str(step.diagnose())
    result = step(3 * p.float().sum())
    assert (result.loss, result.grad_norm, p.tolist()) == (8, 4, [0.5] * 4)
