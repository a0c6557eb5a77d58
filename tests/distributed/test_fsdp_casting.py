"""`cast_model` keeps norms in fp32, and FSDP2 wants one dtype in each group of parameters."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from ampstep import UnsupportedError, cast_model
from tests.distributed.support import Run, mesh, sgd
from tests.support import MASTER_MODES, assert_same, make_step, weight_dtype, whole

pytestmark = [pytest.mark.ranks(2), pytest.mark.parametrize("mode", MASTER_MODES)]


def normed(mode):
    torch.manual_seed(0)
    return cast_model(nn.Sequential(nn.Linear(6, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 1)), weight_dtype(mode))


def sharded(model):
    return fully_shard(model, mesh=mesh("dp"))


def test_a_group_of_two_dtypes_is_refused_at_once(mode):
    model = sharded(normed(mode))
    with pytest.raises(UnsupportedError, match=rf"0\.weight is {weight_dtype(mode)} and 1\.weight is torch\.float32"):
        make_step(sgd(model.parameters()), model, mode=mode)


def test_also_if_the_step_trains_only_a_part_of_it(mode):
    model = sharded(normed(mode))
    with pytest.raises(UnsupportedError, match="Call fully_shard on"):
        make_step(sgd(model[0].parameters()), model, mode=mode)


@pytest.mark.parametrize("defers", [False, True])
@pytest.mark.parametrize("fix", ["shard the norm first", "one dtype"])
@pytest.mark.skipif(torch.__version__ < "2.7", reason="its FSDP2 fails on this model on a CPU, also without a step")
def test_each_fix_trains(mode, engine, fix, defers):
    run, model = Run("none", mode, make_model=normed), normed(mode)
    if fix == "one dtype":
        for p in model.parameters():
            p.data = p.data.to(weight_dtype(mode))
    else:
        sharded(model[1])
    run.model = sharded(model)
    run.step = make_step(sgd(model.parameters()), model, mode=mode, engine=engine, accumulation_steps=2)
    model.set_requires_gradient_sync(not defers)
    assert model[1].weight.dtype is (weight_dtype(mode) if fix == "one dtype" else torch.float32)
    return [run.window([first, first + 1]) for first in (0, 2)]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its FSDP2 wants one dtype among frozen parameters too")
def test_a_frozen_norm_is_no_reason_to_refuse(mode):
    model = normed(mode)
    model[1].requires_grad_(False)
    step = make_step(sgd(sharded(model).parameters()), model, mode=mode)
    assert step(model(torch.ones(1, 6)).float().sum()).updated


def test_a_sharded_model_cannot_be_cast(mode):
    model = sharded(normed("fp32"))
    before = [whole(each) for each in model.parameters()]
    with pytest.raises(UnsupportedError, match=r"0\.weight is sharded already"):
        cast_model(model, weight_dtype(mode))
    assert cast_model(model, torch.float32) is model
    assert_same([whole(each) for each in model.parameters()], before)
