"""Fabric's `save`, `load`, `load_raw` and a second `setup`, against plain fp32."""

import pytest
import torch
from torch.optim import AdamW

fabric_module = pytest.importorskip("lightning.fabric")
pytest.importorskip("accelerate")

from ampstep import OptimizerStep
from tests.integrations.accelerate_runs import LR, STORAGES, Weights, assert_follows, flat, masters
from tests.support import assert_same

pytestmark = pytest.mark.cpu_only
each_storage = pytest.mark.parametrize("storage", STORAGES)


class TrueBf16:
    """`setup` casts the model. The weights lie between 1 and 2, where this learning rate would not move plain bf16."""

    def __init__(self, storage, seed=0):
        self.fabric, self.storage = fabric_module.Fabric(accelerator="cpu", precision="bf16-true"), storage
        self.bare = Weights(seed=seed)
        self.optimizer = AdamW(self.bare.parameters(), LR)
        self.setup()

    def setup(self):
        self.model, self.wrapped = self.fabric.setup(self.bare, self.optimizer)
        self.step = OptimizerStep(self.wrapped, self.model, accumulation_steps=2, storage=self.storage)
        return self

    def train(self, first, end):
        for index in range(first, end):
            self.step(self.model(index))
        return masters(self.step, self.model)


def plain_fp32(end):
    model = Weights()
    optimizer = AdamW(model.parameters(), LR)
    for index in range(0, end, 2):
        ((model(index) + model(index + 1)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


@each_storage
@pytest.mark.parametrize("keys", [("model", "step"), ("step", "model"), ("model", "wrapped", "step")], ids=str)
def test_save_and_load_in_mid_window(storage, keys, tmp_path, caplog):
    first, second = TrueBf16(storage), TrueBf16(storage, seed=1)
    first.train(0, 7)
    first.fabric.save(tmp_path / "run.ckpt", {key: getattr(first, key) for key in keys})
    second.fabric.load(tmp_path / "run.ckpt", {key: getattr(second, key) for key in keys})
    assert_same(found := second.train(7, 16), first.train(7, 16))
    assert_follows(found, flat(plain_fp32(16)[0]), storage)
    assert caplog.messages == []


@each_storage
def test_saving_the_optimizer_without_the_step_keeps_the_masters(storage, tmp_path, caplog):
    run, resumed = TrueBf16(storage), TrueBf16(storage, seed=1)
    expected = run.train(0, 4)
    run.fabric.save(tmp_path / "run.ckpt", {"model": run.model, "optimizer": run.wrapped})
    resumed.fabric.load(tmp_path / "run.ckpt", {"model": resumed.model, "optimizer": resumed.wrapped})
    assert_same(masters(resumed.step, resumed.model), expected)
    assert caplog.messages == []


@each_storage
def test_load_raw_goes_on_from_an_fp32_run(storage, tmp_path, caplog):
    run = TrueBf16(storage, seed=1)
    with run.step.fp32_weights():
        for source, target in zip(plain_fp32(8), (run.model, run.wrapped), strict=True):
            torch.save(source.state_dict(), tmp_path / "raw.pt")
            run.fabric.load_raw(tmp_path / "raw.pt", target)
    assert_follows(run.train(8, 16), flat(plain_fp32(16)[0]), storage)
    assert caplog.messages == []


@each_storage
def test_a_setup_for_each_phase(storage):
    run = TrueBf16(storage)
    for first in range(0, 16, 2):
        found = run.setup().train(first, first + 2)
    assert_follows(found, flat(plain_fp32(16)[0]), storage)
