"""Saving on some ranks and resuming on the same or other ones."""

import math
import os
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.placement_types import _StridedShard

from ampstep import EMA, AdaptiveClip, CheckpointError, LossScale
from tests.distributed.pool import RankFailure
from tests.distributed.support import as_lists, batch, data_ranks, net, on, squared_error, whole_weights, wrap
from tests.support import assert_same, make_step, through_a_file, whole

KINDS = [on(2, "ddp"), on(2, "zero"), on(2, "fsdp"), on(4, "hsdp"), on(4, "fsdp+tp")]
SHARES = 4


class Job:
    """A run with every kind of state. Each micro-batch is the same rows, however many ranks share them."""

    def __init__(self, kind, mode, engine="auto", seed=0, model=None, **options):
        self.share, self.shares = (0, 1) if kind == "none" else data_ranks(kind)
        self.model = wrap(model or net(mode, seed), "ddp" if kind == "zero" else kind)
        if kind == "zero":
            optimizer = ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.AdamW, lr=0.02, eps=0.01)
        else:
            optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.02, eps=0.01)
        self.optimizer, self.ema = optimizer, EMA(0.5)
        self.step = make_step(
            optimizer,
            self.model,
            mode=mode,
            engine="auto" if kind == "zero" else engine,
            loss_scale=LossScale(16.0, growth_interval=2) if mode.startswith("fp16") else None,
            accumulation_steps=2,
            clip=AdaptiveClip(warmup=2),
            scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9),
            hooks=[self.ema],
            **options,
        )

    def train(self, start, stop):
        for index in range(start, stop):
            x = torch.cat([batch(index, share) for share in range(self.share, SHARES, self.shares)])
            with self.step.autocast():
                loss = squared_error(self.model(x), x)
            self.step(loss * (math.nan if (index, self.share) == (2, 0) else 1), weight=len(x))
        return self

    def outcome(self):
        step, averages = self.step, self.ema.state_dict()["parameters"].values()
        tensors = [*whole_weights(step), *map(whole, averages), *map(whole, self.model.parameters())]
        return [step.updates, step.skips, step.loss_scale, step.pending], as_lists(t.flatten() for t in tensors)

    def save(self, folder, mid_window=False):
        state = self.step.state_dict(mid_window=True) if mid_window else self.step
        dcp.save({"model": get_model_state_dict(self.model), "step": state}, checkpoint_id=folder)

    def load(self, folder, mid_window=False):
        state = {"model": get_model_state_dict(self.model)}
        state["step"] = self.step.state_dict(mid_window=True) if mid_window else self.step
        dcp.load(state, checkpoint_id=folder)
        set_model_state_dict(self.model, state["model"])
        if mid_window:
            self.step.load_state_dict(state["step"])
        return self


@pytest.mark.parametrize("kind", KINDS)
def test_resume_between_windows_is_exact(kind, mode, engine, tmp_path):
    job = Job(kind, mode, engine).train(0, 6)
    assert isinstance(job.step, Stateful)
    job.save(tmp_path)
    resumed = Job(kind, mode, engine, seed=1).load(tmp_path)
    assert_same(resumed.train(6, 10).outcome(), job.train(6, 10).outcome())
    assert job.step.updates == 4 and job.step.skips == 1


@pytest.mark.parametrize("kind", KINDS)
def test_checkpoint_from_before_the_first_update_loads_into_a_used_step(kind, tmp_path):
    job = Job(kind, "bf16-master")
    job.save(tmp_path)
    resumed = Job(kind, "bf16-master", seed=1).train(0, 5)
    resumed.step.discard()  # Or it would ask the checkpoint for an open window.
    resumed.load(tmp_path)
    assert_same(resumed.train(0, 6).outcome(), job.train(0, 6).outcome())


def train_and_save(kind, mode, folder, stop=6):
    job = Job(kind, mode).train(0, stop)
    job.save(folder)
    return job.outcome(), job.train(stop, 10).outcome()


