"""`AmpStepPrecision` beside Lightning's own precision."""

import copy
import inspect
import math
import pickle
from functools import partial

import pytest
import torch

lightning = pytest.importorskip("lightning")

from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy, SingleDeviceStrategy

from ampstep import EMA, BackwardError, ClipValue, Compact, LossScale, OptimizerStep, UnsupportedError, biases_and_norms
from ampstep.integrations.lightning import AmpStepPrecision
from ampstep.integrations.lightning.options import plugin_options
from tests.integrations.lightning_runs import (
    Regression,
    assert_as_stock,
    data,
    fit,
    loader,
    make_trainer,
    model_weights,
)
from tests.support import assert_same, weight_dtype, weights

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::UserWarning")]

sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.5)


def plugin_for(mode, **options):
    return AmpStepPrecision(
        mode, **({"loss_scale": LossScale(16.0, growth_interval=2)} if "fp16" in mode else {}), **options
    )


OPTIONS = {
    "a short last window": dict,
    "no accumulation": lambda: {"accumulate_grad_batches": 1},
    "one window an epoch": lambda: {"accumulate_grad_batches": 20},
    "norm": lambda: {"gradient_clip_val": 0.5},
    "value": lambda: {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"},
    "growing windows": lambda: {"accumulate_grad_batches": 1, "callbacks": GradientAccumulationScheduler({0: 2, 1: 5})},
}


@pytest.mark.parametrize("optimizer", [None, sgd], ids=["adamw", "sgd"])
@pytest.mark.parametrize("name", OPTIONS)
def test_in_fp32_it_equals_lightning(name, optimizer):
    plugin = AmpStepPrecision()
    assert plugin.step is None
    ours, stock = (fit(each, Regression(optimizer), **OPTIONS[name]()) for each in (plugin, None))
    assert_as_stock(ours, stock)
    assert isinstance(plugin.step, OptimizerStep) and plugin.step.updates == ours.global_step
    assert plugin.step.engine != "torch" and "training_step" not in vars(ours.strategy)


def test_every_mode(mode):
    module, seen = Regression(sgd), set()
    module.net[0].register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    ours = fit(plugin := plugin_for(mode), module, gradient_clip_val=0.5)
    ours.validate(module, loader(), verbose=False)
    assert plugin.step.precision == mode and module.net[0].weight.dtype is weight_dtype(mode)
    assert seen == {{"fp16": torch.float16, "bf16": torch.bfloat16}.get(mode[:4], torch.float32)}
    assert_as_stock(ours, fit(None, Regression(sgd), gradient_clip_val=0.5), tolerance=0.005)


@pytest.mark.parametrize(
    ("precision", "cast", "mode"), [("auto", True, "bf16-master"), ("bf16-true", False, "bf16-master")]
)
def test_other_ways_to_name_a_mode(precision, cast, mode):
    trainer = fit(plugin := AmpStepPrecision(precision), Regression().bfloat16() if cast else Regression())
    assert (plugin.step.precision, trainer.precision) == (mode, "bf16-true")


def test_a_weight_per_micro_batch():
    class Weighted(Regression):
        def training_step(self, batch, batch_idx):
            return {"loss": super().training_step(batch, batch_idx), "weight": len(batch[0])}

    whole_windows = fit(None, Regression(sgd), batches=loader(batch_size=12), accumulate_grad_batches=1)
    assert_as_stock(fit(AmpStepPrecision(), Weighted(sgd)), whole_windows)


def test_a_training_step_that_returns_none():
    class Choosy(Regression):
        def training_step(self, batch, batch_idx):
            return None if batch_idx in (0, 5) else super().training_step(batch, batch_idx)

    assert_as_stock(*(fit(each, Choosy(sgd)) for each in (AmpStepPrecision(), None)))


class Watching(Regression):
    def __init__(self):
        super().__init__(sgd)
        self.events, self.gradients = [], []

    def on_before_backward(self, loss):
        self.events.append("before backward")

    def on_after_backward(self):
        self.events.append("after backward")

    def on_before_optimizer_step(self, optimizer):
        self.events.append(f"before update {self.global_step}")
        self.gradients.append(self.net[3].weight.grad.float().clone())
        self.log("norm", self.gradients[-1].norm())


def test_hooks_come_in_order_and_see_true_gradients(mode):
    ours, stock = Watching(), Watching()
    for plugin, module in ((plugin_for(mode), ours), (None, stock)):
        fit(plugin, module, gradient_clip_val=0.5)
    assert ours.events == stock.events and len(ours.gradients) == 6
    torch.testing.assert_close(ours.gradients, stock.gradients, rtol=0, atol=2e-6 if mode == "fp32" else 0.03)


def test_a_modules_own_clipping_and_backward():
    class Own(Regression):
        def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
            self.clip_gradients(optimizer, gradient_clip_val=1 / (1 + self.global_step))

        def backward(self, loss):
            (3 * loss).backward()

    assert_as_stock(*(fit(each, Own(sgd)) for each in (AmpStepPrecision(), None)))


def test_lbfgs():
    make = partial(torch.optim.LBFGS, lr=0.1, max_iter=3)
    runs = [fit(each, Regression(make), accumulate_grad_batches=1, max_steps=3) for each in (AmpStepPrecision(), None)]
    assert_as_stock(*runs, tolerance=1e-4)
    with pytest.raises(UnsupportedError, match="accumulate_grad_batches=1"):
        fit(AmpStepPrecision(), Regression(make))


def test_an_optimizer_that_a_callback_sets_up_anew():
    class Anew(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            trainer.strategy.setup_optimizers(trainer)

    assert_as_stock(*(fit(each, Regression(sgd), callbacks=Anew()) for each in (AmpStepPrecision(), None)))


def test_a_skip_changes_no_weight():
    module = Regression()
    module.net[0].bias.register_hook(lambda g: g * math.inf)
    before = copy.deepcopy(module.state_dict())
    trainer = fit(plugin := plugin_for("fp16"), module, max_steps=2)
    assert (plugin.step.skips, plugin.step.loss_scale, trainer.global_step) == (2, 4, 2)
    assert_same(module.state_dict(), before)


def test_resume_is_exact(mode, tmp_path):
    def run(**options):
        trainer = fit(plugin := plugin_for(mode, hooks=[EMA(0.5)]), max_epochs=3, **options)
        return plugin.step.state_dict(), model_weights(trainer), trainer.global_step

    straight = run(callbacks=ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), enable_checkpointing=True)
    assert_same(run(ckpt_path=tmp_path / "epoch=0.ckpt"), straight)
    saved = torch.load(tmp_path / "epoch=0.ckpt", weights_only=True)
    assert "optimizer_state" not in saved["AmpStepPrecision"]
    evaluated = make_trainer(plugin_for(mode)).validate(
        Regression(), loader(), tmp_path / "epoch=2.ckpt", verbose=False
    )
    assert evaluated[0]["held_out"] < 0.5 * data()[:, 0].square().mean()


@pytest.mark.parametrize("bits", [(16, 16), (24, 8)], ids=str)
def test_compact_storage_follows_the_default_and_resumes_exactly(bits, tmp_path):
    def run(**options):
        trainer = fit(plugin := plugin_for("bf16-master", storage=Compact(*bits)), **options)
        return trainer, [plugin.step.state_dict(), model_weights(trainer)]

    trainer, straight = run(callbacks=ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), enable_checkpointing=True)
    assert_same(run(ckpt_path=tmp_path / "epoch=0.ckpt")[1], straight)
    assert_as_stock(trainer, fit(plugin_for("bf16-master")), tolerance=0.04)


