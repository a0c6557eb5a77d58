"""Bad input gets an error that names the cause and the fix, and changes nothing."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, AdamW

from ampstep import ClipNorm, ClipValue, LossScale, OptimizerStep
from tests.support import gradient, parameter


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"precision": "fp8"}, ValueError, "'fp32', 'fp16', 'bf16', 'fp16-master', 'bf16-master', 'apex'"),
        ({"precision": 16}, ValueError, "Unknown precision 16"),
        ({"precision": "fp16-master"}, ValueError, "cast_model"),
        ({"precision": "apex"}, ValueError, "amp.initialize"),
        ({"accumulation_steps": 0}, ValueError, "accumulation_steps"),
        ({"accumulation_steps": 2.5}, ValueError, "accumulation_steps"),
        ({"accumulation_steps": "2"}, TypeError, "accumulation_steps"),
        ({"accumulation_steps": True}, TypeError, "accumulation_steps"),
        ({"max_grad_norm": 0}, ValueError, "max_grad_norm"),
        ({"max_grad_norm": math.nan}, ValueError, "max_grad_norm"),
        ({"loss_scale": -1}, ValueError, "loss_scale"),
        ({"loss_scale": math.nan}, ValueError, "loss_scale"),
        ({"loss_scale": 1e39}, ValueError, "loss_scale must fit in fp32"),
        ({"loss_scale": "dynamic"}, TypeError, "LossScale"),
        ({"clip": ClipValue(1), "max_grad_norm": 1}, ValueError, "clip and max_grad_norm"),
        ({"clip": 1.0}, TypeError, "max_grad_norm"),
        ({"clip": ClipNorm}, TypeError, "clip must be"),
        ({"weight_decay": 0.1}, ValueError, "decouple"),
        ({"weight_decay": -0.1}, ValueError, "weight_decay"),
        ({"weight_decay": "decoupled"}, ValueError, "'decouple'"),
        ({"no_decay": lambda name, p: True}, ValueError, "no_decay.*weight_decay"),
        ({"weight_decay": "decouple", "no_decay": ["bias"]}, TypeError, "no_decay"),
        ({"scheduler": 3}, TypeError, "scheduler"),
        ({"hooks": [print]}, TypeError, "ampstep.Hook"),
        ({"on_nonfinite": "ignore"}, ValueError, "'skip', 'raise'"),
        ({"max_consecutive_skips": 0}, ValueError, "max_consecutive_skips"),
        ({"engine": "cuda"}, ValueError, "'torch', 'torch-fused', 'numba', 'triton'"),
        ({"model": "net"}, TypeError, "model"),
    ],
)
def test_bad_arguments(options, error, says):
    with pytest.raises(error, match=says):
        OptimizerStep(AdamW([parameter([0.0])]), **options)


@pytest.mark.parametrize(
    ("build", "says"),
    [
        (lambda: LossScale(0), "init_scale"),
        (lambda: LossScale(growth_factor=1), "growth_factor"),
        (lambda: LossScale(backoff_factor=1), "backoff_factor"),
        (lambda: LossScale(growth_interval=0), "growth_interval"),
        (lambda: LossScale(hysteresis=0), "hysteresis"),
        (lambda: LossScale(min_scale=4, max_scale=2), "max_scale"),
        (lambda: ClipNorm(-1), "max_norm"),
        (lambda: ClipNorm(1, 0), "norm_type"),
        (lambda: ClipValue(math.nan), "limit"),
    ],
)
def test_bad_settings(build, says):
    with pytest.raises(ValueError, match=says):
        build()


@pytest.mark.parametrize(
    ("precision", "weights"), [("fp32", "fp16-master"), ("bf16", "fp16-master"), ("fp16-master", "bf16-master")]
)
def test_a_precision_that_the_parameters_contradict(precision, weights):
    with pytest.raises(ValueError, match=f"group0.param0.*precision='{weights}'"):
        OptimizerStep(SGD([parameter([0.0], weights)]), precision=precision)


def test_bad_optimizers():
    p = parameter([0.0])
    optimizer = SGD([p])
    with pytest.raises(TypeError, match="optimizer must be"):
        OptimizerStep(nn.Linear(1, 1))
    with pytest.raises(ValueError, match="empty"):
        OptimizerStep([])
    with pytest.raises(ValueError, match="twice"):
        OptimizerStep([optimizer, SGD([p])])
    with pytest.raises(ValueError, match="needs a metric"):
        OptimizerStep(optimizer, scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer))
    with pytest.raises(ValueError, match="Pass a number"):
        OptimizerStep(torch.optim.Rprop([p]), weight_decay="decouple")


def test_what_cannot_go_with_reevaluation():
    p = parameter([1.0])
    with pytest.raises(ValueError, match="line search"):
        OptimizerStep(LBFGS([p]), max_grad_norm=1)
    with pytest.raises(ValueError, match="accumulation_steps"):
        OptimizerStep(LBFGS([p]), accumulation_steps=2)
    step = OptimizerStep(LBFGS([p]))
    with pytest.raises(ValueError, match="accumulation_steps"):
        step.accumulation_steps = None
    with pytest.raises(TypeError, match="closure"):
        step(gradient(p, 1))
    assert (p.item(), step.accumulation_steps) == (1, 1)


@pytest.mark.cpu_only
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_a_frameworks_optimizer_is_refused_only_with_its_own_scaler(framework, scaled):
    pytest.importorskip(framework)
    p, scaler = parameter([1.0], "bf16-master"), torch.amp.GradScaler("cpu") if scaled else None
    if framework == "accelerate":
        import accelerate

        accelerate.Accelerator(cpu=True)
        optimizer = accelerate.optimizer.AcceleratedOptimizer(SGD([p], lr=1, momentum=0.5), scaler=scaler)
    else:
        from lightning.fabric import Fabric
        from lightning.fabric.plugins import MixedPrecision

        plugin = MixedPrecision("16-mixed" if scaled else "bf16-mixed", "cpu", scaler)
        optimizer = Fabric(accelerator="cpu", plugins=plugin).setup_optimizers(SGD([p], lr=1, momentum=0.5))
    if scaled:
        with pytest.raises(ValueError, match="scaled twice"):
            OptimizerStep(optimizer)
    else:
        step = OptimizerStep(optimizer)
        step(gradient(p, 1))
        step.load_state_dict(step.state_dict())
        step(gradient(p, 1))
        assert p.item() == -1.5


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda step, loss: step(1.5), TypeError, "loss.item"),
        (lambda step, loss: step(SimpleNamespace(loss=loss)), TypeError, "loss must be a tensor"),
        (lambda step, loss: step(lambda: None), TypeError, "loss must be a tensor"),
        (lambda step, loss: step(loss.expand(2)), ValueError, "one element"),
        (lambda step, loss: step(loss.detach()), ValueError, "require grad"),
        (lambda step, loss: step(loss * 1j), TypeError, "complex"),
        (lambda step, loss: step([]), ValueError, "empty"),
        (lambda step, loss: step({"main": loss, "extra": 1.0}), TypeError, "loss\\['extra'\\]"),
        (lambda step, loss: step(loss, weight=-1), ValueError, "weight"),
        (lambda step, loss: step(loss, weight=math.nan), ValueError, "weight"),
        (lambda step, loss: step(loss, weight=math.inf), ValueError, "weight"),
        (lambda step, loss: step(loss, weight=torch.ones(2)), ValueError, "weight"),
        (lambda step, loss: step(loss, weight="1"), TypeError, "weight"),
        (lambda step, loss: setattr(step, "accumulation_steps", 0), ValueError, "accumulation_steps"),
        (lambda step, loss: step.gradient(loss), ValueError, "not a parameter"),
    ],
)
def test_a_bad_call_leaves_the_window_as_it_was(call, error, says):
    p = parameter([0.0])
    step = OptimizerStep(SGD([p], lr=1), accumulation_steps=2)
    step(gradient(p, 1))
    with pytest.raises(error, match=says):
        call(step, gradient(p, 100))
    assert step(gradient(p, 3)).updated and p.item() == -2


@pytest.mark.parametrize(
    ("kind", "where", "text"),
    [
        (torch.optim.LBFGS, "all", "offload='all' cannot serve: the optimizer re-evaluates"),
        (type("Mine", (torch.optim.SGD,), {}), "state", "offload='state' cannot serve: .*Mine is not among"),
        (torch.optim.SGD, True, "offload must be"),
    ],
)
def test_offload_that_cannot_serve(kind, where, text):
    with pytest.raises(ValueError, match=text):
        OptimizerStep(kind(nn.Linear(2, 2).parameters()), offload=where)
