"""Lightning's weight-averaging callbacks give the averages of the stock fp32 run."""

import pytest
import torch
from torch import nn

lightning = pytest.importorskip("lightning")

from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)

from ampstep import cast_model
from tests.integrations.lightning_jobs import STORAGES, Slope, assert_follows, exact_state, plugins, stock, trainer_for
from tests.support import assert_same

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.parametrize("storage", STORAGES)]

CALLBACKS = {
    "ema": lambda: EMAWeightAveraging(decay=0.7),
    "mean": WeightAveraging,
    "swa": lambda: StochasticWeightAveraging(2e-4, swa_epoch_start=1),
}


@pytest.fixture
def fit(device):
    def run(plugin, module, callbacks, ckpt_path=None, **options):
        options |= {"accelerator": torch.device(device).type, "enable_checkpointing": len(callbacks) > 1}
        trainer_for(plugin, callbacks=callbacks, **options).fit(module, ckpt_path=ckpt_path)
        return module

    with torch.device("cpu"):
        yield run


@pytest.mark.full
def test_a_slow_average_of_a_bf16_model_with_validation(storage, fit):
    module = cast_model(Slope(start=1.0, rate=1e-3), torch.bfloat16)
    fit(plugins(storage)(), module, [EMAWeightAveraging(decay=0.998)], max_epochs=100)
    expected = 1 - 1e-3
    for update in range(2, 201):
        expected = 0.998 * expected + 0.002 * (1 - 1e-3 * update)
    assert exact_state(module)["head.bias"][0].item() == pytest.approx(expected, abs=1e-4 if storage else 1e-5)
    assert round(expected, 3) == 0.964


@pytest.mark.parametrize("kind", ["ema", "swa", pytest.param("mean", marks=pytest.mark.full)])
def test_the_average_in_validation_in_a_checkpoint_and_in_the_end(kind, storage, fit, tmp_path):
    def job(make):
        module = Slope(rate=2e-3)
        module.backbone.bias.requires_grad_(False)
        fit(make(), module, [CALLBACKS[kind]()])
        module.trainer.validate(module, verbose=False)
        module.trainer.save_checkpoint(tmp_path / "run.ckpt")
        saved = torch.load(tmp_path / "run.ckpt", weights_only=False)["state_dict"]
        seen.append(module.seen)
        state = exact_state(module)
        del state["backbone.bias"]  # The step has no master for a frozen weight.
        return state, {} if kind == "swa" else saved

    seen = []
    assert_follows(job, storage)
    torch.testing.assert_close(*seen, rtol=0, atol=2**-8 + 1e-4)


@pytest.mark.parametrize("kind", ["ema", "swa", pytest.param("mean", marks=pytest.mark.full)])
def test_a_bf16_model_resumes_exactly(kind, storage, fit, tmp_path):
    def run(*callbacks, **options):
        module = cast_model(Slope(), torch.bfloat16)
        return exact_state(fit(plugins(storage)(), module, [CALLBACKS[kind](), *callbacks], max_epochs=4, **options))

    if kind == "swa" and torch.__version__ < "2.7":
        pytest.skip("its SWALR saves a method, which Lightning does not load")
    straight = run(ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    assert_same(run(ckpt_path=tmp_path / "epoch=1.ckpt"), straight)


def test_training_on_from_the_average_in_a_checkpoint(storage, fit, tmp_path):
    def job(make):
        folder = tmp_path / str(make is stock)
        fit(make(), Slope(), [CALLBACKS["ema"](), ModelCheckpoint(folder, "run")])
        trainer_for(make()).validate(module := Slope(5.0), ckpt_path=folder / "run.ckpt", verbose=False)
        return exact_state(fit(make(), module, [], max_epochs=1))

    assert_follows(job, storage, updates=8)


def test_swa_with_its_last_epoch_for_batch_norm(storage, fit):
    def job(make):
        module = Slope()
        module.norm = nn.BatchNorm1d(2)
        return exact_state(fit(make(), module, [CALLBACKS["swa"]()]))

    assert_follows(job, storage)
