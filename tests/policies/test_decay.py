import pytest
import torch
from torch import nn

from ampstep import OptimizerStep, biases_and_norms
from tests.support import gradient, make_step, mlp, mlp_loss, parameter, weights


def test_decay_uses_each_groups_current_rate_and_comes_first(mode, engine):
    a, b = parameter([8.0], mode), parameter([8.0], mode)
    optimizer = torch.optim.SGD([{"params": [a]}, {"params": [b], "lr": 2}], lr=1)
    step = make_step(optimizer, mode=mode, engine=engine, weight_decay=0.25)
    optimizer.param_groups[0]["lr"] = 0.5
    step(gradient(a, 1) + gradient(b, 1))
    assert (a.item(), b.item()) == (8 * 0.875 - 0.5, 8 * 0.5 - 2)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_decouple_equals_adamw_with_two_groups(engine, kind):
    model, plain = mlp(), mlp()
    optimizer = kind(model.parameters(), lr=0.01, weight_decay=0.5)
    step = OptimizerStep(optimizer, model, weight_decay="decouple", no_decay=biases_and_norms, engine=engine)
    exempt = [plain[0].bias, plain[1].weight, plain[1].bias, plain[3].bias]
    groups = [{"params": [plain[0].weight, plain[3].weight]}, {"params": exempt, "weight_decay": 0}]
    reference = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.5)
    for index in range(5):
        step(mlp_loss(step, model, index))
        reference.zero_grad()
        mlp_loss(step, plain, index).backward()
        reference.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert optimizer.param_groups[0]["weight_decay"] == 0.5


def test_decay_too_small_for_16_bits_adds_up_in_the_master(mode, engine):
    p = parameter([1.0], mode)
    step = make_step(torch.optim.SGD([p], lr=0.01), mode=mode, engine=engine, weight_decay=0.01)
    for _ in range(100):
        step(gradient(p, 0))
    assert weights(step)[0].item() == pytest.approx(0.9999**100, rel=1e-5)


def test_a_group_that_starts_to_decay_by_itself_is_refused():
    a, b = parameter([1.0]), parameter([1.0])
    optimizer = torch.optim.SGD([a], lr=1)
    step = OptimizerStep(optimizer, weight_decay=0.1)
    optimizer.add_param_group({"params": [b], "weight_decay": 0.1})
    with pytest.raises(ValueError, match="decay twice"):
        step(gradient(a, 1))
    assert a.item() == 1


@pytest.mark.parametrize(
    ("name", "shape", "exempt"),
    [
        ("fc.weight", (2, 2), False),
        ("normal_map.weight", (2, 2), False),
        ("kiln.weight", (2, 2), False),
        ("embed.weight", (2, 2), False),
        ("fc.bias", (2,), True),
        ("temperature", (), True),
        ("attention.position_bias", (2, 2), True),
        ("block.LayerNorm.weight", (2, 2), True),
        ("block.ln_1.weight", (2, 2), True),
    ],
)
def test_biases_and_norms(name, shape, exempt):
    assert biases_and_norms(name, nn.Parameter(torch.zeros(shape))) is exempt
