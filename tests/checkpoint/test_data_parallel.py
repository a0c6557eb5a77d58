"""Checkpoints move between an `nn.DataParallel` model and the bare one."""

import pytest
import torch
from torch import nn

from ampstep import EMA, AssertTrained, CheckpointError, OptimizerStep, cast_model
from tests.support import assert_same, through_a_file

pytestmark = pytest.mark.cpu_only


class Net(nn.Module):
    """`weight` and `module.weight` have one shape, so only their names can tell them apart."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))
        self.module, self.head = nn.Linear(4, 4), nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))

    def forward(self, x):
        return self.head(self.module(x @ self.weight).tanh())


def wrap_the_head(net):
    net.head = nn.DataParallel(net.head)
    return net


WRAPPERS = {"bare": lambda net: net, "whole": nn.DataParallel, "part": wrap_the_head}


class Run:
    def __init__(self, wrapper, seed=0, reverse=False):
        torch.manual_seed(seed)
        self.model = WRAPPERS[wrapper](cast_model(Net(), torch.bfloat16))
        self.outsider, self.ema = nn.Parameter(torch.ones(())), EMA(0.5, buffers=True)
        groups = [{"params": list(self.model.parameters())[:: -1 if reverse else 1]}, {"params": [self.outsider]}]
        hooks = [self.ema, AssertTrained(max_idle_updates=5)]
        self.step = OptimizerStep(torch.optim.AdamW(groups, lr=0.05), self.model, accumulation_steps=2, hooks=hooks)

    def train(self, start, stop):
        for index in range(start, stop):
            x = torch.randn(8, 4, generator=torch.Generator().manual_seed(index)).bfloat16()
            self.step(self.model(x).float().square().mean() + self.outsider)
        return self

    def tensors(self):
        return [*self.model.state_dict().values(), self.outsider.detach()]

    def observed(self):
        with self.step.fp32_weights():
            masters = [each.clone() for each in self.tensors()]
        with self.ema.applied():
            return masters, [each.clone() for each in self.tensors()]


@pytest.mark.parametrize("source", WRAPPERS)
@pytest.mark.parametrize("target", WRAPPERS)
@pytest.mark.parametrize("reverse", [False, True])
def test_resume_in_mid_window_is_exact(source, target, reverse):
    run, resumed = Run(source).train(0, 5), Run(target, seed=1, reverse=reverse)
    for own, saved in zip(resumed.tensors(), run.tensors(), strict=True):
        own.copy_(saved)
    resumed.step.load_state_dict(through_a_file(run.step.state_dict()))
    assert_same(resumed.train(5, 8).observed(), run.train(5, 8).observed())


def test_the_names_that_the_step_shows_keep_the_prefix():
    run = Run("whole").train(0, 2)
    names = [*dict(run.model.named_parameters()), "group1.param0"]
    assert list(dict(run.step.named_parameters())) == list(run.ema.state_dict()["parameters"]) == names


def test_a_real_child_called_module_is_not_taken_for_its_parent():
    def step_of(**children):
        model = nn.ModuleDict(children)
        return OptimizerStep(torch.optim.SGD(model.parameters()), model)

    state = step_of(module=nn.ModuleDict({"a": nn.Linear(2, 2)}), b=nn.Linear(2, 2)).state_dict()
    with pytest.raises(CheckpointError, match=r"module\.a\.weight where the step has a\.weight"):
        step_of(a=nn.Linear(2, 2), b=nn.Linear(2, 2)).load_state_dict(state)
