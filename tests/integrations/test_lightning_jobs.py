"""Wherever Lightning casts, loads, saves or starts again, a run with masters follows the stock fp32 run."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

lightning = pytest.importorskip("lightning")

from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    BatchSizeFinder,
    Checkpoint,
    GradientAccumulationScheduler,
    LearningRateFinder,
    ModelCheckpoint,
    ModelPruning,
    OnExceptionCheckpoint,
)
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.tuner import Tuner

from ampstep import cast_model
from ampstep.integrations.lightning import AmpStepPrecision, StreamingCheckpointIO
from tests.integrations.lightning_jobs import (
    STORAGES,
    Slope,
    assert_close,
    assert_follows,
    exact_state,
    plugins,
    stock,
    trainer_for,
)
from tests.support import assert_same, without_masters

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.filterwarnings("ignore::FutureWarning")]
with_each_storage = pytest.mark.parametrize("storage", STORAGES)


@pytest.fixture
def trainer(device, tmp_path):
    """Makes Trainers for the tests' device. Models are made on the CPU, as they are in a script."""

    def make(plugin, **options):
        saves = any(isinstance(each, Checkpoint) for each in options.get("callbacks", ()))
        accelerator = torch.device(device).type
        return trainer_for(
            plugin, accelerator=accelerator, default_root_dir=tmp_path, enable_checkpointing=saves, **options
        )

    with torch.device("cpu"):
        yield make


def fitted(trainer, module=None, **options):
    trainer.fit(module := Slope() if module is None else module, **options)
    return module


def folder_for(make, tmp_path):
    return tmp_path / ("stock" if make is stock else "ours")


@pytest.mark.parametrize(("mode", "storage"), [("bf16", None), ("bf16", "32/16"), ("bf16", "24/8"), ("fp16", None)])
@pytest.mark.parametrize("validates_first", [False, True])
def test_the_masters_start_at_the_fp32_values(mode, storage, validates_first, trainer):
    module, ours = Slope(), trainer(AmpStepPrecision(f"{mode}-master", storage=storage), max_epochs=1, max_steps=0)
    if validates_first:
        trainer(AmpStepPrecision(f"{mode}-master")).validate(module, verbose=False)
    ours.fit(module)
    assert module.head.weight.element_size() == 2
    torch.testing.assert_close(exact_state(module), Slope().state_dict(), rtol=0, atol=2**-16 * (storage == "24/8"))


@with_each_storage
@pytest.mark.parametrize("new", ["nothing", "trainer", "plugin", "module"])
def test_fitting_in_phases(new, storage, trainer):
    def job(make):
        module, plugin = Slope(), make()
        current = trainer(plugin, max_epochs=1)
        for phase in range(2):
            current.fit(module)
            if new == "nothing":
                current.fit_loop.max_epochs = phase + 2
                continue
            current = trainer(plugin := plugin if new == "trainer" else make(), max_epochs=1)
            if new == "module":
                layers, module = (module.backbone, module.head), Slope()
                module.backbone, module.head = layers
                gc.collect(1)
        return exact_state(fitted(current, module))

    assert_follows(job, storage)


@with_each_storage
def test_a_part_that_rests_for_a_phase_or_is_edited_between_two(storage, trainer):
    def job(make):
        module = Slope()
        for phase, trains in enumerate((False, True, False, True)):
            module.backbone.requires_grad_(trains)
            fitted(trainer(make(), max_epochs=1), module).head.bias.data.fill_(5.0 - phase)
        state = exact_state(fitted(trainer(make(), max_epochs=1), module))
        # Under Compact an edited weight keeps its old low bits, which are worth less than its last bit.
        assert state.pop("head.bias").tolist() == pytest.approx([2 - 4e-4] * 2, abs=0.008 if storage else 1e-6)
        return state

    assert_follows(job, storage, updates=10)


def test_the_masters_go_with_the_model(trainer):
    module = fitted(trainer(plugins(None)(), max_epochs=1))
    master = weakref.ref(dict(module.trainer.precision_plugin.step.named_parameters())["head.weight"])
    del module
    gc.collect()
    gc.collect()
    assert master() is None


@with_each_storage
@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("stage", ["test", pytest.param("validate", marks=pytest.mark.full)])
def test_the_best_checkpoint_and_another_fit(stage, weights_only, storage, trainer, tmp_path):
    def job(make):
        best = ModelCheckpoint(folder_for(make, tmp_path), monitor="error", save_weights_only=weights_only)
        module = fitted(first := trainer(make(), callbacks=[best]))
        getattr(first, stage)(module, ckpt_path="best", verbose=False)
        loaded = exact_state(module)
        assert loaded["head.bias"][0] == pytest.approx(1.003 - 4e-4, abs=1e-4)
        elsewhere = Slope(start=5.0)
        getattr(trainer(make()), stage)(elsewhere, ckpt_path=best.best_model_path, verbose=False)
        assert_same(elsewhere.seen[-1], module.seen[-1])
        return [loaded, *(exact_state(fitted(trainer(make(), max_epochs=1), each)) for each in (module, elsewhere))]

    assert_follows(job, storage)


