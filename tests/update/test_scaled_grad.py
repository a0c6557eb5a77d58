"""`step.grad`, and two steps in one loop."""

import math

import pytest
import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import SGD

from ampstep import LossScale, OptimizerStep, cast_model
from tests.support import gradient, make_step, mlp, parameter, poisoned, weight_dtype, weights

TOLERANCE = {"fp32": 1e-6, "fp16": 2e-3, "bf16": 2e-2}


def plain_grad(outputs, inputs, create_graph):
    return torch.autograd.grad(outputs.sum(), inputs, create_graph=create_graph)


def penalty(model, x, grad):
    x = x.detach().requires_grad_()
    (slope,) = grad(model(x), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def test_a_penalty_and_its_update_equal_those_of_fp32(mode, engine):
    model, reference = mlp(mode), mlp(mode).float()
    step = make_step(SGD(model.parameters(), lr=0.1), model, mode=mode, engine=engine, accumulation_steps=2)
    plain = SGD(reference.parameters(), lr=0.1)
    for _ in range(3):
        plain.zero_grad()
        for share in (1, 3):
            x = torch.randn(8, 6)
            with step.autocast():
                ours = penalty(model, x, step.grad)
            step(ours, weight=share)
            theirs = penalty(reference, x, plain_grad)
            (theirs * share / 4).backward()
            assert ours.item() == pytest.approx(theirs.item(), abs=TOLERANCE[mode[:4]])
        plain.step()
    assert step.updates == 3
    torch.testing.assert_close(weights(step), list(reference.parameters()), rtol=0, atol=TOLERANCE[mode[:4]])


@pytest.mark.parametrize("mode", ["fp16", "fp16-master"])
def test_a_gradient_below_the_range_of_fp16_survives(mode):
    p = parameter([2.0**-14], mode)
    step = make_step(SGD([p]), mode=mode, loss_scale=2.0**15)
    x = torch.ones(1, dtype=torch.float16, requires_grad=True)
    (slope,) = step.grad(x * p.half() * 2.0**-14, x)
    assert slope.dtype is torch.float32 and slope.item() == 2.0**-28 and not slope.requires_grad


def test_several_outputs_and_inputs_and_no_gradient_is_left(mode):
    a, b = parameter([1.0, 2.0], mode), parameter([3.0], mode)
    step = make_step(SGD([a, b], lr=1), mode=mode)
    found = step.grad([a * b, b.square()], iter([a, b]))
    assert [each.tolist() for each in found] == [[3, 3], [9]] and a.grad is None and step.pending == 0
    assert step(gradient(b, 1)) and (a.tolist(), b.item()) == ([1, 2], 2)


@pytest.mark.parametrize("arguments", [([], "p"), ("p", []), (1.0, "p"), ("p", [None])])
def test_what_is_not_tensors_is_refused(arguments):
    p = parameter([1.0])
    with pytest.raises((TypeError, ValueError), match="must be a tensor or a non-empty sequence"):
        OptimizerStep(SGD([p])).grad(*(p if each == "p" else each for each in arguments))


@pytest.mark.parametrize("mode", ["fp16", "fp16-master"])
@pytest.mark.parametrize("as_closure", [False, True])
def test_a_penalty_that_overflows_lowers_the_scale_until_it_fits(mode, engine, as_closure):
    p = parameter([4.0], mode)
    step = OptimizerStep(SGD([p], lr=0.125), precision=mode, engine=engine, on_nonfinite="raise")
    x = torch.ones(1, requires_grad=True)

    def loss():
        return step.grad(x.half() * p.half(), x, create_graph=True)[0].square().sum()

    reasons = [step(loss if as_closure else loss()).reason for _ in range(5)]
    # The slope of 4 fits from a scale of 2**13 on, and the penalty's gradient of 8 from 2**12.
    assert reasons == ["overflow"] * 4 + [None] and step.loss_scale == 2**12 and p.item() == 3


def test_a_forward_pass_that_is_not_finite_is_not_blamed_on_the_scale():
    p = parameter([4.0])
    step = make_step(SGD([p]), mode="fp16")
    x = torch.full((1,), math.nan, requires_grad=True)
    (slope,) = step.grad(x.square() * p, x, create_graph=True)
    assert step(slope.sum()).reason == "nonfinite_loss" and step.loss_scale == 16


def gan(dtype):
    torch.manual_seed(0)
    pair = [nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, outputs)) for outputs in (2, 1)]
    return [cast_model(each, dtype) for each in pair]


