"""`nn.DataParallel`, whose replicas run in threads that do not inherit the dtype of autocast."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.optim import SGD

from ampstep import OptimizerStep, UnsupportedError, cast_model
from tests.support import make_step, weight_dtype, weights

pytestmark = [pytest.mark.cuda_only, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def layer(mode="fp32", cast=cast_model):
    module = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(module.weight)
    return cast(module, weight_dtype(mode))


def rows(device="cuda"):
    """Their mean is 2."""
    return torch.tensor([[1.0], [3.0], [0.5], [3.5]], device=device)


@pytest.mark.parametrize("cast", [cast_model, nn.Module.to], ids=["cast_model", "to"])
@pytest.mark.parametrize("inputs_on", ["cuda", "cpu"])
def test_replicas_compute_in_the_modes_dtype(mode, engine, cast, inputs_on):
    """In bf16 the gradient is one that fp16 would round to 0."""
    model, slope = nn.DataParallel(layer(mode, cast)), 1.0 if "fp16" in mode else 2.0**-40
    step = make_step(SGD(model.parameters(), lr=1), model, mode=mode, engine=engine)
    for _ in range(2):
        with step.autocast():
            output = model(rows(inputs_on))
        assert output.dtype is DTYPES[mode[:4]] and step(output.float().mean() * slope).updated
    assert weights(step)[0].item() == -4 * slope


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("make", [layer, lambda: torch.jit.script(layer())], ids=["plain", "scripted"])
def test_as_a_part_of_the_model(make):
    model = nn.Sequential(nn.DataParallel(make()), nn.Identity())
    with OptimizerStep(SGD(model.parameters()), model, precision="bf16", engine="torch").autocast():
        assert model(rows()).dtype is torch.bfloat16


def test_it_follows_the_callers_autocast():
    model = nn.DataParallel(layer())
    OptimizerStep(SGD(model.parameters()), model, precision="bf16", engine="torch")
    for dtype in DTYPES.values():
        with torch.autocast("cuda", torch.float16 if dtype is torch.float32 else dtype, dtype is not torch.float32):
            assert model(input=rows()).dtype is dtype


@pytest.mark.parametrize("is_cast_first", [True, False])
@pytest.mark.parametrize("under_autocast", [True, False])
def test_a_cast_model_needs_no_step(is_cast_first, under_autocast):
    inner = layer("bf16-master" if is_cast_first else "fp32")
    model = nn.DataParallel(inner) if is_cast_first else cast_model(nn.DataParallel(inner), torch.bfloat16)
    with torch.autocast("cuda", torch.bfloat16, enabled=under_autocast):
        assert model(rows()).dtype is torch.bfloat16


@pytest.mark.parametrize("given", ["the inner module", "none"])
def test_a_wrapper_that_the_step_was_not_given_is_refused(given):
    model = nn.DataParallel(layer())
    inner = None if given == "none" else model.module
    step = OptimizerStep(SGD(model.parameters(), lr=1), inner, precision="bf16", engine="torch")
    for _ in range(2):
        with step.autocast(), pytest.raises(UnsupportedError, match="Pass the nn.DataParallel"):
            step(model(rows()).mean())
    assert step.pending == step.updates == 0 and model.module.weight.item() == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_stands_alone_and_a_deleted_model_is_freed(duplicate):
    model = nn.DataParallel(layer())
    OptimizerStep(SGD(model.parameters()), model, precision="bf16", engine="torch")
    gc.collect()
    original, model = weakref.ref(model), duplicate(model)
    with torch.autocast("cuda", torch.bfloat16):
        assert original() is None and model(rows()).dtype is torch.bfloat16