@pytest.mark.parametrize("ours_first", [False, True])
def test_checkpoints_move_to_and_from_plain_lightning(ours_first, tmp_path):
    first, second = (AmpStepPrecision(), None)[:: 1 if ours_first else -1]
    fit(first, max_epochs=1).save_checkpoint(tmp_path / "run.ckpt")
    assert_as_stock(fit(second, ckpt_path=tmp_path / "run.ckpt"), fit())


def test_it_can_be_pickled_after_training():
    fit(plugin := AmpStepPrecision("bf16-master"))
    fit(again := pickle.loads(pickle.dumps(plugin)))
    assert_same(weights(again.step), weights(plugin.step))


def test_refusals():
    manual = Regression()
    manual.automatic_optimization = False
    with pytest.raises(UnsupportedError, match="manual optimization"):
        fit(AmpStepPrecision(), manual, accumulate_grad_batches=1)
    # The real one cannot be made without deepspeed and a GPU.
    with pytest.raises(UnsupportedError, match="DeepSpeed cannot work"):
        fit(AmpStepPrecision(), strategy=type("DeepSpeedStrategy", (SingleDeviceStrategy,), {})())
    with pytest.raises(TypeError, match="FSDP strategy can only work with"):
        FSDPStrategy().precision_plugin = AmpStepPrecision()
    with pytest.raises(ValueError, match="accumulate_grad_batches"):
        AmpStepPrecision(accumulation_steps=2)
    with pytest.raises(ValueError, match="Unknown precision"):
        AmpStepPrecision("64-true")


