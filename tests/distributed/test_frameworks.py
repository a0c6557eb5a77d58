"""Trainer, Lightning, Accelerate and Fabric on two real ranks."""

import importlib.util
from contextlib import nullcontext
from functools import wraps

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.optim.lr_scheduler import OneCycleLR, StepLR

from ampstep import EMA
from tests.distributed.support import Collectives, Run, as_lists, net, sgd, whole_weights
from tests.integrations.support import forget_accelerator, fresh_frameworks
from tests.support import assert_same, make_step

MISSING = [name for name in ("accelerate", "lightning", "transformers") if importlib.util.find_spec(name) is None]
pytestmark = [
    pytest.mark.full,
    pytest.mark.ranks(2),
    pytest.mark.cpu_only,
    pytest.mark.skipif(bool(MISSING), reason=f"{MISSING} not installed"),
]


def in_a_framework(test):
    return wraps(test)(lambda **arguments: fresh_frameworks()(test)(**arguments))


def prepared_run(mode, prepare, **options):
    """A `Run` whose model, optimizer and step are the framework's."""
    run = Run("none", mode)
    model = net(mode)
    run.model, run.optimizer = prepare(model)
    run.step = make_step(run.optimizer, run.model, mode=mode, **options)
    return run


@pytest.mark.parametrize("inside", [False, True])
@in_a_framework
def test_accelerate(mode, inside):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    run = prepared_run(mode, lambda model: accelerator.prepare(model, sgd(model.parameters())), accumulation_steps=3)
    checked = []
    for indices in ([0, 1, 2], [3, 4], [5, 6, 7]):  # After the short one, the two count their windows apart.
        for index in indices:
            with accelerator.accumulate(run.model) if inside else nullcontext():
                result = run.feed(index)
        checked.append(run.check(result or run.step.flush(), run.plain_update(run.joined(indices))))
    assert run.step.engine != "torch" and isinstance(run.model, torch.nn.parallel.DistributedDataParallel)
    return checked


@pytest.mark.parametrize("settings", [{}, {"split_batches": True}, {"step_scheduler_with_optimizer": False}], ids=str)
@pytest.mark.parametrize("kind", ["StepLR", "OneCycleLR"])
@in_a_framework
def test_a_prepared_scheduler_moves_as_under_accelerate(settings, kind):
    from accelerate import Accelerator

    def rates(with_step):
        forget_accelerator()
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2, **settings), net()
        optimizer = sgd(model.parameters())
        scheduler = StepLR(optimizer, 1, 0.9) if kind == "StepLR" else OneCycleLR(optimizer, 0.1, total_steps=30)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        step = with_step and make_step(optimizer, model, mode="fp32", accumulation_steps=2, scheduler=scheduler)
        for _ in range(6):
            with accelerator.accumulate(model):
                loss = model(torch.ones(1, 6)).sum()
                if with_step:
                    step(loss)
                else:
                    accelerator.backward(loss)
                    optimizer.step()
                    if accelerator.sync_gradients:
                        scheduler.step()
            yield scheduler.get_last_lr()

    assert list(rates(True)) == list(rates(False))


def shard(model, mesh):
    return fully_shard(model, mesh=mesh["data_parallel"])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
@in_a_framework
def test_fabric(mode, strategy):
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import ModelParallelStrategy

    chosen = "ddp" if strategy == "ddp" else ModelParallelStrategy(shard, data_parallel_size=2, tensor_parallel_size=1)
    fabric = Fabric(accelerator="cpu", strategy=chosen, devices=2)
    fabric.launch()

    def prepare(model):
        model = fabric.setup_module(model)
        return model, fabric.setup_optimizers(sgd(model.parameters()))

    run, checked = prepared_run(mode, prepare, accumulation_steps=3), []
    for indices in ([0, 1, 2], [3, 4], [5, 6, 7]):
        with Collectives() as collectives:
            for index in indices:
                with fabric.no_backward_sync(run.model, enabled=not run.step.will_update):
                    result = run.feed(index)
            result = result or run.step.flush()
        assert sum("reduce_scatter" in name for name, _ in collectives.seen) == (strategy == "fsdp2")
        checked.append(run.check(result, run.plain_update(run.joined(indices))))
    assert run.step.engine != "torch" and next(run.step.named_parameters())[0] == "first.weight"
    return checked


