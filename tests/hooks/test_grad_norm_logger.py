import pytest
import torch
from torch.optim import AdamW
from torch.overrides import TorchFunctionMode

from ampstep import GradNormLogger
from tests.support import make_step, mlp, mlp_loss, poisoned


def logged_run(mode, engine, every=1, **options):
    model, logged = mlp(mode), {}
    hooks = [GradNormLogger(lambda norms, update: logged.update({update: norms}), every)]
    return model, make_step(AdamW(model.parameters()), model, mode=mode, engine=engine, hooks=hooks, **options), logged


def test_logs_the_unclipped_norms_of_plain_torch(mode, engine):
    model, step, logged = logged_run(mode, engine, max_grad_norm=0.01)
    model[3].bias.requires_grad_(False)
    used = {name: p for name, p in model.named_parameters() if p.requires_grad}
    gradients = [each.double() for each in torch.autograd.grad(mlp_loss(step, model, 0), list(used.values()))]
    expected = {f"grad_2.0_norm/{name}": each.norm().item() for name, each in zip(used, gradients, strict=True)}
    expected["grad_2.0_norm_total"] = torch.cat([each.flatten() for each in gradients]).norm().item()
    result = step(mlp_loss(step, model, 0))
    assert logged == {1: pytest.approx(expected, rel=1e-3)} and result.grad_norm == logged[1]["grad_2.0_norm_total"]
    assert all(type(norm) is float for norm in logged[1].values()) and step.engine == engine


def test_every_counts_updates_and_not_calls_or_skips(mode):
    model, step, logged = logged_run(mode, "torch", every=2, accumulation_steps=2)
    for index in range(14):
        loss = mlp_loss(step, model, index)
        step(poisoned(loss, model[0].bias) if index == 2 else loss)
    assert list(logged) == [2, 4, 6]


class Recording(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls.append(function.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.cpu_only
def test_costs_no_tensor_operation_and_no_read(mode, engine):
    def calls_of_an_update(hooks):
        model = mlp(mode)
        step = make_step(AdamW(model.parameters()), model, mode=mode, engine=engine, hooks=hooks)
        for index in range(3):
            loss = mlp_loss(step, model, index)
            with Recording() as recording:
                step(loss)
        return recording.calls

    logged = []
    assert calls_of_an_update([GradNormLogger(lambda *given: logged.append(given))]) == calls_of_an_update([])
    assert len(logged) == 3


def test_bad_arguments():
    with pytest.raises(TypeError, match="log must be a function"):
        GradNormLogger("runs/")
    with pytest.raises(ValueError, match="every"):
        GradNormLogger(print, every=0)
