import pytest
import torch
from torch import nn
from torch.optim import SGD

from ampstep import OptimizerStep
from tests.support import gradient, mlp, parameter


@pytest.mark.parametrize(
    ("precision", "weights", "resolved", "computes_in", "scale"),
    [
        ("auto", "fp32", "fp32", torch.float32, 1),
        ("auto", "fp16-master", "fp16-master", torch.float16, 65536),
        ("auto", "bf16-master", "bf16-master", torch.bfloat16, 1),
        ("32-true", "fp32", "fp32", torch.float32, 1),
        ("no", "fp32", "fp32", torch.float32, 1),
        ("16-mixed", "fp32", "fp16", torch.float16, 65536),
        (torch.float16, "fp32", "fp16", torch.float16, 65536),
        ("bf16-mixed", "fp32", "bf16", torch.bfloat16, 1),
        (torch.bfloat16, "fp32", "bf16", torch.bfloat16, 1),
        ("bf16", "bf16-master", "bf16-master", torch.bfloat16, 1),
        ("fp16", "fp16-master", "fp16-master", torch.float16, 65536),
    ],
)
def test_modes_resolve(precision, weights, resolved, computes_in, scale):
    model = mlp(weights)
    dtypes = [p.dtype for p in model.parameters()]
    step = OptimizerStep(SGD(model.parameters()), model, precision=precision)
    with step.autocast():
        assert model(torch.ones(6)).dtype == computes_in
    assert (step.precision, step.loss_scale) == (resolved, scale)
    assert [p.dtype for p in model.parameters()] == dtypes
    assert {tensor.dtype for _, tensor in step.named_parameters()} == {torch.float32}


def test_an_fp32_adapter_on_a_frozen_fp16_base_gets_a_loss_scale():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1).half().requires_grad_(False))
    step = OptimizerStep(SGD(model[0].parameters()), model)
    assert (step.precision, step.loss_scale) == ("fp16-master", 65536)
    assert step(lambda: model(torch.ones(2)).float() * 2**-8).updated


def test_a_model_cast_after_the_step_was_built_is_refused(engine):
    p = parameter([1.0])
    step = OptimizerStep(SGD([p], lr=1), engine=engine)
    step(gradient(p, 1))
    p.data = p.data.half()
    with pytest.raises(ValueError, match="fp16-master"):
        step(gradient(p, 1))
    assert p.item() == 0
