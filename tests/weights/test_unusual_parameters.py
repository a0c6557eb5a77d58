"""Parameters that are swapped, lazy or on the meta device, that have a `grad_dtype`, or meet inference mode."""

import contextlib

import pytest
import torch
from torch import nn
from torch.optim import SGD

from ampstep import EMA, CheckpointError, OptimizerStep, UnsupportedError, biases_and_norms
from tests.checkpoint.runs import Run
from tests.support import Looking, assert_same, gradient, make_step, parameter, weight_dtype, weights

LOW_BIT = 2.0**-14


@contextlib.contextmanager
def swapping_on_conversion():
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize("how", ["swap_tensors", "load_state_dict", "to"])
def test_a_parameter_can_be_swapped(mode, engine, how, device):
    model = nn.ParameterList([parameter([1.0, 1.0], mode)])
    step = make_step(SGD(model.parameters(), lr=LOW_BIT), model, mode=mode, engine=engine, hooks=[EMA(0.5)])
    step(gradient(model[0], 1))
    new = torch.stack([torch.full_like(model[0][0], 3), model[0][1]]).detach()
    with swapping_on_conversion():
        if how == "swap_tensors":
            torch.utils.swap_tensors(model[0], nn.Parameter(new))
        elif how == "load_state_dict":
            model.load_state_dict({"0": new})
        else:
            model.to(device)[0].data[0] = 3
    step(gradient(model[0], 1))
    is_replaced = how == "load_state_dict" and mode.endswith("master")
    assert weights(step)[0].tolist() == [3 - LOW_BIT, 1 - (1 if is_replaced else 2) * LOW_BIT]


def lazy_run(mode, engine="torch"):
    model = nn.ModuleList(nn.LazyLinear(1, dtype=weight_dtype(mode)) for _ in range(2))
    options = {"weight_decay": 0.5, "no_decay": biases_and_norms, "hooks": [EMA(0.5)]}
    return model, make_step(SGD(model.parameters(), lr=LOW_BIT), model, mode=mode, engine=engine, **options)


def test_a_lazy_module_trains_and_decays_by_its_final_shape(mode, engine):
    """The second layer is never used, and stays lazy."""
    model, step = lazy_run(mode, engine)
    model[0](torch.ones(1, dtype=weight_dtype(mode)))
    for p in model[0].parameters():
        nn.init.ones_(p)
    step(gradient(model[0].weight, 1) + gradient(model[0].bias, 1))
    found = dict(step.named_parameters())
    assert (found["0.weight"].item(), found["0.bias"].item()) == (1 - 1.5 * LOW_BIT, 1 - LOW_BIT)
    assert step.engine == engine


def test_a_lazy_module_must_be_loaded_before_the_step(mode):
    model, step = lazy_run(mode)
    step(sum(layer(torch.ones(2, dtype=weight_dtype(mode))).sum() for layer in model))
    resumed_model, resumed = lazy_run(mode)
    for call in (resumed.state_dict, lambda: resumed.load_state_dict(step.state_dict())):
        with pytest.raises(CheckpointError, match="0.weight.*lazy module.*Load the model"):
            call()
    resumed_model.load_state_dict(model.state_dict())
    resumed.load_state_dict(step.state_dict())
    assert_same(weights(resumed), weights(step))


@pytest.mark.parametrize("swaps", [False, True])
def test_a_step_built_on_the_meta_device(mode, engine, swaps, device):
    model = nn.Linear(1, 1, bias=False, device="meta", dtype=weight_dtype(mode))
    asked = "auto" if engine == "numba" else engine
    step = make_step(SGD(model.parameters(), lr=LOW_BIT), model, mode=mode, engine=asked)
    with pytest.raises(CheckpointError, match="meta device"):
        step.load_state_dict({})
    with swapping_on_conversion() if swaps else contextlib.nullcontext():
        nn.init.ones_(model.to_empty(device=device).weight)
    if swaps:
        step(gradient(model.weight, 1))
        assert (weights(step)[0].item(), step.engine) == (1 - LOW_BIT, engine)
    else:
        with pytest.raises(UnsupportedError, match="weight are on the meta device.*before building the optimizer"):
            step(gradient(model.weight, 1))
        assert (model.weight.item(), step.updates, step.pending) == (1, 0, 0)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this torch has no grad_dtype")
@pytest.mark.parametrize("extra", ["nothing", "hook", "closure"])
@pytest.mark.parametrize("grad_dtype", [torch.float32, torch.bfloat16, torch.float64, None])
@pytest.mark.parametrize("mode", ["fp32", "bf16-master"])
@pytest.mark.every_case
def test_a_parameter_with_a_grad_dtype(mode, engine, grad_dtype, extra):
    """The sum of 256 and 1 does not fit bf16."""
    p = parameter([0.0], mode)
    p.grad_dtype = grad_dtype
    if extra == "closure":
        step, gradients = OptimizerStep(SGD([p], lr=1), reevaluate=True), [128.0]
    else:
        hooks = [Looking()] if extra == "hook" else []
        step, gradients = OptimizerStep(SGD([p], lr=1), engine=engine, accumulation_steps=2, hooks=hooks), [256, 1]
    for g in gradients * 2:
        step(lambda g=g: gradient(p, g))
    assert weights(step)[0].item() == (-256 if extra == "closure" else -257)
    assert (p.grad_dtype, p.grad) == (grad_dtype, None)


def averaged_in_fp32(run):
    with run.step.fp32_weights(), run.ema.applied():
        pass


CALLS = {
    "flush": lambda run: run.step.flush(),
    "save": lambda run: run.save(),
    "look": lambda run: weights(run.step),
    "average": averaged_in_fp32,
}


@pytest.mark.parametrize("call", [*CALLS, "load", "build", "step"])
@pytest.mark.parametrize("stop", [1, 4])
def test_inference_mode_changes_nothing(mode, engine, call, stop):
    def outcome(context):
        model = Run(mode).model
        with context() if call == "build" else contextlib.nullcontext():
            run = Run(mode, engine, model=model)
        run.train(0, stop)
        loss, saved = run.loss(9), Run(mode, seed=2).train(0, 4).save()
        with context():
            if call == "step":
                run.step([loss, loss])
            elif call == "load":
                run.load(saved)
            elif call != "build":
                CALLS[call](run)
        return run.train(stop, stop + 6).observed()

    assert_same(outcome(torch.inference_mode), outcome(contextlib.nullcontext))
