"""Accelerate's and Fabric's checkpoints on two ranks, under DDP and FSDP2."""

import importlib.util
import logging
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

from ampstep import EMA, Compact, LossScale, OptimizerStep, UnsupportedError
from tests.integrations.support import as_under_torchrun
from tests.support import assert_same

MISSING = [name for name in ("accelerate", "lightning") if importlib.util.find_spec(name) is None]
pytestmark = [
    pytest.mark.ranks(2),
    pytest.mark.skipif(bool(MISSING), reason=f"{MISSING} not installed"),
]
each_storage = pytest.mark.parametrize("storage", [None, "24/8"])
# Accelerate offers FSDP2 only on a GPU.
each_wrapper = pytest.mark.parametrize(
    "wrapper",
    [
        pytest.param("ddp", marks=[pytest.mark.cpu_only, pytest.mark.full]),
        pytest.param("ddp on GPUs", marks=pytest.mark.cuda_only),
        pytest.param("FULL_STATE_DICT", marks=pytest.mark.cuda_only),
        pytest.param("SHARDED_STATE_DICT", marks=pytest.mark.cuda_only),
    ],
)


@contextmanager
def expecting_warnings(*parts):
    with mock.patch.object(logging.getLogger("ampstep"), "warning") as warn:
        yield
    said = [call.args[0] for call in warn.call_args_list]
    assert len(said) == len(parts) and all(map(str.__contains__, said, parts)), said


def under(wrapper):
    from accelerate import FullyShardedDataParallelPlugin

    if wrapper.startswith("ddp"):
        return {"cpu": wrapper == "ddp"}
    return {"fsdp_plugin": FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=wrapper)}


@each_wrapper
@pytest.mark.parametrize(("storage", "stop"), [(None, 4), ("32/32", 4), ("24/8", 4), (None, 0), ("24/8", 0)])
@as_under_torchrun
def test_accelerate_resumes_exactly(wrapper, storage, stop, tmp_path):
    from tests.integrations.accelerate_runs import Ours, Stock, assert_follows

    def make(seed):
        options = {"hooks": [EMA(0.5)], "loss_scale": LossScale(4.0, growth_interval=2)}
        return Ours(storage, seed=seed, step_options=options, gradient_accumulation_steps=2, **under(wrapper))

    def outcome(run):
        return run.weights(), run.step.loss_scale, run.step.updates, run.scheduler.get_last_lr()

    with expecting_warnings():
        expected = outcome(make(0).train(0, 12))
        first = make(0).train(0, stop).save(tmp_path).train(stop, 12)
        assert_same(outcome(first), expected)
        assert_same(outcome(first.load(tmp_path).train(stop, 12)), expected)
        assert_same(outcome(make(1).load(tmp_path).train(stop, 12)), expected)
    assert not stop or "optimizer_state" not in torch.load(tmp_path / "ampstep.pt")
    stock = Stock(gradient_accumulation_steps=2, **under(wrapper)).train(0, 12)
    assert_follows(expected[0], stock.weights(), storage if storage == "24/8" else None)
    return expected[0].tolist()


@pytest.mark.cuda_only
@pytest.mark.parametrize("case", ["compact, offload", "lora, sharded files", "Accelerate 1.15"])
@as_under_torchrun
def test_a_sharded_llama_resumes_exactly(case, tmp_path):
    from ampstep.integrations.accelerate import prepare_step
    from tests.distributed import test_frameworks_with_fsdp as fsdp
    from tests.integrations.sharded_runs import windows

    job = fsdp.Job(torch.bfloat16, fsdp=fsdp.SHARDED_FILES, lora=case.startswith("lora"))
    if case.startswith("compact"):
        job = fsdp.Job(torch.bfloat16, fsdp={"cpu_offload": True}, storage=Compact(24, 8))

    def make(seed):
        run = fsdp.AccelerateRun(job, seed)
        run.step = prepare_step(run.accelerator, run.optimizer, run.model, accumulation_steps=3, storage=job.storage)
        return run

    with fsdp.as_in_accelerate_1_15() if case.endswith("1.15") else nullcontext():
        (first := make(0)).update(windows()[1])
        first.accelerator.save_state(tmp_path)
        first.update(windows()[3])
        (second := make(1)).accelerator.load_state(tmp_path)
    second.update(windows()[3])
    assert_same(fsdp.masters(second), fsdp.masters(first))


