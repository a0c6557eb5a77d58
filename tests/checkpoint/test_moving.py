"""Between engines, devices and modes; in from a plain loop, and out to one."""

import copy
import logging

import pytest
import torch
from torch.optim import SGD, AdamW

from ampstep import LossScale, OptimizerStep, cast_model
from tests.checkpoint.runs import Run
from tests.support import (
    MASTER_MODES,
    MODES,
    assert_same,
    gradient,
    make_step,
    mlp,
    parameter,
    through_a_file,
    weight_dtype,
    weights,
    without_masters,
)

ORDERS = [("model", "step"), ("step", "model")]


@pytest.mark.all_engines
@pytest.mark.parametrize("towards_torch", [False, True])
def test_between_engines(mode, engine, towards_torch):
    first, second = (engine, "torch") if towards_torch else ("torch", engine)
    run = Run(mode, first).train(0, 7)
    saved = run.save()
    resumed = Run(mode, second, seed=1).load(saved)
    assert_same(resumed.step.state_dict(), saved["step"])
    torch.testing.assert_close(weights(resumed.train(7, 9).step), weights(run.train(7, 9).step))
    assert resumed.step.engine == second


def test_between_fused_and_plain_optimizers(mode):
    def build(fused):
        return Run(mode, optimizer=lambda model: AdamW(model.parameters(), lr=0.02, fused=fused))

    for fused in (False, True):
        run = build(fused).train(0, 7)
        resumed = build(not fused).load(run.save())
        assert resumed.optimizer.param_groups[0]["fused"] is not fused
        torch.testing.assert_close(weights(resumed.train(7, 9).step), weights(run.train(7, 9).step))


@pytest.mark.cuda_only
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")])
def test_between_devices(mode, devices):
    with torch.device(devices[0]):
        run = Run(mode).train(0, 7)
        saved, expected = run.save(), weights(run.train(7, 9).step)
    with torch.device(devices[1]):
        resumed = Run(mode).load(saved)
        assert_same(resumed.step.state_dict(), saved["step"])
        found = weights(resumed.train(7, 9).step)
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-3, check_device=False)


def exact_run(mode, engine):
    """Momentum SGD whose gradients are exact in 16 bits, and whose weight is not."""
    model = torch.nn.ParameterList([parameter([1.0], mode)])
    optimizer = SGD(model.parameters(), lr=2**-14, momentum=0.5)
    return model, make_step(optimizer, model, mode=mode, engine=engine, accumulation_steps=2)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("new_mode", MODES)
def test_between_any_two_modes_in_mid_window(mode, new_mode, order, engine):
    model, step = exact_run(mode, engine)
    for g in (1, 3, 8):
        step(gradient(model[0], g))
    saved = through_a_file({"model": model.state_dict(), "step": step.state_dict()})
    model, step = exact_run(new_mode, engine)
    model[0].data.fill_(5)
    for name in order:
        if name == "step":
            step.load_state_dict(saved[name])
        elif mode in MASTER_MODES:
            model.load_state_dict(saved[name])
        else:
            with step.fp32_weights():
                model.load_state_dict(saved[name])
    result = step(gradient(model[0], 2), weight=2)
    # The mean gradients are 2 and 4, so the momentum is 2 and then 5.
    assert result.grad_norm == pytest.approx(4) and step.updates == 2
    assert weights(step)[0].item() == pytest.approx(1 - 7 * 2**-14, abs=1e-7)


@pytest.mark.parametrize("mode", MASTER_MODES)
@pytest.mark.parametrize("order", ORDERS)
def test_masters_to_fp32_and_back_loses_no_bit(mode, order):
    run = Run(mode).train(0, 9)
    wide = Run("fp32", seed=1).load(run.save(), order)
    assert_same(list(wide.model.parameters()), weights(run.step))
    assert_same(wide.optimizer.state_dict(), without_masters(run.optimizer.state_dict()))
    saved, back = wide.save(), Run(mode, seed=2)
    with back.step.fp32_weights():
        back.model.load_state_dict(saved["model"])
    back.step.load_state_dict(saved["step"])
    for part in ("model", "masters", "optimizers", "ema", "clip"):
        assert_same(back.observed()[part], run.observed()[part])


@pytest.mark.parametrize("order", ORDERS)
def test_fp32_weights_that_are_loaded_plainly_become_the_masters(order):
    run = Run("fp32").train(0, 9)
    resumed = Run("bf16-master", seed=1).load(run.save(), order)
    assert_same(weights(resumed.step)[0], run.model[0].weight.detach())


@pytest.mark.parametrize("new_mode", ["fp32", "bf16-master"])
def test_an_edit_after_changing_mode_is_kept(new_mode, engine):
    model, step = exact_run("fp16-master", engine)
    for _ in range(2):
        step(gradient(model[0], 1))
    saved = step.state_dict()
    model, step = exact_run(new_mode, engine)
    step.load_state_dict(saved)
    model[0].data.fill_(3)
    for _ in range(2):
        step(gradient(model[0], 0))
    assert weights(step)[0].item() == 3 - 2**-15


