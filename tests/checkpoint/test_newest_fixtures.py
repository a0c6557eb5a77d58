"""Version 4, a drop-in optimizer's file, and the pickles that came with them. Later releases go on from all of them."""

import io
import zipfile

import pytest
import torch
from torch import nn

import ampstep
from tests.checkpoint import fixture_run as fixture
from tests.checkpoint.test_fixtures import assert_ends_near_float64
from tests.support import assert_same

pytestmark = [pytest.mark.cpu_only, pytest.mark.every_case]
FILE = fixture.FOLDER / "v4.zip"
each_storage = pytest.mark.parametrize("bits", [None, (24, 8)], ids=str)


def opened(*name, weights_only=True):
    with zipfile.ZipFile(FILE) as files:
        return torch.load(io.BytesIO(files.read(", ".join(map(str, name)))), weights_only=weights_only)


def ones():
    return nn.ParameterList(torch.ones(200, dtype=torch.bfloat16) for _ in range(2))


def drop_in(model, bits):
    """Each update takes 2**-14 from every weight."""
    return ampstep.optim.Adam(model.parameters(), lr=2**-14, eps=0, storage=bits and ampstep.Compact(*bits))


def update(model, optimizer):
    for p in model:
        p.grad = torch.ones_like(p)
    optimizer.step()


@each_storage
def test_version_4_has_the_low_bits_of_a_frozen_weight(bits):
    """Both weights have lost 2**-14, and the first was then frozen and left out of the optimizer."""
    saved, model = opened("frozen", bits), ones()
    model[0].requires_grad_(False)
    step = ampstep.OptimizerStep(torch.optim.SGD([model[1]], lr=1), model)
    model.load_state_dict(saved["model"])
    step.load_state_dict(saved["step"])
    assert saved["step"]["version"] == 4
    assert [p.unique().tolist() for p in ampstep.cast_model(model, torch.float32)] == [[1 - 2**-14]] * 2


@each_storage
def test_a_pickled_step(bits):
    assert_ends_near_float64(opened("step", bits, weights_only=False), bits or (32, 32))


@each_storage
@pytest.mark.parametrize("is_pickle", [False, True])
def test_a_drop_in_optimizer_after_three_updates(bits, is_pickle):
    if is_pickle:
        model, optimizer = opened("pickled drop-in", bits, weights_only=False)
    else:
        optimizer = drop_in(model := ones(), bits)
        for each, state in zip((model, optimizer), opened("drop-in", bits), strict=True):
            each.load_state_dict(state)
    assert_same([state["step"] for state in optimizer.state.values()], [torch.tensor(3.0)] * 2)
    update(model, optimizer)
    with optimizer.fp32_weights():
        assert [(1 - p).mean().item() for p in model] == pytest.approx([4 * 2**-14] * 2, rel=0.05 if bits else 1e-3)