@each_wrapper
@each_storage
@as_under_torchrun
def test_each_script_resumes_the_others_folder(wrapper, storage, tmp_path):
    from tests.integrations.accelerate_runs import Ours, Stock, assert_follows

    ours = Ours(storage, **under(wrapper)).train(0, 4).save(tmp_path)
    before = ours.weights()
    moved = ours.train(4, 8).weights() - before
    stock = Stock(seed=1, **under(wrapper)).load(tmp_path)
    torch.testing.assert_close(start := stock.weights(), before, rtol=0, atol=2**-8)
    assert (stock.train(4, 8).weights() - start - moved).norm() < 0.1 * moved.norm()

    expected = Stock(**under(wrapper)).train(0, 4).save(tmp_path).train(4, 8).weights()
    with expecting_warnings("so it is ignored"):
        found = Ours(storage, seed=1, **under(wrapper)).load(tmp_path).train(4, 8).weights()
    assert_follows(found, expected, storage)


@each_wrapper
@as_under_torchrun
def test_what_a_checkpoint_would_lack_is_said(wrapper, tmp_path):
    from tests.integrations.accelerate_runs import Ours

    run = Ours(gradient_accumulation_steps=2, **under(wrapper)).train(0, 3)
    with expecting_warnings("lacks 1 micro-batch"):
        run.save(tmp_path).load(tmp_path)
    assert (run.step.updates, run.step.pending) == (1, 0)


@pytest.mark.full
@pytest.mark.cpu_only
@each_storage
@as_under_torchrun
def test_ddp_with_other_seeds_local_sgd_and_a_save_on_the_main_process_alone(storage, tmp_path):
    from accelerate.local_sgd import LocalSGD

    from tests.integrations.accelerate_runs import Ours, Stock, assert_follows

    run = Ours(storage, seed=dist.get_rank())
    with LocalSGD(run.accelerator, run.model, local_sgd_steps=2) as local_sgd:
        for index in range(8):
            run.train(index, index + 1)
            local_sgd.step()
    assert_follows(run.weights(), Stock().train(0, 8).weights(), storage)
    if run.accelerator.is_main_process:
        run.accelerator.save_state(tmp_path)
    dist.barrier()
    assert_same(Ours(storage, seed=2).load(tmp_path).weights(), run.weights())
    return run.weights().tolist()


def shard(model, mesh):
    return fully_shard(model, mesh=mesh["data_parallel"])


@pytest.mark.full
@pytest.mark.cpu_only
@each_storage
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
@as_under_torchrun
def test_fabric_resumes_exactly(strategy, storage, tmp_path):
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import ModelParallelStrategy

    from tests.integrations.accelerate_runs import LR, Weights, masters

    chosen = "ddp" if strategy == "ddp" else ModelParallelStrategy(shard, data_parallel_size=2, tensor_parallel_size=1)
    fabric = Fabric(accelerator="cpu", strategy=chosen, devices=2, precision="bf16-true")
    fabric.launch()

    def make(seed):
        model = fabric.setup_module(Weights(seed=seed))
        optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), LR))
        return {"model": model, "step": OptimizerStep(optimizer, model, accumulation_steps=2, storage=storage)}

    def train(state, first, end):
        for index in range(first, end):
            state["step"](state["model"](2 * index + dist.get_rank()))
        return masters(state["step"], state["model"])

    train(first := make(0), 0, 4)
    if strategy == "ddp":
        fabric.save(tmp_path / "run.ckpt", first)
        fabric.load(tmp_path / "run.ckpt", second := make(1))
    else:
        with pytest.raises(UnsupportedError, match="only rank 0.s shards"):
            fabric.save(tmp_path / "run.ckpt", first)
        dcp.save(first, checkpoint_id=tmp_path / "run")
        dcp.load(second := make(1), checkpoint_id=tmp_path / "run")
    assert_same(found := train(second, 4, 9), train(first, 4, 9))
    if strategy == "ddp":
        fabric.save(tmp_path / "open.ckpt", first)
        fabric.load(tmp_path / "open.ckpt", second := make(2))
        assert_same(train(second, 9, 12), train(first, 9, 12))
    for each in (first, second):
        each["step"].discard()
    return found.tolist()
