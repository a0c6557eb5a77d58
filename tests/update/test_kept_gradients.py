"""The step overwrites no gradient that it has handed out, and none that it was handed."""

import pytest
import torch
from torch.optim import SGD

from ampstep import Hook
from tests.support import gradient, make_step, parameter, weights

WAYS_TO_KEEP = {"itself": lambda g: g, "a view": lambda g: g.view(-1), "its data": lambda g: g.data}


def before_update(function):
    return type(
        "Calling", (Hook,), {"before_update": lambda self, step: function(*dict(step.named_parameters()).values())}
    )()


@pytest.mark.parametrize("how", WAYS_TO_KEEP)
@pytest.mark.parametrize("keeper", ["hook", "clip function", "optimizer"])
def test_each_kept_gradient_stays_as_it_was(mode, engine, keeper, how):
    p, kept = parameter([0.0], mode), []

    def keep(tensor):
        kept.append(WAYS_TO_KEEP[how](tensor.grad))

    optimizer = SGD([p], lr=1)
    options = {"hook": {"hooks": [before_update(keep)]}, "clip function": {"clip": lambda ps: keep(*ps)}}.get(
        keeper, {}
    )
    if keeper == "optimizer":
        optimizer.register_step_pre_hook(lambda *_: keep(p))
        engine = "torch" if engine == "torch" else "auto"
    step = make_step(optimizer, mode=mode, engine=engine, accumulation_steps=2, **options)
    for g in (1, 1, 4, 4, 16, 16):
        step(gradient(p, g))
    assert [each.item() for each in kept] == [1, 4, 16] and p.item() == -21


@pytest.mark.parametrize("fused", [None, True])
def test_clipping_does_not_reach_a_gradient_that_a_hook_kept(mode, engine, fused):
    p, kept = parameter([0.0], mode), []
    hook = before_update(lambda tensor: kept.append(tensor.grad))
    step = make_step(SGD([p], lr=1, fused=fused), mode=mode, engine=engine, hooks=[hook], max_grad_norm=1)
    step(gradient(p, 8))
    assert kept[0].item() == 8 and weights(step)[0].item() == pytest.approx(-1)


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", ["tensor", "array"])
def test_a_tensor_that_a_hook_puts_in_is_not_written(mode, engine, kind):
    p, own = parameter([0.0], mode), torch.tensor([8.0]) if kind == "tensor" else torch.tensor([8.0]).numpy()
    hook = before_update(lambda tensor: setattr(tensor, "grad", torch.as_tensor(own)))
    step = make_step(SGD([p], lr=1), mode=mode, engine=engine, hooks=[hook], max_grad_norm=1)
    for _ in range(2):
        step(gradient(p, 3))
    assert own.item() == 8 and weights(step)[0].item() == pytest.approx(-2)


def test_memory_that_nobody_kept_is_used_again(engine):
    p, addresses = parameter(torch.zeros(1000), "bf16-master"), []
    hook = before_update(lambda tensor: addresses.append(tensor.grad.data_ptr()))
    clip = lambda ps: addresses.append(ps[0].grad.data_ptr())  # noqa: E731
    step = make_step(SGD([p]), mode="bf16-master", engine=engine, hooks=[hook], clip=clip, accumulation_steps=2)
    fillers = []
    for _ in range(6):
        step(gradient(p, 1))
        fillers.append(torch.zeros(1000))  # It would take the sum's address, had that been freed.
    assert len(addresses) == 6 and len(set(addresses)) == 1
