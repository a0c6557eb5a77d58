import pytest
import torch
from torch import nn
from torch.optim import SGD

from ampstep import AmpStepError, OptimizerStep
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
def test_an_fp16_forward_pass_with_a_disabled_scaler(dtype, warnings, device, caplog):
    layer = nn.Linear(2, 1)
    step = OptimizerStep(SGD(layer.parameters()), layer, loss_scale=torch.amp.GradScaler(enabled=False))
    for _ in range(3):
        with torch.autocast(device, dtype):
            output = layer(torch.ones(2))
        step(output.float().square())
    assert ["the GradScaler is disabled" in message for message in caplog.messages] == [True] * warnings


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


def new_layer(model):
    model.append(nn.Linear(3, 3, dtype=model[3].weight.dtype))


def unfreeze(model):
    model[0].bias.requires_grad_()


CHANGES = {
    new_layer: "no optimizer of this step: 4.weight, 4.bias",
    unfreeze: "no optimizer of this step: 0.bias",
}


@pytest.mark.every_case
@pytest.mark.parametrize("updates_before", [0, 5])
@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
@pytest.mark.parametrize("mode", ["fp32", "bf16-master"])
def test_parameters_that_will_never_train_are_named_at_once_and_once(mode, engine, change, updates_before, caplog):
    model = mlp(mode)
    model[0].bias.requires_grad_(False)
    step = make_step(SGD([p for p in model.parameters() if p.requires_grad]), model, mode=mode, engine=engine)
    for index in range(updates_before):
        step(mlp_loss(step, model, index))
    change(model)
    for index in range(3):
        step(mlp_loss(step, model, index))
        assert len(caplog.messages) == 1 and CHANGES[change] in caplog.text


@pytest.mark.parametrize("has_model", [False, True])
def test_a_model_that_was_rebuilt(mode, engine, has_model, caplog):
    model, rebuilt = mlp(mode), mlp(mode)
    step = make_step(SGD(model.named_parameters()), model if has_model else None, mode=mode, engine=engine)
    for index in range(4):
        step(mlp_loss(step, rebuilt if index else model, index))
    assert len(caplog.messages) == 1 and "no gradient to any of 0.weight, 0.bias" in caplog.text


def test_a_parameter_that_leaves_the_optimizer_and_stays_trainable(caplog):
    model = mlp()
    optimizer = SGD(model.parameters())
    step = OptimizerStep(optimizer, model)
    step(mlp_loss(step, model, 0))
    optimizer.param_groups[0]["params"].pop()
    step(mlp_loss(step, model, 1))
    assert len(caplog.messages) == 1 and "no optimizer of this step: 3.bias" in caplog.text


def test_an_idle_optimizer_and_unused_experts_are_ordinary(mode, engine, caplog):
    experts = nn.ParameterList(parameter([0.0], mode) for _ in range(4))
    step = make_step([SGD(experts[:3], lr=1), SGD(experts[3:], lr=1)], experts, mode=mode, engine=engine)
    for index in (0, 1, 0, 2):
        step(gradient(experts[index], 1))
    assert [p.item() for p in experts] == [-2, -1, -1, 0] and caplog.messages == []


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("left", ["state", "window", "flush"])
def test_a_resized_parameter_is_refused_while_anything_has_its_old_shape(mode, engine, left, fused):
    p = parameter([0.0], mode)
    optimizer = SGD([p], lr=1, momentum=0.5, fused=fused)
    step = make_step(optimizer, mode=mode, engine=engine, accumulation_steps=1 if left == "state" else None)
    step(gradient(p, 1))
    p.data = torch.zeros(3, dtype=p.dtype)
    fix = r"del optimizer.state\[parameter\]" if left == "state" else r"discard\(\)"
    with pytest.raises(AmpStepError, match=rf"group0.param0 was resized from \(1,\) to \(3,\).*{fix}"):
        step.flush() if left == "flush" else step(gradient(p, 2))
    optimizer.state.clear()
    step.discard()
    step(gradient(p, 2))
    step.flush()
    assert p.tolist() == [-2] * 3
