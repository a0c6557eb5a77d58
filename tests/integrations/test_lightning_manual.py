"""The code of docs/lightning.md."""

import re
import sys
from pathlib import Path

import pytest
import torch

lightning = pytest.importorskip("lightning")

from ampstep import EMA, ClipNorm, Compact, LossScale
from ampstep.integrations.lightning import AmpStepPrecision, StreamingCheckpointIO
from tests.integrations.lightning_jobs import Slope, assert_close, exact_state, plugins, trainer_for
from tests.integrations.manual import run_section
from tests.support import assert_same
from tests.test_docs import ROOT, text_of

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recipe(title, **given):
    """Runs it on a model whose course is known: each update takes 2e-4 from a first bias of 1.003."""

    class Regression(Slope):
        net = property(lambda self: [self.backbone, self.head])

    names = {"lightning": lightning, "AmpStepPrecision": AmpStepPrecision, "Regression": Regression}
    return run_section("lightning.md", title, **(names | given))


def test_the_first_example_trains():
    step = run_section("lightning.md")["step"]
    assert step.updates > 0 and step.updates + step.skips == 3 and step.engine != "torch"


def test_fitting_in_phases():
    state = exact_state(recipe("Fitting in phases")["model"])
    found = [state[f"{part}.bias"][0].item() for part in ("backbone", "head")]
    assert found == pytest.approx([1.003 - 12 * 2e-4, 1.003 - 24 * 2e-4], abs=2e-6)


@pytest.mark.parametrize("storage", [None, "24/8"])
@pytest.mark.parametrize("title", ["`load_from_checkpoint`", "Exporting with `to_torchscript` or `to_onnx`"])
def test_an_fp32_model_with_the_masters_values(title, storage):
    (trainer := trainer_for(plugin := plugins(storage)())).fit(module := Slope())
    masters = exact_state(module)
    model = recipe(title, trainer=trainer, plugin=plugin)["model"]
    assert_same(dict(model.state_dict()), masters)
    assert masters["head.bias"][0].item() == pytest.approx(1.003 - 6 * 2e-4, abs=1e-4)
    assert_same(
        getattr(torch.jit, "script", lambda each: each)(model.head)(torch.zeros(4)).detach(), masters["head.bias"]
    )


def test_weight_averaging():
    expected = 1.003 - 2e-4
    for update in range(2, 13):
        expected = 0.99 * expected + 0.01 * (1.003 - 2e-4 * update)
    module = recipe("Weight averaging: EMA and SWA")["trainer"].lightning_module
    assert exact_state(module)["head.bias"][0].item() == pytest.approx(expected, abs=2e-6)


def test_schedule_free_optimizers():
    """Inside `fp32_weights()` too, where these calls once had to be."""
    schedulefree = pytest.importorskip("schedulefree")

    class Module(Slope):
        def switch(self, mode):
            step = getattr(self.trainer.precision_plugin, "step", None)
            with torch.no_grad() if step is None else step.fp32_weights():
                getattr(self.optimizers(), mode)()

        def on_train_start(self):
            self.switch("train")

        def on_train_end(self):
            self.switch("eval")

    trainer_for(plugins(None)()).fit(ours := Module(optimizer=schedulefree.AdamWScheduleFree))
    trainer_for(None).fit(stock := Module(optimizer=schedulefree.AdamWScheduleFree))
    assert_close(exact_state(ours), exact_state(stock), None)


class Configured(Slope):
    def __init__(self):
        super().__init__(optimizer=torch.optim.AdamW)


def cli(monkeypatch, *arguments):
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningCLI

    monkeypatch.setattr(sys, "argv", ["train.py"])
    defaults = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"trainer_defaults": defaults, "save_config_kwargs": {"overwrite": True}}
    return LightningCLI(Configured, seed_everything_default=False, args=["fit", *arguments], **options)


def documented_yaml():
    return re.search(r"```yaml\n(.*?)```", text_of(ROOT / "docs" / "lightning.md"), re.DOTALL)[1]


@pytest.mark.full
def test_the_yaml_trains_and_comes_back_from_print_config_and_the_saved_config(monkeypatch, capsys):
    Path("given.yaml").write_text(documented_yaml())
    with pytest.raises(SystemExit):
        cli(monkeypatch, "--config=given.yaml", "--print_config")
    Path("printed.yaml").write_text(capsys.readouterr().out)
    assert "class_path: ampstep.integrations.lightning.AmpStepPrecision" in Path("printed.yaml").read_text()
    by_hand = AmpStepPrecision("bf16-master", storage=Compact(24, 8), max_grad_norm=1.0, hooks=[EMA(0.99)])
    trainer_for(by_hand, max_epochs=1).fit(expected := Configured())
    for name in ("given.yaml", "config.yaml", "printed.yaml"):
        run = cli(monkeypatch, f"--config={name}")
        assert type(run.trainer.strategy.checkpoint_io) is StreamingCheckpointIO
        assert_same(run.trainer.precision_plugin.step.state_dict(), by_hand.step.state_dict())
        assert_same(exact_state(run.model), exact_state(expected))
        assert_same(run.trainer.optimizers[0].state_dict(), expected.trainer.optimizers[0].state_dict())


@pytest.mark.full
def test_objects_in_the_yaml(monkeypatch):
    objects = """clip: {class_path: ampstep.ClipNorm, init_args: {max_norm: 0.5, norm_type: 1}}
        loss_scale: {class_path: ampstep.LossScale, init_args: {init_scale: 8}}
        weight_decay: decouple
        no_decay: ampstep.biases_and_norms"""
    Path("given.yaml").write_text(documented_yaml().replace("max_grad_norm: 1.0", objects))
    for name in ("given.yaml", "config.yaml"):
        options = cli(monkeypatch, f"--config={name}").trainer.precision_plugin._options
        assert (options["clip"], options["loss_scale"]) == (ClipNorm(0.5, 1), LossScale(8))
        assert options["no_decay"].__name__ == "biases_and_norms"