@pytest.mark.parametrize(
    "arguments", [{}, {"average_tokens_across_devices": False}, {"gradient_checkpointing": True}], ids=str
)
@in_a_framework
def test_trainer_equals_the_stock_one(arguments, tmp_path):
    from transformers import Trainer

    from ampstep.integrations.transformers import AmpStepTrainer
    from tests.integrations.trainer_runs import assert_as_stock, model_weights, trained

    arguments = {"gradient_accumulation_steps": 4, **arguments}  # Six batches a rank.
    ours, stock = (trained(kind, tmp_path, **arguments) for kind in (AmpStepTrainer, Trainer))
    assert_as_stock(ours, stock)
    assert ours.args.world_size == 2 and ours.step.updates == 4
    return as_lists(model_weights(ours))


@in_a_framework
def test_trainer_resumes_exactly(tmp_path):
    from ampstep.integrations.transformers import AmpStepTrainer
    from tests.integrations.trainer_runs import gpt2, trained

    straight = trained(AmpStepTrainer, tmp_path, gpt2(torch.bfloat16), save_strategy="steps", save_steps=3)
    dist.barrier()
    resumed = trained(AmpStepTrainer, tmp_path, gpt2(torch.bfloat16), resume=tmp_path / "checkpoint-3")
    assert_same(whole_weights(resumed.step), whole_weights(straight.step))
    return as_lists(whole_weights(resumed.step))


def lightning_fit(strategy, plugin, dtype=torch.float32, **options):
    from lightning.pytorch.strategies import ModelParallelStrategy

    from tests.integrations.lightning_runs import Regression, fit

    class Sharded(Regression):
        def configure_model(self):
            shard(self.net.to(dtype), self.device_mesh)

    if strategy == "ddp":
        return fit(plugin, strategy="ddp", devices=2, **options)
    return fit(
        plugin,
        Sharded(),
        strategy=ModelParallelStrategy(2, 1, strategy == "fsdp2, sharded files"),
        devices=2,
        **options,
    )


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
@in_a_framework
def test_lightning_equals_itself_without_the_plugin(strategy):
    from ampstep.integrations.lightning import AmpStepPrecision
    from tests.integrations.lightning_runs import assert_as_stock, model_weights

    ours, stock = (lightning_fit(strategy, plugin, gradient_clip_val=0.5) for plugin in (AmpStepPrecision(), None))
    assert_as_stock(ours, stock)
    assert ours.world_size == 2 and ours.global_step == 4
    return as_lists(model_weights(ours))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "fsdp2, sharded files"])
@pytest.mark.parametrize("mode", ["fp32", "bf16-master"])
@in_a_framework
def test_lightning_resumes_exactly(strategy, mode, tmp_path):
    from ampstep.integrations.lightning import AmpStepPrecision

    def run(**options):
        plugin = AmpStepPrecision(mode, hooks=[EMA(0.5)])
        return plugin, lightning_fit(strategy, plugin, torch.float32 if mode == "fp32" else torch.bfloat16, **options)

    run(max_epochs=1)[1].save_checkpoint(tmp_path / "run.ckpt")
    (straight, _), (resumed, _) = run(), run(ckpt_path=tmp_path / "run.ckpt")
    assert_same(whole_weights(resumed.step), whole_weights(straight.step))
    assert resumed.step.updates == 4
    return as_lists(whole_weights(resumed.step))


@in_a_framework
def test_lightnings_manual_optimization():
    from examples.lightning_manual import fit

    module, trainer = fit(epochs=10, accelerator="cpu", devices=2, strategy="ddp")
    # 8 batches a rank make two windows of three, and one that is flushed.
    assert trainer.global_step == module.step.updates == 30 and trainer.callback_metrics["loss"] < 0.2
    return as_lists(whole_weights(module.step))
