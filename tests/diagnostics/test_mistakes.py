import pytest
import torch
from torch import nn
from torch.optim import SGD

from ampstep import OptimizerStep
from tests.support import gradient, make_step, mlp, mlp_loss, parameter


def test_a_sound_run_logs_nothing(mode, caplog):
    model = mlp(mode)
    model[0].requires_grad_(False)
    step = make_step(SGD(model[1:].parameters()), model, mode=mode, accumulation_steps=2)
    for index in range(3):
        step(mlp_loss(step, model, index))
    step.flush()
    del step
    assert caplog.messages == []


@pytest.mark.parametrize(("dtype", "warnings"), [(torch.float16, 1), (torch.bfloat16, 0)])
def test_an_fp16_forward_pass_with_no_scale(dtype, warnings, device, caplog):
    layer = nn.Linear(2, 1)
    step = OptimizerStep(SGD(layer.parameters()), layer)
    for _ in range(3):
        with torch.autocast(device, dtype):
            output = layer(torch.ones(2))
        step(output.float().square())
    assert ["fp16 with no loss scale" in message for message in caplog.messages] == [True] * warnings


def test_trainable_parameters_in_no_optimizer(caplog):
    model = mlp()
    step = OptimizerStep(SGD(model[:2].parameters()), model)
    for index in range(3):
        step(mlp_loss(step, model, index))
    assert len(caplog.messages) == 1 and "no optimizer of this step: 3.weight, 3.bias" in caplog.text


def test_a_step_dropped_with_an_open_window(caplog):
    p = parameter([0.0])
    step = OptimizerStep(SGD([p]), accumulation_steps=4)
    step(gradient(p, 1))
    del step
    assert len(caplog.messages) == 1 and "flush()" in caplog.text
