"""`save_state` and `load_state` on one process."""

import gc

import pytest
import torch

accelerate = pytest.importorskip("accelerate")

from ampstep import EMA, CheckpointError, LossScale, OptimizerStep
from ampstep.integrations.accelerate import prepare_step
from ampstep.storage import packs
from tests.integrations.accelerate_runs import STORAGES, Ours, Stock, assert_follows, masters
from tests.memory import Alive
from tests.support import assert_same, without_masters

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(
    ("dtype", "storage"), [*((torch.bfloat16, each) for each in [*STORAGES, "16/16"]), (torch.float16, None)], ids=str
)
@pytest.mark.parametrize("stop", [0, 6, 7])
def test_it_resumes_exactly(dtype, storage, stop, tmp_path, caplog):
    def make(seed):
        options = {"hooks": [EMA(0.5)], "loss_scale": LossScale(4.0, growth_interval=2)}
        return Ours(storage, dtype, seed, options, gradient_accumulation_steps=2)

    straight = make(0).train(0, 12)
    first = make(0).train(0, stop).save(tmp_path).train(stop, 12)
    for run in (first, make(1)):  # The first goes back in its own process.
        run.load(tmp_path).train(stop, 12)
        assert_same(run.step.state_dict(), straight.step.state_dict())
        assert_same(run.weights(), straight.weights())
    assert straight.step.loss_scale == 32 and "optimizer_state" not in torch.load(tmp_path / "ampstep.pt")
    assert caplog.messages == []


@pytest.mark.parametrize("storage", STORAGES)
def test_eight_resumes_from_one_folder_follow_fp32(storage, tmp_path):
    Ours(storage).save(tmp_path)
    for first in range(0, 16, 2):
        run = Ours(storage, seed=1).load(tmp_path).train(first, first + 2).save(tmp_path)
    assert_follows(run.weights(), Stock().train(0, 16).weights(), storage)
    assert_same(Stock(torch.bfloat16).train(0, 16).weights(), Stock().weights())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nothing_stays_mapped_to_the_files(dtype, tmp_path):
    def make():
        return Ours(dtype=dtype, kind=lambda each, lr: torch.optim.AdamW(each, torch.tensor(lr), foreach=False))

    expected = make().train(0, 2).save(tmp_path).train(2, 4).weights()
    run = make().load(tmp_path)
    gc.collect()
    with open("/proc/self/maps") as regions:
        assert str(tmp_path) not in regions.read()
    assert_same(run.save(tmp_path).train(2, 4).weights(), expected)


@pytest.mark.parametrize("storage", STORAGES)
def test_a_script_without_the_step_resumes_its_folder(storage, tmp_path):
    ours = Ours(storage).train(0, 5).save(tmp_path)
    stock = Stock(seed=1).load(tmp_path)
    assert_same(stock.optimizer.state_dict(), without_masters(ours.optimizer.state_dict()))
    assert_same(stock.model.first.detach(), ours.model.first.detach().float())
    before = stock.weights(), ours.weights()
    moved = stock.train(5, 10).weights() - before[0], ours.train(5, 10).weights() - before[1]
    assert (moved[0] - moved[1]).norm() < 0.1 * moved[0].norm()


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("saved_by", ["stock", "an fp32 step", "stock, over an earlier run"])
def test_an_fp32_folder_replaces_the_whole_masters(storage, saved_by, tmp_path, caplog):
    if is_stale := saved_by.endswith("run"):
        Ours(storage).train(20, 25).save(tmp_path)
    first = Ours(dtype=torch.float32) if saved_by == "an fp32 step" else Stock()
    expected = first.train(0, 5).save(tmp_path).train(5, 10).weights()
    run = Ours(storage).train(30, 33)
    assert_follows(run.load(tmp_path).train(5, 10).weights(), expected, storage)
    assert ["so it is ignored" in each for each in caplog.messages] == [True] * is_stale


@pytest.mark.parametrize("storage", STORAGES)
def test_a_plain_bf16_folder_leaves_no_low_bits_or_window_behind(storage, tmp_path):
    stock = Stock(torch.bfloat16).train(0, 1).save(tmp_path)
    run = Ours(storage, gradient_accumulation_steps=2).train(0, 5).load(tmp_path)
    assert torch.equal(run.weights(), stock.weights()) and run.step.pending == 0


