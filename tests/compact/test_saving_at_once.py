"""The lean way of saving that the integrations use, and `storage` as a string."""

import io

import pytest
import torch

from ampstep import EMA, Compact, OptimizerStep
from ampstep.integrations.driven_step import DrivenStep, checked_options
from ampstep.storage import packs
from tests.memory import Alive
from tests.support import without_masters

TENSORS, SHAPE = 32, (64, 64)


def trained(storage, hooks=()):
    model = torch.nn.ParameterList(torch.randn(SHAPE, dtype=torch.bfloat16) for _ in range(TENSORS))
    optimizer = torch.optim.AdamW(model.parameters())
    step = DrivenStep(optimizer, model, storage=storage, hooks=hooks)
    step(sum(p.float().square().sum() for p in model))
    return step, optimizer, model


@pytest.mark.parametrize("storage", ["24/8", "32/16", "32/32"])
def test_plain_torch_loads_the_very_moments_from_the_smaller_file(storage, tmp_path):
    step, optimizer, model = trained(storage)
    wide, file = optimizer.state_dict(), io.BytesIO()
    with step.saving_in(tmp_path):
        torch.save(optimizer.state_dict(), file)
    assert file.tell() / (TENSORS * 64 * 64) == pytest.approx(8 if storage == "32/32" else 4, abs=0.3)
    assert not list(tmp_path.iterdir()) and optimizer.state_dict()["state"][0]["exp_avg"].dtype is torch.float32
    plain = torch.optim.AdamW([p.detach().float() for p in model])
    plain.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    torch.testing.assert_close(
        without_masters(plain.state_dict())["state"], without_masters(wide)["state"], rtol=0, atol=0, check_device=False
    )


@pytest.mark.cpu_only
@pytest.mark.parametrize("storage, resting", [("24/8", 5.03), ("32/16", 8), (None, 14)])
@pytest.mark.parametrize("averages", [False, True])
def test_saving_adds_only_one_tensor_to_the_memory_at_rest(storage, resting, averages, tmp_path, monkeypatch):
    monkeypatch.setattr(packs, "CAPACITY", {"cpu": 512, "other": 512})
    with Alive(TENSORS * 64 * 64, counts_files=False) as alive:
        step, optimizer, _ = trained(storage, [EMA(0.9)] * averages)
        alive.per_parameter()
        with step.saving_in(tmp_path):
            torch.save([optimizer.state_dict(), step.state_beside_optimizer()], tmp_path / "saved.pt")
        assert 0 <= alive.per_parameter() - resting - 4 * averages < 0.3


def test_a_string_is_the_same_as_its_compact():
    weight = torch.nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
    assert f"storage={Compact(24, 8)}" in repr(OptimizerStep(torch.optim.AdamW([weight]), storage="24/8"))


@pytest.mark.parametrize("storage", ["24", "24/", "24-8", "compact", "", "8/24", "24/2", "24/8/8/8", 3.0, [24, 8]])
def test_any_other_string_is_refused_and_by_a_framework_at_once(storage):
    error = ValueError if isinstance(storage, str) else TypeError
    with pytest.raises(error, match="24/8|_bits must be one of"):
        OptimizerStep(torch.optim.AdamW([torch.nn.Parameter(torch.ones(4))]), storage=storage)
    with pytest.raises(error):
        checked_options({"storage": storage}, {})