def load_and_train(kind, mode, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        job = Job(kind, mode, seed=1).load(folder)
    return job.outcome(), job.train(6, 10).outcome()


@pytest.mark.parametrize("mode", ["fp32", "fp16-master"])
@pytest.mark.parametrize("saved_as", ["ddp", "zero", "fsdp"])
@pytest.mark.parametrize(
    ("kind", "size"), [("none", 0), ("fsdp", 1), ("ddp", 4), ("zero", 4), ("fsdp", 4), ("fsdp+tp", 4)]
)
@pytest.mark.full
def test_saved_on_2_ranks_resumes_on_1_or_4(pool, tmp_path, mode, saved_as, kind, size):
    saved, (counters, expected) = pool(2).run(train_and_save, kind=saved_as, mode=mode, folder=tmp_path)[0]
    arguments = {"kind": kind, "mode": mode, "folder": tmp_path}
    for loaded, ended in pool(size).run(load_and_train, **arguments) if size else [load_and_train(**arguments)]:
        assert_same(loaded, saved)
        assert ended[0] == counters
        for found, wanted in zip(ended[1], expected, strict=True):
            assert found == pytest.approx(wanted, abs=1e-6 if mode == "fp32" else 6e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stop", [1, 3, 6, 7])
@pytest.mark.parametrize("mode", ["fp32", "fp16-master"])
def test_each_ranks_own_file_resumes_at_any_micro_batch(kind, mode, stop):
    job = Job(kind, mode).train(0, stop)
    # torch 2.6 does not allow its own placement for FSDP with tensor parallelism.
    torch.serialization.add_safe_globals([_StridedShard])
    state = through_a_file({"model": job.model.state_dict(), "step": job.step.state_dict()})
    resumed = Job(kind, mode, seed=1)
    resumed.step.load_state_dict(state["step"])
    resumed.model.load_state_dict(state["model"])
    assert_same(resumed.train(stop, 10).outcome(), job.train(stop, 10).outcome())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stop", [1, 6, 7])
@pytest.mark.parametrize("mode", ["fp32", "fp16-master"])
def test_mid_window_template_keeps_each_ranks_gradients(kind, mode, stop, tmp_path):
    job = Job(kind, mode).train(0, stop)
    job.save(tmp_path, mid_window=True)
    resumed = Job(kind, mode, seed=1).load(tmp_path, mid_window=True)
    assert_same(resumed.train(stop, 10).outcome(), job.train(stop, 10).outcome())


@pytest.mark.parametrize("kind", KINDS)
def test_open_window_through_plain_stateful_is_refused_on_all_ranks_and_not_lost(kind, tmp_path):
    job = Job(kind, "bf16-master").train(0, 7)
    job.save(tmp_path)
    resumed = Job(kind, "bf16-master", seed=1)
    before = resumed.outcome()
    with pytest.raises(CheckpointError, match=r"mid-window.*state_dict\(mid_window=True\)"):
        dcp.load({"step": resumed.step}, checkpoint_id=tmp_path)
    assert_same(resumed.outcome(), before)
    resumed.load(tmp_path, mid_window=True)
    assert_same(resumed.train(7, 10).outcome(), job.train(7, 10).outcome())


def load_is_refused(kind, folder):
    with pytest.raises(CheckpointError, match="open window of 2 rank"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        Job(kind, "fp32").load(folder)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_open_window_is_refused_on_another_number_of_ranks(pool, tmp_path, kind):
    pool(2).run(train_and_save, kind=kind, mode="fp32", folder=tmp_path, stop=7)
    load_is_refused("none", tmp_path)
    pool(4).run(load_is_refused, kind=kind, folder=tmp_path)


def state_of_rank_0(job, folder):
    state = {"model": job.model.state_dict(), "step": job.step.state_dict()}
    if dist.get_rank() == 0:
        torch.save(state, folder / "state.pt")
    dist.barrier()
    return torch.load(folder / "state.pt", weights_only=True, map_location="cpu")


@pytest.mark.ranks(2)
def test_ddp_resumes_from_one_file_between_windows(mode, tmp_path):
    job, resumed = Job("ddp", mode).train(0, 6), Job("ddp", mode, seed=1)
    state = state_of_rank_0(job, tmp_path)
    resumed.model.load_state_dict(state["model"])
    resumed.step.load_state_dict(state["step"])
    assert_same(resumed.train(6, 10).outcome(), job.train(6, 10).outcome())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("kind", "stop"), [("ddp", 7), ("zero", 6), ("fsdp", 6), ("fsdp", 7)])
def test_rank_1_never_takes_what_belongs_to_rank_0(kind, stop, tmp_path):
    state, resumed = state_of_rank_0(Job(kind, "fp32").train(0, stop), tmp_path), Job(kind, "fp32")
    if dist.get_rank() == 1:
        with pytest.raises(CheckpointError):
            resumed.step.load_state_dict(state["step"])


@pytest.mark.ranks(2)
def test_shards_of_equal_size_are_not_taken_for_another_ranks(tmp_path):
    def build():
        model = wrap(torch.nn.Linear(6, 4), "fsdp")
        return model, make_step(torch.optim.AdamW(model.parameters()), model, mode="fp32")

    job = Job("fsdp", "fp32")
    job.model, job.step = build()
    job.step(job.model(batch(0, 0)).square().mean())
    state = state_of_rank_0(job, tmp_path)
    if dist.get_rank() == 1:
        with pytest.raises(CheckpointError, match="rank"):
            build()[1].load_state_dict(state["step"])


@pytest.mark.ranks(2)
@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_async_save_while_training_goes_on(kind, tmp_path):
    job = Job(kind, "bf16-master").train(0, 6)
    # torch 2.6 does not copy CPU tensors before it writes them. The step's state is a copy already.
    state = {
        "model": {name: value.clone() for name, value in get_model_state_dict(job.model).items()},
        "step": job.step,
    }
    saving = dcp.async_save(state, checkpoint_id=tmp_path, process_group=dist.new_group(backend="gloo"))
    expected = job.train(6, 10).outcome()
    saving.result()
    assert_same(Job(kind, "bf16-master", seed=1).load(tmp_path).train(6, 10).outcome(), expected)


def crashing_run(kind, folder):
    job = Job(kind, "fp16-master").train(0, 6)
    job.save(folder)
    job.train(6, 7)
    if dist.get_rank() == 1:
        os._exit(9)  # As abrupt as a kill: no clean-up, and no word to the others.
    job.train(7, 10)


def whole_run(kind):
    return Job(kind, "fp16-master").train(0, 10).outcome()


@pytest.mark.cpu_only  # NCCL finds a dead rank only at its timeout.
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.full
def test_rank_is_killed_and_new_processes_resume(pool, tmp_path, kind):
    expected = pool(2).run(whole_run, kind=kind)
    with pytest.raises(RankFailure, match=r"(?s)rank 0 failed.*rank 1 died"):
        pool(2).run(crashing_run, kind=kind, folder=tmp_path)
    resumed = pool(2).run(load_and_train, kind=kind, mode="fp16-master", folder=tmp_path)
    assert_same([ended for _, ended in resumed], expected)
