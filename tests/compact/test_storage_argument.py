"""`storage` as a function, and a `Compact` that cannot save what it is asked to."""

import pytest
import torch
from torch import nn
from torch.optim import AdamW

from ampstep import Compact, OptimizerStep, cast_model
from tests.support import assert_same, gradient, mlp, mlp_loss, parameter, through_a_file

STORAGES = {"first": None, "second": "32/16/16", "third": Compact(24, 8, 8)}


class Job:
    def __init__(self, storage, engine):
        torch.manual_seed(0)
        self.model = nn.ParameterDict({name: parameter(torch.randn(2**14), "bf16-master") for name in STORAGES})
        self.optimizer = AdamW(self.model.parameters())
        self.step = OptimizerStep(self.optimizer, self.model, storage=storage, engine=engine, accumulation_steps=2)

    def train(self, start, stop):
        for index in range(start, stop):
            torch.manual_seed(index)
            self.step(sum(gradient(each, torch.randn(2**14)) for each in self.model.values()))
        return self

    def masters(self):
        with self.step.fp32_weights():
            return {name: each.detach().clone() for name, each in self.model.items()}


def by_name(name, _):
    return STORAGES[name]


@pytest.mark.all_engines
@pytest.mark.full
def test_a_function_gives_each_parameter_its_own_storage(engine):
    job, plain = Job(by_name, engine).train(0, 5), Job(None, "torch").train(0, 5)
    saved = job.step.state_dict()
    assert [each.dtype for each in saved["masters"].values()] == [torch.float32, torch.int16, torch.int8]
    moments = [each["tensors"]["exp_avg"].dtype for each in saved["optimizer_state"].values()]
    assert moments == [torch.float32, torch.bfloat16, torch.int8]
    assert [each["values"].dtype for each in saved["window"][1]["compact_sums"].values()] == moments[1:]
    errors = [float((job.masters()[name] - plain.masters()[name]).abs().mean()) for name in STORAGES]
    assert errors[0] < 1e-7 < errors[1] < 1e-5 < errors[2] < 2e-4

    resumed = Job(by_name, engine)
    resumed.model.load_state_dict(job.model.state_dict())
    resumed.step.load_state_dict(through_a_file(saved))
    assert_same(resumed.train(5, 8).masters(), job.train(5, 8).masters())


def test_a_function_is_asked_about_a_lazy_parameter_once_it_has_a_shape():
    model = nn.LazyLinear(4, dtype=torch.bfloat16)
    step = OptimizerStep(AdamW(model.parameters()), model, storage=lambda _, p: "24/8" if p.ndim > 1 else None)
    step(model(torch.ones(1, 3, dtype=torch.bfloat16)).sum())
    assert [each.dtype for each in step.state_dict()["masters"].values()] == [torch.int8, torch.float32]


def test_a_function_that_returns_something_else_is_refused_and_changes_nothing():
    model = mlp("bf16-master")
    optimizer = AdamW(model.parameters())
    before = set(vars(optimizer))
    with pytest.raises(TypeError, match=r"storage\('0.weight', ...\) must return an ampstep.Compact"):
        OptimizerStep(optimizer, model, storage=lambda name, _: True)
    assert set(vars(optimizer)) == before


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("mode", "storage", "says"),
    [
        ("fp32", "16/32", "saves nothing: they are torch.float32"),
        ("bf16", "32/32", "saves nothing: they are torch.float32"),
        ("fp16-master", "24/8", "saves nothing on the weights: they are torch.float16"),
        ("fp32", "32/8", None),
        ("bf16-master", "16/32", None),
    ],
)
def test_master_bits_that_no_weight_can_take_are_told_of_once(mode, storage, says, caplog):
    model = mlp(mode)
    step = OptimizerStep(AdamW(model.parameters()), model, precision=mode, storage=storage, loss_scale=2.0)
    for index in range(2):
        step(mlp_loss(step, model, index))
    assert [says in each and "cast_model" in each for each in caplog.messages] == ([True] if says else [])


def test_a_model_that_is_cast_after_the_step_is_built_gets_no_warning(caplog):
    model = mlp()
    step = OptimizerStep(AdamW(model.parameters()), model, storage="16/32")
    cast_model(model, torch.bfloat16)
    assert step(mlp_loss(step, model, 0)).updated and not caplog.messages
