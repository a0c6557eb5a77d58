"""Exact resume for every optimizer of torch.optim, its schedulers, and optimizers of other makes."""

import inspect
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

from tests.checkpoint.runs import Run
from tests.support import assert_same, gradient, make_step, parameter, through_a_file, weights

# LBFGS needs a closure, and SparseAdam sparse gradients: they have tests of their own.
CLASSES = {
    name: kind
    for name, kind in vars(optim).items()
    if inspect.isclass(kind) and issubclass(kind, optim.Optimizer) and name not in ("Optimizer", "LBFGS", "SparseAdam")
}
OPTIMIZERS = CLASSES | {
    "SGD nesterov": partial(optim.SGD, momentum=0.9, nesterov=True),
    "SGD dampened": partial(optim.SGD, momentum=0.9, dampening=0.5),
    "SGD fused": partial(optim.SGD, momentum=0.9, fused=True),
    "Adam amsgrad": partial(optim.Adam, amsgrad=True),
    "AdamW fused": partial(optim.AdamW, fused=True),
    "AdamW foreach": partial(optim.AdamW, foreach=True),
    "RMSprop centered": partial(optim.RMSprop, centered=True, momentum=0.5),
    "Adagrad primed": partial(optim.Adagrad, initial_accumulator_value=0.1),
}


def maker(name):
    return lambda model: OPTIMIZERS[name]([p for p in model.parameters() if name != "Muon" or p.ndim == 2], lr=0.01)