def test_a_gan_on_one_scaler_equals_a_plain_fp32_loop(mode, engine, device):
    generator, critic = gan(weight_dtype(mode))
    references = plain_generator, plain_critic = [each.float() for each in gan(weight_dtype(mode))]
    # The scale doubles in the middle of the other step's window, again and again.
    scaler = GradScaler(device, init_scale=4.0, growth_interval=2)
    options = {"precision": mode, "engine": engine, "loss_scale": scaler}
    generator_step = OptimizerStep(SGD(generator.parameters(), lr=0.1), generator, accumulation_steps=2, **options)
    critic_step = OptimizerStep(SGD(critic.parameters(), lr=0.1), critic, **options)
    for index in range(6):
        noise, real = torch.randn(8, 2), torch.randn(8, 2) + 1
        with critic_step.autocast():
            # Not detached: the gradient that this leaves on the generator must not count.
            loss = critic(generator(noise)).mean() - critic(real).mean() + penalty(critic, real, critic_step.grad)
        assert critic_step(loss)
        with generator_step.autocast():
            loss = -critic(generator(noise)).mean()
        generator_step(loss)

        loss = plain_critic(plain_generator(noise)).mean() - plain_critic(real).mean()
        descend(plain_critic, [loss + penalty(plain_critic, real, plain_grad)])
        if index % 2 == 0:
            first = torch.autograd.grad(-plain_critic(plain_generator(noise)).mean(), plain_generator.parameters())
        else:
            descend(plain_generator, [-plain_critic(plain_generator(noise)).mean()], first)
    assert scaler.get_scale() == critic_step.loss_scale == generator_step.loss_scale == 4 * 2**4
    for step, reference in zip((generator_step, critic_step), references, strict=True):
        torch.testing.assert_close(weights(step), list(reference.parameters()), rtol=0, atol=TOLERANCE[mode[:4]])


def descend(model, loss, earlier=None):
    gradients = torch.autograd.grad(loss, model.parameters())
    for p, now, before in zip(model.parameters(), gradients, earlier or gradients, strict=True):
        p.data -= 0.1 * (now + before) / 2


@pytest.mark.parametrize("mode", ["fp16", "fp16-master"])
def test_an_open_window_keeps_its_scale_when_the_other_step_overflows(mode, engine, device):
    scaler, a, b = GradScaler(device, init_scale=64.0), parameter([0.0], mode), parameter([0.0], mode)
    options = {"precision": mode, "engine": engine, "loss_scale": scaler}
    slow, fast = OptimizerStep(SGD([a], lr=1), accumulation_steps=2, **options), OptimizerStep(SGD([b]), **options)
    slow(gradient(a, 1))
    assert fast(poisoned(gradient(b, 1), b)).reason == "overflow" and scaler.get_scale() == slow.loss_scale == 32
    assert slow.grad(gradient(a, 5), a)[0].item() == 5
    result = slow(gradient(a, 3))
    assert result.updated and result.loss_scale == 64 and a.item() == -2 and scaler.get_scale() == 32

    # Both overflow under the same scale, which is one reason to halve it, not two.
    slow(poisoned(gradient(a, 1), a))
    assert fast(poisoned(gradient(b, 1), b)).skipped and slow(gradient(a, 1)).skipped and scaler.get_scale() == 16


def test_one_loss_scale_object_gives_each_step_a_scale_of_its_own():
    settings, a, b = LossScale(init_scale=64.0), parameter([0.0]), parameter([0.0])
    one, other = (OptimizerStep(SGD([p]), precision="fp16", loss_scale=settings) for p in (a, b))
    one(poisoned(gradient(a, 1), a))
    assert (one.loss_scale, other.loss_scale) == (32, 64)


def test_two_optimizers_in_one_step_of_which_one_gets_no_gradient(mode, engine, device):
    a, b = parameter([0.0], mode), parameter([1.0], mode)
    idle = SGD([b], lr=1, momentum=0.9, weight_decay=0.5)
    step = make_step([SGD([a], lr=1), idle], mode=mode, engine=engine, loss_scale=GradScaler(device, init_scale=8.0))
    assert step(gradient(a, 2)) and (a.item(), b.item()) == (-2, 1) and not idle.state