@with_each_storage
def test_a_checkpoint_of_the_weights_only_loads_at_full_precision(storage, trainer, tmp_path):
    module = fitted(trainer(plugins(storage)()))
    module.trainer.save_checkpoint(tmp_path / "run.ckpt", weights_only=True)
    loaded = Slope.load_from_checkpoint(tmp_path / "run.ckpt", map_location="cpu")
    assert_same(dict(loaded.state_dict()), exact_state(module))


@with_each_storage
@pytest.mark.parametrize("model", ["fp32", "bf16", "validated"])
def test_resuming_a_stock_checkpoint(model, storage, trainer, tmp_path):
    def make_module(start=1.003):
        return Slope(start, optimizer=torch.optim.AdamW)

    fitted(trainer(None, max_epochs=1), make_module()).trainer.save_checkpoint(tmp_path / "run.ckpt")
    module, ours = make_module(5.0), trainer(plugins(storage)())
    if model == "bf16":
        cast_model(module, torch.bfloat16)
    elif model == "validated":
        ours.validate(module, verbose=False)
    ours.fit(module, ckpt_path=tmp_path / "run.ckpt")
    assert_close(exact_state(module), exact_state(fitted(trainer(None), make_module())), storage)


@with_each_storage
def test_stock_lightning_resumes_with_our_moments(storage, trainer, tmp_path):
    ours = fitted(trainer(plugins(storage)(), max_epochs=1), Slope(optimizer=torch.optim.AdamW))
    ours.trainer.save_checkpoint(tmp_path / "run.ckpt")
    resumed = fitted(trainer(None, max_epochs=1), Slope(optimizer=torch.optim.AdamW), ckpt_path=tmp_path / "run.ckpt")
    assert_same(*(without_masters(each.trainer.optimizers[0].state_dict())["state"] for each in (resumed, ours)))


@with_each_storage
@pytest.mark.parametrize("io", [AsyncCheckpointIO, StreamingCheckpointIO])
def test_other_checkpoint_io_resumes_exactly(io, storage, trainer, tmp_path):
    def run(callbacks, **options):
        ours = trainer([plugins(storage)(), io()], callbacks=callbacks)
        return exact_state(fitted(ours, Slope(optimizer=torch.optim.AdamW), **options))

    folder = tmp_path / "new" / "folder"
    straight = run([ModelCheckpoint(folder, "{epoch}", save_top_k=-1)])
    assert sorted(each.name for each in folder.iterdir()) == [f"epoch={n}.ckpt" for n in range(3)]
    assert_same(run([], ckpt_path=folder / "epoch=0.ckpt"), straight)


@with_each_storage
def test_a_mapped_checkpoint_may_be_overwritten_once_training_runs(storage, trainer, tmp_path):
    class Overwriting(Slope):
        def on_train_batch_end(self, *_):
            with path.open("r+b") as file:
                file.write(b"\x7f" * path.stat().st_size)

    path, adamw = tmp_path / "run.ckpt", {"optimizer": torch.optim.AdamW}
    fitted(trainer(plugins(storage)(), max_epochs=1), Slope(**adamw)).trainer.save_checkpoint(path)
    straight = fitted(trainer(plugins(storage)()), Slope(**adamw))
    resumed = fitted(trainer([plugins(storage)(), StreamingCheckpointIO()]), Overwriting(**adamw), ckpt_path=path)
    assert_same(exact_state(resumed), exact_state(straight))


def test_a_save_that_fails_leaves_the_previous_file(tmp_path):
    io = StreamingCheckpointIO()
    io.save_checkpoint({"epoch": 1}, tmp_path / "run.ckpt")
    with pytest.raises((pickle.PicklingError, AttributeError)):
        io.save_checkpoint({"epoch": lambda: 2}, tmp_path / "run.ckpt")
    assert io.load_checkpoint(tmp_path / "run.ckpt") == {"epoch": 1} and len(list(tmp_path.iterdir())) == 1


@with_each_storage
def test_a_checkpoint_on_an_exception(storage, trainer, tmp_path):
    class Failing(Slope):
        def on_train_epoch_start(self):
            1 / (1 - self.current_epoch)

    def job(make):
        folder = folder_for(make, tmp_path)
        with pytest.raises(ZeroDivisionError):
            trainer(make(), callbacks=[OnExceptionCheckpoint(folder)]).fit(Failing())
        return exact_state(fitted(trainer(make()), Slope(5.0), ckpt_path=folder / "on_exception.ckpt"))

    assert_follows(job, storage)


