import math
import random

import pytest
import torch
from torch.amp import GradScaler
from torch.optim import SGD

from ampstep import LossScale, OptimizerStep
from tests.support import gradient, parameter, poisoned


def scales(loss_scale, overflows):
    p = parameter([0.0])
    step = OptimizerStep(SGD([p], lr=0), precision="fp16", loss_scale=loss_scale, max_consecutive_skips=None)
    for overflow in overflows:
        assert step(poisoned(gradient(p, 1), p) if overflow else gradient(p, 1)).skipped == bool(overflow)
        yield step.loss_scale


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("own_scaler", [False, True])
def test_it_moves_as_grad_scaler_does(seed, own_scaler, device):
    draw = random.Random(seed)
    settings = {
        "init_scale": draw.choice([2.0**16, 12345.678]),
        "growth_factor": draw.choice([2.0, 1.1, 3.7]),
        "backoff_factor": draw.choice([0.5, 0.9, 0.37]),
        "growth_interval": draw.choice([1, 2, 5]),
    }
    overflows = [draw.random() < 0.3 for _ in range(80)]
    given = GradScaler(device, **settings) if own_scaler else LossScale(**settings, min_scale=1e-30, max_scale=math.inf)
    reference, q = GradScaler(device, **settings), parameter([0.0])
    optimizer, compared = SGD([q], lr=0), 0
    for overflow, scale in zip(overflows, scales(given, overflows), strict=True):
        optimizer.zero_grad()
        reference.scale(gradient(q, math.inf if overflow else 1)).backward()
        reference.step(optimizer)
        reference.update()
        if own_scaler and not 1 <= reference.get_scale() <= 2**32:
            break
        assert scale == reference.get_scale()
        assert not own_scaler or given.state_dict() == reference.state_dict()
        compared += 1
    assert compared >= 10


def test_it_stays_within_its_bounds():
    bounded = LossScale(4.0, growth_interval=1, min_scale=2.0, max_scale=8.0)
    assert list(scales(bounded, [0, 0, 1, 1, 1])) == [8, 8, 4, 2, 2]


def test_a_scale_that_starts_outside_its_bounds_only_moves_towards_them():
    assert list(scales(LossScale(0.25, growth_interval=1), [1, 0])) == [0.25, 0.5]
    assert list(scales(LossScale(2.0**40, growth_interval=1), [0, 1])) == [2**40, 2**39]


def test_hysteresis_waits_for_overflows_in_a_row():
    assert list(scales(LossScale(64.0, hysteresis=2), [1, 0, 1, 1, 1, 0, 1])) == [64, 64, 64, 32, 16, 16, 16]


def test_a_static_scale_never_moves():
    assert list(scales(128, [1, 0, 1])) == [128] * 3


def test_one_loss_scale_object_configures_independent_steps():
    settings = LossScale(64.0)
    assert list(scales(settings, [1])) == list(scales(settings, [1])) == [32]


@pytest.mark.parametrize("used_before", [False, True])
def test_a_grad_scaler_is_followed_when_the_user_loads_or_moves_it(device, used_before):
    p, scaler = parameter([0.0]), GradScaler(device, init_scale=8.0)
    if used_before:
        scaler.scale(torch.ones(1))
    step = OptimizerStep(SGD([p], lr=1), loss_scale=scaler)
    assert step.precision == "fp16" and step(gradient(p, 1)).loss_scale == 8
    scaler.load_state_dict({**scaler.state_dict(), "scale": 1024.0, "_growth_tracker": 1999})
    assert step(gradient(p, 1)).loss_scale == 1024
    assert step.loss_scale == scaler.get_scale() == 2048 and p.item() == -2
    scaler.scale(torch.ones(1))
    scaler.update(4.0)
    assert step.loss_scale == 4


def test_a_window_keeps_the_scale_that_it_opened_with(device):
    p, scaler = parameter([0.0]), GradScaler(device, init_scale=8.0)
    step = OptimizerStep(SGD([p], lr=1), loss_scale=scaler, accumulation_steps=2)
    step(gradient(p, 1))
    scaler.load_state_dict({**scaler.state_dict(), "scale": 64.0})
    assert step(gradient(p, 3)).loss_scale == 8 and p.item() == -2


def test_a_disabled_grad_scaler_means_no_scale():
    p = parameter([0.0])
    assert OptimizerStep(SGD([p], lr=1), loss_scale=GradScaler(enabled=False)).precision == "fp32"
    step = OptimizerStep(SGD([p], lr=1), precision="fp16", loss_scale=GradScaler(enabled=False))
    assert step.loss_scale == 1 and step(poisoned(gradient(p, 1), p)).reason == "nonfinite_grad"


def test_the_scale_saves_gradients_that_fp16_would_lose():
    for loss_scale, expected in ((1.0, 0), (None, 2.0**-30)):
        p = parameter([0.0], "fp16-master")
        assert OptimizerStep(SGD([p], lr=1), loss_scale=loss_scale)(gradient(p, 2.0**-30)).grad_norm == expected


def test_an_fp16_loss_overflows_once_at_the_first_scale():
    p = parameter([0.0], "fp16-master")
    step = OptimizerStep(SGD([p], lr=1))
    assert [step(p.sum()).reason for _ in range(2)] == ["overflow", None] and p.item() == -1
