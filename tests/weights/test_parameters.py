"""The optimizer and the model stay the user's to change."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

from ampstep import OptimizerStep, cast_model
from tests.support import gradient, make_step, mlp, parameter, weight_dtype, weights


def test_names_come_from_the_model_the_optimizer_or_the_position():
    model, extra = mlp(), parameter([0.0])
    step = OptimizerStep(SGD([{"params": model.parameters()}, {"params": [extra]}]), model)
    assert [name for name, _ in step.named_parameters()] == [*dict(model.named_parameters()), "group1.param0"]
    assert dict(OptimizerStep(SGD(model.named_parameters())).named_parameters()) == dict(model.named_parameters())


def test_a_group_added_in_mid_window_is_trained(mode, engine):
    a, b = parameter([0.0], mode), parameter([0.0], mode)
    optimizer = SGD([a], lr=1)
    step = make_step(optimizer, mode=mode, engine=engine, accumulation_steps=2)
    step(gradient(a, 2))
    optimizer.add_param_group({"params": [b], "lr": 1e-4})
    step(gradient(a, 2) + gradient(b, 2))
    torch.testing.assert_close(weights(step), [torch.tensor([-2.0]), torch.tensor([-1e-4])], rtol=1e-6, atol=0)


def test_a_parameter_taken_out_of_its_group_is_left_alone(mode, engine):
    a, b = parameter([0.0], mode), parameter([0.0], mode)
    optimizer = SGD([a, b], lr=1)
    step = make_step(optimizer, mode=mode, engine=engine, accumulation_steps=3)
    for call in range(3):
        if call == 2:
            optimizer.param_groups[0]["params"].pop()
        step(gradient(a, 1) + gradient(b, 1))
    assert (a.item(), b.item()) == (-1, 0)


def test_freezing_and_unfreezing(mode, engine):
    a, b = parameter([0.0], mode), parameter([0.0], mode).requires_grad_(False)
    optimizer = AdamW([a, b], lr=0.25, weight_decay=0)
    step = make_step(optimizer, mode=mode, engine=engine)
    for trainable in (False, True, True, False):
        b.requires_grad_(trainable)
        step(gradient(a, 1) + gradient(b, 1))
    torch.testing.assert_close(weights(step), [torch.tensor([-1.0]), torch.tensor([-0.5])])
    assert optimizer.state[b]["step"] == 2 and optimizer.state[b]["exp_avg"].dtype == torch.float32


def test_tied_weights_are_updated_once_with_both_gradients(mode, engine):
    model = cast_model(nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)), weight_dtype(mode))
    model[1].weight = model[0].weight
    nn.init.constant_(model[0].weight, 3)
    step = make_step(SGD(model.parameters(), lr=0.25), model, mode=mode, engine=engine)
    assert step(lambda: model(torch.ones(1))).grad_norm == 6
    assert model[1].weight is model[0].weight and model[1].weight.item() == 1.5


def test_a_change_of_memory_format_in_mid_window(mode, engine):
    p, plain = (parameter(torch.zeros(2, 3, 2, 2), kind) for kind in (mode, "fp32"))
    step = make_step(SGD([p], lr=0.001, momentum=0.5), mode=mode, engine=engine, accumulation_steps=2)
    reference, g = SGD([plain], lr=0.001, momentum=0.5), torch.arange(24.0).view(2, 3, 2, 2)
    for call in range(6):
        if call == 3:
            p.data = p.data.contiguous(memory_format=torch.channels_last)
        if step(gradient(p, g)):
            plain.grad = g
            reference.step()
    torch.testing.assert_close(weights(step)[0], plain.detach(), rtol=1e-6, atol=0)
    assert p.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("change", ["channels_last", "strided view"])
@pytest.mark.parametrize("kind", [AdamW, partial(SGD, momentum=0.5)])
def test_torchs_fused_kernels_never_get_tensors_of_different_layouts(mode, change, kind):
    p, plain = (parameter(torch.zeros(2, 3, 2, 2), each) for each in (mode, "fp32"))
    step = make_step(kind([p], lr=0.1, fused=True), mode=mode, engine="torch", accumulation_steps=2)
    reference, g = kind([plain], lr=0.1), torch.arange(24.0).view(2, 3, 2, 2) - 9
    for call in range(6):
        if call == 3 and change == "channels_last":
            p.data = p.data.contiguous(memory_format=torch.channels_last)
        elif call == 3:
            p.data = p.data.repeat_interleave(2, -1)[..., ::2]
        if step(gradient(p, g)):
            plain.grad = g
            reference.step()
    torch.testing.assert_close(weights(step)[0], plain.detach())