@with_each_storage
@pytest.mark.parametrize("finder", ["lr_find", "scale_batch_size", "LearningRateFinder"])
def test_the_tuner_leaves_no_trace(finder, storage, trainer):
    def job(make):
        callbacks = [LearningRateFinder(1e-3, 0.1, 3, update_attr=False)] if finder == "LearningRateFinder" else []
        module, current = Slope(optimizer=torch.optim.AdamW), trainer(make(), callbacks=callbacks)
        module.backbone.bias.requires_grad_(False)
        if finder == "lr_find":
            Tuner(current).lr_find(module, min_lr=1e-3, max_lr=0.1, num_training=3, update_attr=False)
        elif finder == "scale_batch_size":
            Tuner(current).scale_batch_size(module, steps_per_trial=1, max_trials=2)
        module.backbone.bias.requires_grad_(True)
        return exact_state(fitted(current, module))

    assert_follows(job, storage)


@with_each_storage
def test_a_search_for_the_batch_size_that_runs_out_of_memory_in_mid_window(storage, trainer):
    class Hungry(Slope):
        def training_step(self, batch, batch_idx):
            if self.batch_size > 2 and batch_idx == 1:
                raise RuntimeError("CUDA out of memory.")
            return super().training_step(batch, batch_idx)

    def job(make):
        finder = BatchSizeFinder(steps_per_trial=1, max_trials=3)
        module = fitted(trainer(make(), callbacks=[finder], accumulate_grad_batches=2), Hungry())
        assert module.batch_size == 2
        return exact_state(module)

    assert_follows(job, storage)


def finetuning():
    return BackboneFinetuning(2, backbone_initial_ratio_lr=1.0, initial_denom_lr=1.0)


@with_each_storage
def test_a_backbone_that_is_unfrozen_later(storage, trainer):
    assert_follows(lambda make: exact_state(fitted(trainer(make(), callbacks=[finetuning()]))), storage)


@with_each_storage
def test_a_resume_before_the_backbone_is_unfrozen_is_exact(storage, trainer, tmp_path):
    saving, make = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), plugins(storage)
    straight = fitted(trainer(make(), callbacks=[finetuning(), saving]))
    resumed = fitted(trainer(make(), callbacks=[finetuning()]), Slope(5.0), ckpt_path=tmp_path / "epoch=0.ckpt")
    assert_same(exact_state(resumed), exact_state(straight))


@with_each_storage
def test_a_weight_that_is_unfrozen_by_hand_after_a_resume_has_its_low_bits(storage, trainer, tmp_path):
    def frozen(start):
        module = Slope(start)
        module.backbone.requires_grad_(False)
        return module

    def job(make):
        fitted(first := trainer(make(), max_epochs=1), frozen(1.003))
        first.save_checkpoint(tmp_path / "last.ckpt")
        module = fitted(trainer(make(), max_epochs=2), frozen(5.0), ckpt_path=tmp_path / "last.ckpt")
        return exact_state(fitted(trainer(make(), max_epochs=1), module.requires_grad_(True)))

    assert_follows(job, storage)


@with_each_storage
def test_a_checkpoint_has_the_masters_once(storage, trainer, tmp_path):
    fitted(current := trainer(plugins(storage)(), max_epochs=1), Slope(optimizer=torch.optim.AdamW))
    current.save_checkpoint(tmp_path / "last.ckpt")
    saved = torch.load(tmp_path / "last.ckpt")
    assert len(saved["AmpStepPrecision"]["masters"]) == 4
    assert [set(each) for each in saved["optimizer_states"][0]["state"].values()] == [
        {"step", "exp_avg", "exp_avg_sq"}
    ] * 4


@with_each_storage
@pytest.mark.parametrize("lottery", [False, True])
def test_pruning(lottery, storage, trainer):
    def job(make):
        options = {"amount": 0.2, "use_global_unstructured": False, "use_lottery_ticket_hypothesis": lottery}
        pruning = ModelPruning("l1_unstructured", **options)
        state = exact_state(fitted(trainer(make(), callbacks=[pruning])))
        assert (state["head.weight"].abs() < 1e-30).any()
        return state

    assert_follows(job, storage)


@with_each_storage
def test_layers_from_configure_model_and_growing_windows(storage, trainer):
    class Late(Slope):
        def configure_model(self):
            if not hasattr(self, "more"):
                self.more = Slope(start=1.5003).head

    def job(make):
        return exact_state(fitted(trainer(make(), callbacks=[GradientAccumulationScheduler({1: 2})]), Late()))

    assert_follows(job, storage)


def test_a_trainer_and_its_model_can_be_copied_after_training(trainer):
    module = fitted(trainer(plugins(None)(), max_epochs=1))
    assert_same(copy.deepcopy(module).state_dict(), module.state_dict())
    again = pickle.loads(pickle.dumps(module.trainer))
    assert again.save_checkpoint.args[0] is again


@pytest.mark.full
@pytest.mark.cpu_only
def test_ddp_spawn_returns_full_precision_weights_to_the_main_process(tmp_path):
    module = Slope()
    module.backbone.bias.requires_grad_(False)
    expected = exact_state(fitted(trainer_for(None, limit_train_batches=1), copy.deepcopy(module)))
    trainer_for(plugins(None)(), strategy="ddp_spawn", devices=2, default_root_dir=tmp_path).fit(module)
    assert_close(dict(module.state_dict()), expected, None)
