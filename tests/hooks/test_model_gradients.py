"""Code in `before_update` or a clip function that knows only the model, and not the masters."""

import pytest
import torch
from torch import nn
from torch.optim import SGD

from ampstep import Hook, OptimizerStep, cast_model
from tests.support import MASTER_MODES, gradient, make_step, parameter, weights


def calling(function):
    return type("Calling", (Hook,), {"before_update": lambda self, step: function()})()


EDITS = {
    "none": (lambda p: None, -128.5),
    "in place": (lambda p: p.grad.mul_(2), -257),
    "clip_grad_norm_": (lambda p: nn.utils.clip_grad_norm_([p], 1), -1),
    "replaced": (lambda p: setattr(p, "grad", torch.full_like(p, 3)), -3),
    "removed": (lambda p: setattr(p, "grad", None), 0),
}


@pytest.mark.parametrize("place", ["hook", "clip"])
@pytest.mark.parametrize("edit", EDITS)
def test_the_models_grad_is_the_true_gradient_and_edits_count(mode, engine, edit, place):
    def look(*_):
        seen.append((p.grad.item(), p.dtype))
        EDITS[edit][0](p)

    p, seen = parameter([0.0], mode), []
    options = {"hooks": [calling(look)]} if place == "hook" else {"clip": look}
    step = make_step(SGD([p], lr=1), mode=mode, engine=engine, accumulation_steps=2, **options)
    for g in (256, 1):
        step(gradient(p, g))
    assert seen == [(128.5, p.dtype)] and p.grad is None
    assert weights(step)[0].item() == pytest.approx(EDITS[edit][1])


@pytest.mark.parametrize("mode", MASTER_MODES)
def test_assigning_an_fp32_gradient_to_a_16_bit_weight_names_the_fix(mode):
    p = parameter([0.0], mode)
    step = make_step(SGD([p]), mode=mode, hooks=[calling(lambda: setattr(p, "grad", p.grad * 2))])
    with pytest.raises(RuntimeError) as raised:
        step(gradient(p, 1))
    assert "in place" in raised.value.__notes__[0] and (p.item(), p.grad) == (0, None)


def test_adalora_finds_its_gradients():
    peft = pytest.importorskip("peft")
    config = peft.AdaLoraConfig(init_r=4, target_r=2, total_step=6, tinit=1, tfinal=1, target_modules=["0", "2"])
    model = peft.get_peft_model(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)), config)
    cast_model(model, torch.bfloat16)
    hook = calling(lambda: model.base_model.update_and_allocate(step.updates + 1))
    step = OptimizerStep(
        torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.1), model, hooks=[hook]
    )
    x = torch.randn(8, 4)
    for _ in range(5):
        assert step(lambda: (model.base_model.model(x).float() - x).square().mean()).updated
    assert sum(sum(kept) for kept in model.peft_config["default"].rank_pattern.values()) == 4
