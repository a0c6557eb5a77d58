"""What the step has read from a parameter at construction may change before the first update."""

import pytest
import torch
from torch import nn
from torch.optim import SGD

from ampstep import EMA, OptimizerStep, biases_and_norms, cast_model
from tests.support import assert_same, gradient, make_step, mlp, mlp_loss, parameter, weight_dtype, weights

STORED = ["fp32", "fp16-master", "bf16-master"]


@pytest.mark.every_case
@pytest.mark.parametrize("first_call", ["autocast", "step", "load"])
@pytest.mark.parametrize("after", STORED)
@pytest.mark.parametrize("before", STORED)
def test_auto_follows_a_cast(before, after, first_call):
    def outcome(casts_late):
        model, ema = cast_model(mlp(), weight_dtype(before)), EMA(0.5)
        if not casts_late:
            cast_model(model, weight_dtype(after))
        step = OptimizerStep(SGD(model.parameters(), lr=0.1), model, hooks=iter([ema]))
        step.accumulation_steps = 2
        cast_model(model, weight_dtype(after))
        if first_call == "load":
            step.load_state_dict(step.state_dict())
        elif first_call == "step":
            step(gradient(model[0].bias, 2**-10))
        for index in range(4):
            step(mlp_loss(step, model, index) / 256)
        assert (step.precision, step.loss_scale, step.updates) == (after, 65536 if after == "fp16-master" else 1, 2)
        return weights(step), ema.state_dict()

    assert_same(outcome(casts_late=True), outcome(casts_late=False))


def test_auto_takes_fp32_weights_for_no_cast():
    model = mlp("bf16-master")
    step = OptimizerStep(SGD(model.parameters()), model)
    with step.fp32_weights():
        assert step.precision == "bf16-master"
        model[0].bias.data.fill_(1 + 2**-20)
    assert weights(step)[1].unique().item() == 1 + 2**-20


@pytest.mark.parametrize("updates_before", [0, 1])
def test_no_decay_goes_by_the_shape_at_the_update(mode, engine, updates_before):
    """A sharding library builds its parameters flat or empty, and fills them in later."""
    model = nn.ParameterList([parameter([], mode)])
    step = make_step(
        SGD(model.parameters(), lr=1), model, mode=mode, engine=engine, weight_decay=0.5, no_decay=biases_and_norms
    )
    for _ in range(updates_before):
        step(gradient(model[0], 0))
    model[0].data = torch.ones(1, 1, dtype=weight_dtype(mode))
    step(gradient(model[0], 0))
    assert model[0].item() == 0.5


@pytest.mark.cuda_only
def test_a_model_that_moves_to_the_gpu(mode):
    with torch.device("cpu"):
        model = mlp(mode)
        step = make_step(SGD(model.parameters(), lr=0.1), model, mode=mode, hooks=[EMA(0.5)])
    model.cuda()
    assert step(mlp_loss(step, model, 0)).updated and all(each.is_cuda for each in weights(step))
