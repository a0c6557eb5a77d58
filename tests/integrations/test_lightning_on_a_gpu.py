"""At the end of `fit` Lightning moves the model to the CPU. The step must follow it, and lose no bit."""

import gc

import pytest
import torch
from torch import nn

lightning = pytest.importorskip("lightning")

from ampstep import EMA, Compact, RestoreBuffers
from ampstep.integrations.lightning import AmpStepPrecision
from tests.integrations.lightning_runs import Regression, fit, loader
from tests.support import assert_same

pytestmark = [pytest.mark.cuda_only, pytest.mark.filterwarnings("ignore::UserWarning")]

KINDS = {
    "bf16": ("bf16", None),
    "fp16-master": ("fp16-master", None),
    "bf16-master": ("bf16-master", None),
    "32/16": ("bf16-master", Compact(32, 16)),
    "24/8": ("bf16-master", Compact(24, 8)),
}


@pytest.fixture(autouse=True)
def made_on_the_cpu(device):
    with torch.device("cpu"):
        yield


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


@pytest.fixture
def at_rest():
    """What the GPU holds once torch has made its own workspaces."""
    fit(None, accelerator="cuda", max_steps=1)
    return allocated()


def everything(step, module):
    with step.fp32_weights():
        exact = [each.detach().to("cpu", copy=True) for each in module.parameters()]
    return {"weights": exact, "step": step.state_dict()}


class Normalised(Regression):
    """It has buffers, and remembers all as it was on the GPU."""

    def __init__(self):
        super().__init__()
        self.net[1] = nn.BatchNorm1d(8)

    def remember(self):
        assert self.device.type == "cuda"
        step = self.trainer.precision_plugin.step
        self.last, self.engine = everything(step, self), step.engine

    def validation_step(self, batch):
        self.remember()

    def on_train_end(self):
        self.remember()


def plugin_for(kind, engine):
    mode, storage = KINDS[kind]
    options = {"loss_scale": 16.0} if "fp16" in mode else {}
    hooks = [EMA(0.5, buffers=True), RestoreBuffers()]
    return AmpStepPrecision(mode, engine=engine, storage=storage, hooks=hooks, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_the_gpu_is_free_and_no_bit_is_lost(kind, engine, at_rest):
    plugin, module = plugin_for(kind, engine), Normalised()
    trainer = fit(plugin, module, accelerator="cuda", max_epochs=1)
    assert allocated() == at_rest and plugin.step.engine == module.engine
    assert_same(everything(plugin.step, module), module.last)
    reached = module.last
    assert not torch.equal(reached["weights"][0], reached["weights"][0].bfloat16().float())
    trainer.validate(module, loader(rows=4), verbose=False)  # It looks at the masters, which brings them to the GPU.
    assert allocated() == at_rest
    assert_same([module.last, everything(plugin.step, module)], [reached, reached])


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_from_afterwards_resumes_exactly(kind, engine, tmp_path):
    plugin, resumed, straight = plugin_for(kind, engine), Normalised(), Normalised()
    fit(plugin, resumed, accelerator="cuda", max_epochs=1).save_checkpoint(tmp_path / "run.ckpt")
    fit(plugin, resumed, accelerator="cuda", ckpt_path=tmp_path / "run.ckpt")
    fit(plugin_for(kind, engine), straight, accelerator="cuda")
    assert_same(resumed.last, straight.last)
    assert plugin.step.updates == 6


@pytest.mark.parametrize("kind", ["bf16-master", "24/8"])
def test_a_second_fit_goes_on_from_the_masters_of_a_step_that_was_kept(kind, engine, at_rest):
    class Twice(Normalised):
        def on_train_start(self):
            self.first = everything(self.trainer.precision_plugin.step, self)

    plugin, module = plugin_for(kind, engine), Twice()
    fit(plugin, module, accelerator="cuda", max_epochs=1)
    kept, reached = plugin.step, module.last["weights"]
    fit(plugin, module, accelerator="cuda", max_epochs=1)
    assert_same(module.first["weights"], reached)
    assert kept is not plugin.step and allocated() == at_rest
    assert_same(everything(kept, module)["weights"], module.last["weights"])


@pytest.mark.parametrize("kind", ["bf16", "bf16-master"])
def test_a_model_that_is_cast_after_training_can_be_validated(kind):
    module = Regression()
    trainer = fit(AmpStepPrecision(kind, engine="torch"), module, accelerator="cuda", max_steps=1)
    module.net[0].half()
    assert trainer.validate(module, loader(rows=4), verbose=False)[0]["held_out"] > 0


@pytest.mark.parametrize("kind", ["bf16", "bf16-master"])
def test_a_fit_that_fails_in_mid_window(kind, engine, at_rest):
    class Failing(Normalised):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 5:
                self.remember()
                raise ZeroDivisionError

    plugin, module = plugin_for(kind, engine), Failing()
    with pytest.raises(ZeroDivisionError):
        fit(plugin, module, accelerator="cuda")
    module.trainer.fit_loop.epoch_loop._results.batch = None  # Lightning still has the last batch.
    assert plugin.step.pending == 2 and allocated() == at_rest
    assert_same(everything(plugin.step, module), module.last)
    plugin.step.discard()
