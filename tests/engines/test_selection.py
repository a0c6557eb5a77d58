"""What the kernels do not cover goes to the torch engine under "auto", and is refused under an engine's own name."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adamax, RMSprop

from ampstep import OptimizerStep, UnsupportedError
from tests.support import default_engine, gradient, parameter

pytestmark = pytest.mark.all_engines


@pytest.fixture
def fast(engine):
    if engine == "torch":
        pytest.skip("the torch engine covers everything")
    return engine


class Doubling(SGD):
    def step(self):
        super().step()
        super().step()


# Each returns an optimizer, a model or `None`, a function for the loss, and the weights after one update.


def ones(make_optimizer, after, dtype=torch.float32):
    p = nn.Parameter(torch.ones(2, dtype=dtype))
    return make_optimizer([p], lr=0.25), None, lambda: p.real.sum(), [after] * 2


def hooked():
    optimizer, *rest = ones(SGD, 0.5)
    optimizer.register_step_pre_hook(lambda o, *_: o.param_groups[0].update(lr=0.5))
    return optimizer, *rest


def patched():
    optimizer, *rest = ones(SGD, 1.0)
    optimizer.step = lambda: None
    return optimizer, *rest


def sparse():
    model = nn.Embedding.from_pretrained(torch.ones(2, 1), freeze=False, sparse=True)
    return SGD(model.parameters(), lr=0.25), model, lambda: model(torch.tensor([1, 1])).sum(), [1.0, 0.5]


def strided():
    p = nn.Parameter(torch.ones(4)[::2])
    return SGD([p], lr=0.25), None, p.sum, [0.75] * 2


def overlapping():
    flat = torch.ones(3)
    a, b = nn.Parameter(flat[:2]), nn.Parameter(flat[1:])
    return SGD([a, b], lr=0.25, foreach=False), None, lambda: a.sum() + b.sum(), [0.75, 0.5]


UNCOVERED = {
    "not Doubling": partial(ones, Doubling, 0.5),
    "not Adamax": partial(ones, Adamax, 0.75),
    "step hooks": hooked,
    "step was replaced": patched,
    "float64": partial(ones, SGD, 0.75, torch.float64),
    "complex64": partial(ones, SGD, 0.75, torch.complex64),
    "is sparse": sparse,
    "strided view": strided,
    "share memory": overlapping,
}


@pytest.mark.parametrize("reason", UNCOVERED)
def test_auto_falls_back(reason, device):
    optimizer, model, loss, expected = UNCOVERED[reason]()
    step = OptimizerStep(optimizer, model)
    assert step(loss()).updated and step.engine == "torch"
    assert optimizer.param_groups[0]["params"][0].flatten().tolist() == pytest.approx(expected)
    if device == "cpu":
        pytest.importorskip("numba")
        assert reason in repr(step)


@pytest.mark.parametrize("reason", UNCOVERED)
def test_a_named_engine_says_why_not(fast, engine, reason):
    optimizer, model, _, _ = UNCOVERED[reason]()
    with pytest.raises(UnsupportedError, match=f"engine='{fast}' cannot serve: .*{reason}.*engine='auto'"):
        OptimizerStep(optimizer, model, engine=fast)


def test_a_sparse_gradient_that_only_backward_reveals_is_refused(fast, engine):
    optimizer, model, loss, _ = sparse()
    step = OptimizerStep(optimizer, engine=fast)
    with pytest.raises(UnsupportedError, match="is sparse"):
        step(loss())
    assert model.weight.flatten().tolist() == [1, 1] and step.pending == 0


def test_a_hook_that_comes_later_is_refused_until_it_goes(fast, engine):
    p = parameter([0.0])
    optimizer = SGD([p], lr=1.0)
    step = OptimizerStep(optimizer, engine=fast)
    step(gradient(p, 1))
    handle = optimizer.register_step_post_hook(lambda *_: None)
    with pytest.raises(UnsupportedError, match="step hooks"):
        step(gradient(p, 10))
    handle.remove()
    step(gradient(p, 1))
    assert p.item() == -2


@pytest.mark.cpu_only
def test_auto_leaves_the_fast_engine_for_a_hook_and_comes_back():
    pytest.importorskip("numba")
    p, seen = parameter([0.0]), []
    optimizer = SGD([p], lr=1.0, momentum=0.5)
    step = OptimizerStep(optimizer, precision="fp16", loss_scale=16.0)
    assert step(gradient(p, 1)) and step.engine == "numba"
    handle = optimizer.register_step_pre_hook(lambda *_: seen.append(p.grad.item()))
    assert step(gradient(p, 1)) and step.engine == "torch"
    handle.remove()
    assert step(gradient(p, 1)) and step.engine == "numba"
    assert seen == [1] and p.item() == -(1 + 1.5 + 1.75)


@pytest.mark.cpu_only
def test_auto_without_numba(without_numba):
    step = OptimizerStep(SGD([parameter([0.0])]))
    assert step.engine == "torch-fused" and "numba (the extra 'fast') is not installed" in repr(step)


def test_an_optimizer_that_torch_has_no_kernel_for(without_numba, without_triton):
    p, q = parameter([1.0]), parameter([1.0])
    optimizers = [RMSprop([p], lr=0.25, alpha=0.75), SGD([q], lr=0.25)]
    with pytest.raises(UnsupportedError, match="torch has no fused kernel for RMSprop"):
        OptimizerStep(optimizers, engine="torch-fused")
    step = OptimizerStep(optimizers)
    step(gradient(p, 1) + gradient(q, 1))
    assert (p.item(), q.item(), step.engine) == (pytest.approx(0.5), 0.75, "torch-fused")
    assert "RMSprop runs on torch" in repr(step)


@pytest.mark.cuda_only
def test_auto_follows_a_model_to_the_gpu_and_back():
    model = nn.Linear(1, 1, bias=False, device="cpu")
    nn.init.zeros_(model.weight)
    step, engines = OptimizerStep(SGD(model.parameters(), lr=1.0), model), []
    for device in ("cpu", "cuda", "cuda", "cpu"):
        step(model.to(device).weight.sum())
        engines.append(step.engine)
    assert model.weight.item() == -4 and engines[1:] == [default_engine(), default_engine(), engines[0]]