def test_a_step_without_a_model_gets_its_masters_at_the_first_update():
    p, q = parameter([1.0], "bf16-master"), parameter([5.0])
    step, resumed = OptimizerStep(SGD([p], lr=2**-14)), OptimizerStep(SGD([q], lr=2**-14))
    step(gradient(p, 1))
    resumed.load_state_dict(step.state_dict())
    q.data.copy_(p)
    resumed(gradient(q, 1))
    assert q.item() == 1 - 2**-13


def test_a_frozen_parameter_of_another_16_bit_dtype_is_no_obstacle():
    model = mlp("bf16-master", 1)
    cast_model(model[3], torch.float32)
    model[0].requires_grad_(False)
    run = Run("bf16-master").train(0, 6)
    resumed = Run("fp32", model=model).load(run.save())
    assert_same(resumed.model[3].weight.detach(), weights(run.step)[4])
    assert_same(resumed.model[0].weight, run.model[0].weight)


def test_the_scale_moves_only_into_a_dynamic_one():
    saved = Run("fp16", loss_scale=LossScale(init_scale=8.0)).save()
    assert Run("fp16-master").load(saved).step.loss_scale == 8
    assert Run("fp16", loss_scale=32).load(saved).step.loss_scale == 32
    assert Run("bf16").load(saved).step.loss_scale == 1
    assert Run("fp16").load(Run("bf16").save()).step.loss_scale == 64


class OldLoop:
    """Plain torch, with gradients that are exact in every mode."""

    def __init__(self, device):
        self.model = mlp()
        self.optimizer = AdamW(self.model.parameters(), lr=0.01)
        self.scaler = torch.amp.GradScaler(device, init_scale=8.0, growth_interval=4)

    def train(self, indices):
        for index in indices:
            self.scaler.scale(exact_loss(self.model, index)).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()


def exact_loss(model, index):
    generator = torch.Generator().manual_seed(index)
    draws = [torch.randint(-99, 99, p.shape, generator=generator, device="cpu") for p in model.parameters()]
    return sum(gradient(p, g.to(p.device) / 64) for p, g in zip(model.parameters(), draws, strict=True))


@pytest.mark.parametrize("when", ["before the cast", "after the step is built"])
def test_arriving_from_an_old_loop(mode, engine, when, device):
    old = OldLoop(device)
    old.train(range(3))
    saved = through_a_file({name: getattr(old, name).state_dict() for name in ("model", "optimizer", "scaler")})
    model = mlp(seed=1)
    optimizer, scaler = AdamW(model.parameters(), lr=1.0), torch.amp.GradScaler(device)

    def load():
        optimizer.load_state_dict(saved["optimizer"])
        scaler.load_state_dict(saved["scaler"])

    if when == "before the cast":
        load()
    step = OptimizerStep(
        optimizer, cast_model(model, weight_dtype(mode)), precision=mode, loss_scale=scaler, engine=engine
    )
    if when == "after the step is built":
        load()
    with step.fp32_weights():
        model.load_state_dict(saved["model"])
    assert_same(without_masters(optimizer.state_dict()), old.optimizer.state_dict())
    old.train(range(3, 6))
    for index in range(3, 6):
        step(exact_loss(model, index))
    assert scaler.state_dict() == old.scaler.state_dict() and step.loss_scale == 16
    torch.testing.assert_close(
        weights(step), list(old.model.parameters()), rtol=0, atol=0 if engine == "torch" else 1e-6
    )


def test_state_that_torch_has_rounded_is_a_warning(caplog, device):
    old = OldLoop(device)
    old.train(range(3))
    model = mlp("bf16-master")
    optimizer = AdamW(model.parameters())
    optimizer.load_state_dict(old.optimizer.state_dict())
    with caplog.at_level(logging.WARNING, "ampstep"):
        OptimizerStep(optimizer, model)
    assert "load it after building the step" in caplog.text
    assert optimizer.state[model[0].weight]["exp_avg"].dtype is torch.float32


def test_leaving_for_a_plain_loop(mode, engine, device):
    model = mlp(mode)
    optimizer = AdamW(model.parameters(), lr=0.01)
    step = make_step(optimizer, model, mode=mode, engine=engine)
    for index in range(3):
        step(exact_loss(model, index))
    with step.fp32_weights():
        saved = through_a_file({"model": copy.deepcopy(model.state_dict()), "optimizer": optimizer.state_dict()})
    plain = OldLoop(device)
    plain.model.load_state_dict(saved["model"])
    plain.optimizer.load_state_dict(saved["optimizer"])
    plain.train(range(3, 6))
    for index in range(3, 6):
        step(exact_loss(model, index))
    expected = list(plain.model.parameters())
    torch.testing.assert_close(weights(step), expected, rtol=0, atol=0 if engine == "torch" else 1e-6)