@pytest.mark.parametrize(
    "options",
    [
        {"max_grad_norm": -1},
        {"clip": 1.0},
        {"clip": ClipValue(1.0), "max_grad_norm": 1.0},
        {"loss_scale": 0},
        {"weight_decay": -0.1},
        {"no_decay": biases_and_norms},
        {"hooks": [print]},
        {"on_nonfinite": "ignore"},
        {"max_consecutive_skips": 0},
        {"reevaluate": "no"},
        {"cuda_sync": "no"},
        {"engine": "fast"},
        {"on_stray_grad": "keep"},
        {"storage": "small"},
        {"shared_model": torch.nn.Identity()},
        {"max_norm": 1.0},
    ],
    ids=lambda options: "+".join(options),
)
def test_a_bad_option_is_refused_by_the_constructor(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        AmpStepPrecision(**options)


def test_the_parser_is_told_of_the_steps_options_and_defaults():
    ours, steps = (inspect.signature(each).parameters for each in (plugin_options, OptimizerStep))
    apart = {"optimizer", "model", "precision", "accumulation_steps", "scheduler", "shared_model", "others"}
    assert ours.keys() - apart == steps.keys() - apart
    assert all(ours[name].default in (None, steps[name].default) for name in ours.keys() - apart)


class Probing(Regression):
    def __init__(self, adds=False):
        super().__init__(sgd)
        self.probe, self.adds = torch.nn.Linear(6, 1), adds

    def training_step(self, batch, batch_idx):
        loss, probes = super().training_step(batch, batch_idx), self.probe(batch[0]).square().mean()
        if self.adds:
            return loss + probes
        probes.backward()
        return loss


@pytest.mark.parametrize("window", [1, 3])
def test_a_head_that_only_training_steps_own_backward_reaches(window, caplog):
    with pytest.raises(BackwardError, match="probe.weight.* would never train.*add that loss to the one"):
        fit(AmpStepPrecision(), Probing(), accumulate_grad_batches=window)
    assert_as_stock(*(fit(each, Probing(True), accumulate_grad_batches=window) for each in (AmpStepPrecision(), None)))
    for action in ("drop", "warn"):
        trainer = fit(AmpStepPrecision(on_stray_grad=action), Probing(), accumulate_grad_batches=window)
        assert_same(trainer.lightning_module.probe.weight, Probing().probe.weight)
        assert ("add that loss to the one" in caplog.text) == (action == "warn")
    assert "custom_backward" not in caplog.text


def test_a_backward_pass_for_an_adversarial_input_is_no_error():
    class Adversarial(Regression):
        def training_step(self, batch, batch_idx):
            x = batch[0].clone().requires_grad_()
            super().training_step([x], batch_idx).backward()
            return super().training_step([x.detach() + 0.1 * x.grad], batch_idx)

    assert_as_stock(*(fit(each, Adversarial(sgd), accumulate_grad_batches=1) for each in (AmpStepPrecision(), None)))