def test_automatic_names(tmp_path):
    def make():
        project = accelerate.utils.ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, iteration=8)
        return Ours("24/8", project_config=project)

    first = make()
    for index in range(3):  # As a text, checkpoint_10 would come before checkpoint_9.
        first.train(index, index + 1).accelerator.save_state()
    (second := make()).accelerator.load_state()
    assert torch.equal(second.weights(), first.weights()) and second.step.updates == 3


def test_two_steps_and_a_registered_object(tmp_path):
    def make():
        run, other = Ours(), Stock(torch.bfloat16).model
        other, optimizer = run.accelerator.prepare_model(other), torch.optim.SGD(other.parameters(), 1e-4, 0.9)
        run.accelerator.register_for_checkpointing(counter := torch.nn.BatchNorm1d(1))
        return run, other, prepare_step(run.accelerator, run.accelerator.prepare(optimizer), other), counter

    run, other, step, counter = make()
    step(other(0))
    counter.num_batches_tracked += 3
    run.train(0, 2).save(tmp_path)
    new_run, new_other, new_step, counter = make()
    new_run.load(tmp_path)
    assert_same([new_run.weights(), masters(new_step, new_other)], [run.weights(), masters(step, other)])
    assert (new_run.step.updates, new_step.updates, counter.num_batches_tracked) == (2, 1, 3)


def test_refusals_change_nothing(tmp_path):
    run = Ours().save(tmp_path).train(0, 2)
    before = run.weights()
    with pytest.raises(TypeError, match="must be the Accelerator"):
        prepare_step(run.optimizer, run.model)
    with pytest.raises(ValueError, match="that this accelerator has prepared"):
        prepare_step(run.accelerator, run.optimizer.optimizer, run.model)
    with pytest.raises(ValueError, match="folder does not exist"):
        run.load(tmp_path / "missing")
    with run.step.fp32_weights(), pytest.raises(CheckpointError, match=r"load_state\(\) was called inside"):
        run.load(tmp_path)
    (tmp_path / "ampstep.pt").write_bytes(b"cut short")
    with pytest.raises(CheckpointError, match="ampstep.pt cannot be read"):
        run.load(tmp_path)
    assert_same(run.weights(), before)


@pytest.mark.parametrize("storage", STORAGES)
def test_eight_resumes_with_a_plain_step_follow_fp32(storage, tmp_path, caplog):
    for first in range(0, 16, 2):
        run = Stock(torch.bfloat16)
        step = OptimizerStep(run.optimizer, run.model, scheduler=run.scheduler, storage=storage)
        if first:
            run.load(tmp_path)
        for index in (first, first + 1):
            step(run.model(index))
        run.save(tmp_path)
    assert_follows(masters(step, run.model), Stock().train(0, 16).weights(), storage)
    assert caplog.messages == []


@pytest.mark.parametrize("storage", ["24/8", "32/16"])
def test_saving_and_resuming_take_no_more_memory_than_training(storage, tmp_path, monkeypatch):
    monkeypatch.setattr(packs, "CAPACITY", {"cpu": 2048, "other": 2048})

    def make():
        accelerator = accelerate.Accelerator(cpu=True)
        model = torch.nn.ParameterList(torch.ones(2**12, dtype=torch.bfloat16) for _ in range(32))
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        step = prepare_step(accelerator, optimizer, model, storage=storage)
        return accelerator, lambda: step(sum(p.sum().float() for p in model))

    with Alive(32 * 2**12, counts_files=False) as alive:
        accelerator, train = make()
        train(), train()
        training = alive.per_parameter()
        accelerator.save_state(tmp_path)
        saving = alive.per_parameter()
    with Alive(32 * 2**12, counts_files=False) as alive:
        make()[0].load_state(tmp_path)
    on_disk = sum(each.stat().st_size for each in tmp_path.iterdir()) / (32 * 2**12)
    assert max(saving, alive.per_parameter()) < training and on_disk < {"24/8": 7.7, "32/16": 8.7}[storage]