def check_resume(build, stops=(0, 7), end=15):
    expected = build(seed=0).train(0, end).observed()
    for stop in stops:
        saved = build(seed=0).train(0, stop).save()
        assert_same(build(seed=1).load(saved).train(stop, end).observed(), expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer(mode, name):
    check_resume(partial(Run, mode, "auto", optimizer=maker(name)))


def test_lbfgs(mode):
    class ClosureRun(Run):
        def loss(self, index):
            return partial(super().loss, 0)

    def lbfgs(model):
        return optim.LBFGS(model.parameters(), lr=0.3, max_iter=3, history_size=4)

    check_resume(partial(ClosureRun, mode, optimizer=lbfgs, accumulation_steps=1, clip=None), stops=(0, 2), end=4)


def warm_up_then(optimizer, later):
    return lr_scheduler.SequentialLR(optimizer, [lr_scheduler.LinearLR(optimizer, 0.1), later], [3])


SCHEDULERS = {
    "Step": lambda o: lr_scheduler.StepLR(o, 3),
    "MultiStep": lambda o: lr_scheduler.MultiStepLR(o, [1, 3, 3]),
    "Exponential": lambda o: lr_scheduler.ExponentialLR(o, 0.9),
    "Linear": lambda o: lr_scheduler.LinearLR(o),
    "Constant": lambda o: lr_scheduler.ConstantLR(o, total_iters=3),
    "Polynomial": lambda o: lr_scheduler.PolynomialLR(o, 9, 2.0),
    "Lambda": lambda o: lr_scheduler.LambdaLR(o, lambda n: 1 / (n + 1)),
    "Lambda of a partial": lambda o: lr_scheduler.LambdaLR(o, partial(pow, 0.9)),
    "Multiplicative": lambda o: lr_scheduler.MultiplicativeLR(o, lambda n: 0.9),
    "WarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2, 2),
    "OneCycle": lambda o: lr_scheduler.OneCycleLR(o, 0.05, total_steps=10),
    "Cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.001, 0.05, 2, mode="exp_range", gamma=0.9),
    "Cyclic with a function": lambda o: lr_scheduler.CyclicLR(o, 0.001, 0.05, 2, scale_fn=lambda n: 1 / n),
    "SWA": lambda o: swa_utils.SWALR(o, 0.001, 4),
    "Sequential": lambda o: warm_up_then(o, lr_scheduler.CosineAnnealingLR(o, 5)),
    "Sequential with SWA": lambda o: warm_up_then(o, swa_utils.SWALR(o, 0.001, 4)),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers(name):
    check_resume(partial(Run, scheduler=SCHEDULERS[name]), stops=(0, 7, 13), end=21)


@pytest.mark.parametrize("kind", ["chained", "several", "function"])
def test_composed_schedulers(kind):
    def build():
        p = parameter([0.0])
        optimizer = optim.SGD([p], lr=1.0)
        both = [lr_scheduler.ExponentialLR(optimizer, 0.5), lr_scheduler.StepLR(optimizer, 4, 0.25)]

        def function(updates):
            optimizer.param_groups[0]["lr"] = 0.5**updates * 0.25 ** (updates // 4)

        scheduler = {"chained": lr_scheduler.ChainedScheduler(both), "several": both, "function": function}[kind]
        return p, make_step(optimizer, mode="fp32", scheduler=scheduler)

    p, step = build()
    for _ in range(3):
        step(gradient(p, 1))
    q, resumed = build()
    resumed.load_state_dict(through_a_file(step.state_dict()))
    for _ in range(2):
        resumed(gradient(q, 1))
    assert q.item() == -(1 / 8 + 1 / 64)


def test_a_tensor_lr_is_loaded_in_place():
    def build(seed):
        return Run(seed=seed, optimizer=lambda model: optim.AdamW(model.parameters(), lr=torch.tensor(0.02)))

    check_resume(build)
    resumed = build(1)
    lr = resumed.optimizer.param_groups[0]["lr"]
    assert resumed.load(build(0).train(0, 7).save()).optimizer.param_groups[0]["lr"] is lr and lr < 0.02


def test_groups_that_share_a_tensor_lr_get_their_own_values_back():
    def build():
        optimizer = optim.SGD([{"params": [parameter([0.0])]} for _ in range(2)], lr=torch.tensor(1.0))
        return optimizer, make_step(optimizer, mode="fp32")

    optimizer, step = build()
    optimizer.param_groups[1]["lr"] = torch.tensor(0.25)
    loaded, resumed = build()
    resumed.load_state_dict(step.state_dict())
    assert [group["lr"].item() for group in loaded.param_groups] == [1, 0.25]


class Frugal(optim.Optimizer):
    """Keeps its momentum in 16 bits, a count for all parameters, and one more outside its `state`."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.calls = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        self.state["turn"] = self.state.get("turn", 0) + 1
        for p in self.param_groups[0]["params"]:
            momentum = self.state[p].setdefault("momentum", torch.zeros_like(p, dtype=self.momentum_dtype))
            momentum.copy_(momentum * 0.9 + p.grad)
            p.sub_(momentum.float(), alpha=self.param_groups[0]["lr"] / (self.calls + self.state["turn"]))

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state):
        kept = {p: self.state[p]["momentum"] for p in self.state if isinstance(p, torch.Tensor)}
        super().load_state_dict(state)
        for p, momentum in kept.items():
            self.state[p]["momentum"] = momentum
        self.calls = state["calls"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_state_of_another_make_keeps_its_dtype_and_its_extras(dtype):
    kind = type("Frugal", (Frugal,), {"momentum_dtype": dtype})
    check_resume(partial(Run, optimizer=lambda model: kind(model.parameters())))


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "ASGD"])
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_state_follows_the_parameters_between_fp32_and_fp64(name, dtypes):
    def build(dtype):
        ps = [nn.Parameter(torch.ones(shape, dtype=dtype)) for shape in [(2, 3), ()]]
        return ps, make_step(OPTIMIZERS[name](ps, lr=0.1), mode="fp32")

    (ps, step), (qs, resumed) = map(build, dtypes)
    step([p.square().sum() for p in ps])
    resumed.load_state_dict(step.state_dict())
    for p, q in zip(ps, qs, strict=True):
        q.data.copy_(p)
    step([p.square().sum() for p in ps])
    resumed([q.square().sum() for q in qs])
    torch.testing.assert_close(weights(resumed), weights(step), check_dtype=False, rtol=1e-6, atol=0)
