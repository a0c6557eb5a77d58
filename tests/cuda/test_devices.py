"""Models that are spread over devices, and CUDA's own rules."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

from ampstep import ClipNorm, OptimizerStep, cast_model
from tests.engines.twin import Twin, random_parameters
from tests.support import assert_same, gradient, make_step, mlp, mlp_loss, parameter, weight_dtype, weights

pytestmark = pytest.mark.cuda_only
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


class Spread(nn.Module):
    def __init__(self, *devices):
        super().__init__()
        self.parts = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)).to(device) for device in devices
        )

    def forward(self, x):
        return [part(x.to(part[0].weight.device)) for part in self.parts]


@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")], ids="-".join)
def test_autocast_covers_every_device(mode, devices):
    model = cast_model(Spread(*devices), weight_dtype(mode))
    step = make_step(SGD(model.parameters()), model, mode=mode)
    with step.autocast():
        outputs = model(torch.ones(2, 4))
        assert step(sum(each.float().mean().cpu() for each in outputs)).updated
    expected = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(mode[:4], torch.float32)
    assert [each.dtype for each in outputs] == [expected] * 2
    assert not torch.is_autocast_enabled("cpu") and not torch.is_autocast_enabled("cuda")


@pytest.mark.parametrize("devices", [("cuda",), ("cpu", "cuda"), ("cuda", "cpu")], ids="-".join)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_cast_model_with_a_layer_norm_runs_outside_autocast(devices, dtype):
    model, x = Spread(*devices), torch.randn(2, 4)
    expected = model(x)
    torch.testing.assert_close([each.float() for each in cast_model(model, dtype)(x)], expected, rtol=0, atol=0.05)


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("order", [2, 1, 3])
@pytest.mark.parametrize(
    "devices", [("cpu", "cuda"), ("cuda", "cpu"), pytest.param(("cuda:1", "cuda:0"), marks=two_gpus)], ids="-".join
)
def test_parameters_on_several_devices(mode, devices, order, fused):
    ours = [nn.Parameter(torch.ones(2, device=device, dtype=weight_dtype(mode))) for device in devices]
    exact = [torch.ones(2, dtype=torch.float64, device="cpu", requires_grad=True) for _ in devices]
    make = partial(AdamW, lr=0.125, eps=0.5)
    step, reference = make_step(make(ours, fused=fused), mode=mode, clip=ClipNorm(2.0, order)), make(exact)
    for update in range(3):
        slopes = [torch.tensor([1.0, -2.0 - update], device="cpu"), torch.tensor([3.0, 0.5], device="cpu")]
        step(sum((p.float() * slope.to(p.device)).sum().cpu() for p, slope in zip(ours, slopes, strict=True)))
        for each, slope in zip(exact, slopes, strict=True):
            each.grad = slope.double()
        nn.utils.clip_grad_norm_(exact, 2.0, order)
        reference.step()
    torch.testing.assert_close([each.cpu().double() for each in weights(step)], exact, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "devices", [("cpu", "cuda"), ("cuda", "cpu"), pytest.param(("cuda:0", "cuda:1"), marks=two_gpus)], ids="-".join
)
def test_an_optimizer_on_each_device(mode, devices):
    a, b = (nn.Parameter(torch.zeros(1, device=device, dtype=weight_dtype(mode))) for device in devices)
    step = make_step([SGD([a], lr=1), SGD([b], lr=1)], mode=mode, max_grad_norm=2.5)
    for _ in range(3):
        step(3 * a.float().sum().cpu() + 4 * b.float().sum().cpu())
    assert [each.item() for each in weights(step)] == pytest.approx([-4.5, -6])


def test_decay_under_a_16_bit_default_dtype():
    p = parameter([1.0])
    step = OptimizerStep(SGD([p], lr=2.0**-12), weight_decay=1.0)
    torch.set_default_dtype(torch.bfloat16)
    try:
        for _ in range(3):
            step(gradient(p, 0))
    finally:
        torch.set_default_dtype(torch.float32)
    assert p.item() == pytest.approx((1 - 2.0**-12) ** 3)


def test_an_infinite_weight_that_comes_with_a_checkpoint():
    p = parameter([1.0, 1.0])
    step = OptimizerStep(AdamW([p]))
    step(p[1])
    step.load_state_dict(step.state_dict())
    p.data[0] = -torch.inf
    for _ in range(2):
        step(p[1])
    assert p[0].item() == -torch.inf


@two_gpus
def test_a_gpu_that_is_not_the_current_one(engine):
    with torch.device("cuda:1"):
        twin = Twin(random_parameters("bf16-master"), partial(SGD, lr=0.1), "bf16-master", engine)
        for shares in ((1,), (1,), (1, 3)):
            twin.update(shares)
    assert torch.cuda.current_device() == 0


def test_changing_streams(engine):
    twin = Twin(random_parameters("bf16-master"), partial(AdamW, lr=0.1, eps=1e-2), "bf16-master", engine)
    for _ in range(3):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            twin.update(shares=(1, 3))


@pytest.mark.parametrize("shared_on", ["cuda", "cpu"])
def test_a_cast_worker_of_a_shared_model(mode, shared_on):
    """Its norm is fp32 and the rest is not. Before torch 2.11, one `_foreach_copy_` into both corrupts memory."""
    shared, own = mlp().to(shared_on), mlp(mode, seed=1)
    before = copy.deepcopy(shared)
    step = make_step(SGD(shared.parameters(), lr=0.1), own, mode=mode, shared_model=shared)
    for index in range(3):
        assert step(mlp_loss(step, own, index)).updated
    for ours, theirs, start in zip(own.parameters(), shared.parameters(), before.parameters(), strict=True):
        assert torch.equal(ours, theirs.to(ours)) and not torch.equal(theirs, start)


def test_torchs_own_default_device(mode, engine):
    def run():
        model = mlp(mode)
        step = make_step(AdamW(model.parameters()), model, mode=mode, engine=engine, max_grad_norm=0.1)
        for index in range(3):
            step(mlp_loss(step, model, index))
        return weights(step)

    expected = run()
    with torch.device("cuda"):
        torch.testing.assert_close(run(), expected, rtol=0, atol=1e-6)


def test_the_optimizer_can_go_on_by_itself():
    """Its step counts stay where torch expects them, and no option is changed."""
    p, q = parameter([1.0]), parameter([1.0])
    ours, plain = AdamW([p], lr=0.125), AdamW([q], lr=0.125)
    step = OptimizerStep(ours)
    for update in range(4):
        if update < 3:
            step(gradient(p, update + 1))
        else:
            gradient(p, update + 1).backward()
            ours.step()
        q.grad = torch.full_like(q, update + 1)
        plain.step()
    assert_same(ours.state_dict()["param_groups"], plain.state_dict()["param_groups"])
    assert ours.state[p]["step"].is_cpu and ours.state[p]["step"].item() == 4
    assert p.item() == pytest.approx(q.item(), abs=2e-5)
