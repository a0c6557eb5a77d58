"""Fabric's modules and optimizers, straight into the step."""

from pathlib import Path

import pytest
import torch
from torch.optim import SGD, AdamW

fabric_module = pytest.importorskip("lightning.fabric")

from ampstep import OptimizerStep
from tests.integrations import wrapped_run
from tests.support import assert_same, make_step, mlp, through_a_file, weights

pytestmark = pytest.mark.cpu_only


def train(model, step, indices):
    for index in indices:
        x = torch.randn(8, 6, generator=torch.Generator().manual_seed(index))
        with step.autocast():
            loss = model(x).float().square().mean()
        step(loss)


def test_it_trains_as_without_fabric_and_its_checkpoint_loads_there(mode):
    def make(fabric):
        model = mlp(mode)
        model, optimizer = (fabric.setup if fabric else lambda *each: each)(model, AdamW(model.parameters(), lr=0.01))
        return model, make_step(optimizer, model, mode=mode, accumulation_steps=2)

    (model, step), (plain_model, plain_step) = make(fabric_module.Fabric(accelerator="cpu")), make(None)
    train(model, step, range(3))
    train(plain_model, plain_step, range(3))
    assert_same(step.state_dict(), plain_step.state_dict())
    assert step.engine == plain_step.engine != "torch"
    other_model, other = make(None)
    other.load_state_dict(through_a_file(step.state_dict()))
    other_model.load_state_dict(model.state_dict())
    for each in ((model, step), (other_model, other)):
        train(*each, range(3, 6))
    assert_same(weights(other), weights(step))


@pytest.mark.parametrize(
    ("precision", "mode"), [("bf16-mixed", "bf16"), ("bf16-true", "bf16-master"), ("16-true", "fp16-master")]
)
def test_its_own_precision_works(precision, mode):
    model = mlp()
    model, optimizer = fabric_module.Fabric(accelerator="cpu", precision=precision).setup(
        model, SGD(model.parameters(), lr=0.1)
    )
    step = OptimizerStep(optimizer, model, loss_scale=4.0)
    plain = mlp()
    plain_step = OptimizerStep(SGD(plain.parameters(), lr=0.1))
    train(model, step, range(3))
    train(plain, plain_step, range(3))
    torch.testing.assert_close(weights(step), weights(plain_step), rtol=0, atol=5e-3)
    assert step.precision == (mode if "master" in mode else "fp32")
    loss = model(torch.ones(1, 6)).sum()
    assert (
        step.diagnose(loss).parameters[0].grad_norm > 0 and step.grad(loss, model.parameters())[-1].tolist() == [1] * 3
    )
    if precision == "bf16-mixed":
        with pytest.raises(RuntimeError, match="fabric.backward"):
            model(torch.ones(1, 6)).sum().backward()


def test_a_module_under_its_grad_scaler_is_refused():
    plugin = fabric_module.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    model = fabric_module.Fabric(accelerator="cpu", plugins=plugin).setup_module(mlp())
    with pytest.raises(ValueError, match="scaled twice.*precision='fp16'"):
        OptimizerStep(SGD(model.parameters()), model)


def test_its_callbacks_hear_of_each_update():
    class Counting:
        def __init__(self):
            self.seen = []

        def on_after_optimizer_step(self, strategy, optimizer):
            self.seen.append(optimizer)

    model, callback = mlp(), Counting()
    plain = SGD(model.parameters())
    model, optimizer = fabric_module.Fabric(accelerator="cpu", callbacks=callback).setup(model, plain)
    train(model, OptimizerStep(optimizer, model, accumulation_steps=2), range(5))
    assert callback.seen == [plain] * 2


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_committed_checkpoint_with_the_wrappers_names(wrapped):
    pytest.importorskip("accelerate")
    saved = torch.load(Path(__file__).parents[1] / "checkpoint/fixtures/v1/wrapped.pt", weights_only=True)
    assert next(iter(saved["step"]["masters"])).startswith("_forward_module.")
    straight, resumed = wrapped_run.Run(wrapped=False), wrapped_run.Run(wrapped)
    resumed.model.load_state_dict(saved["model"])
    resumed.step.load_state_dict(saved["step"])
    found, expected = resumed.train(wrapped_run.SAVED_AFTER, 8), straight.train(0, 8)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
