"""Stopping anywhere and going on gives the same bits as not stopping."""

import copy
import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

from ampstep import CheckpointError, History, Hook, LossScale, OptimizerStep, StalledError, cast_model
from tests.checkpoint.runs import Run
from tests.support import (
    MASTER_MODES,
    MODES,
    assert_same,
    gradient,
    make_step,
    mlp,
    parameter,
    through_a_file,
    weight_dtype,
    weights,
)

FAULTS = {4: "gradient", 9: "loss"}
ORDERS = [("model", "step"), ("step", "model")]


def test_every_micro_batch_is_a_place_to_stop(mode, engine):
    """That includes the start, just after a skip, and windows that are already doomed."""
    never_saved = Run(mode, engine, faults=FAULTS).train(0, 21)
    assert (never_saved.step.updates, never_saved.step.skips) == (5, 2)
    saver = Run(mode, engine, faults=FAULTS)
    for stop in range(17):
        resumed = Run(mode, engine, faults=FAULTS, seed=1).load(saver.save(), ORDERS[stop % 2]).train(stop, 21)
        assert_same(resumed.observed(), never_saved.observed(), f"stop {stop}")
        assert_same(resumed.results, {index: never_saved.results[index] for index in range(stop, 21)})
        saver.train(stop, stop + 1)
    assert_same(saver.train(17, 21).observed(), never_saved.observed())


@pytest.mark.cpu_only
@pytest.mark.full
def test_resume_in_a_new_process(tmp_path, engine):
    expected = {}
    for mode in MODES:
        run = Run(mode, engine, faults=FAULTS).train(0, 7)
        torch.save(run.save(), tmp_path / f"{mode}.pt")
        expected[mode] = run.train(7, 18).observed()
    program = f"""
import sys, torch
from tests.checkpoint.runs import Run
torch.set_num_threads({torch.get_num_threads()})
found = {{}}
for mode in {MODES}:
    saved = torch.load(f"{{sys.argv[1]}}/{{mode}}.pt", weights_only=True)
    found[mode] = Run(mode, {engine!r}, faults={FAULTS}, seed=1).load(saved).train(7, 18).observed()
torch.save(found, f"{{sys.argv[1]}}/found.pt")
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], cwd=Path(__file__).parents[2], check=True, timeout=600)
    assert_same(torch.load(tmp_path / "found.pt", weights_only=True), expected)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("stop", [0, 7])
def test_rolling_a_live_run_back_twice_from_one_state(mode, engine, order, stop):
    run = Run(mode, engine, faults=FAULTS).train(0, stop)
    saved = {"model": copy.deepcopy(run.model.state_dict()), "step": run.step.state_dict()}
    untouched = through_a_file(saved)
    expected = run.train(stop, 17).observed()
    for _ in range(2):
        assert_same(run.load(saved, order).train(stop, 17).observed(), expected)
    assert_same(saved, untouched)


def test_a_loaded_step_saves_what_it_loaded(mode, engine):
    saved = Run(mode, engine, faults=FAULTS).train(0, 8).save()
    assert_same(Run(mode, engine, seed=1).load(saved, ["step"]).step.state_dict(), saved["step"])


def test_looking_at_the_masters_between_the_two_loads_does_no_harm(mode, engine):
    run = Run(mode, engine).train(0, 7)
    saved = run.save()
    resumed = Run(mode, engine, seed=1).load(saved, ["step"])
    weights(resumed.step)
    assert_same(resumed.load(saved, ["model"]).train(7, 12).observed(), run.train(7, 12).observed())


def test_masters_are_not_rebuilt_from_16_bits(engine):
    def build():
        p = parameter([1.0], "fp16-master")
        return p, make_step(AdamW([p], lr=1e-5, weight_decay=0), mode="fp16-master", engine=engine)

    p, step = build()
    for _ in range(10):
        step(gradient(p, 1))
    q, resumed = build()
    resumed.load_state_dict(through_a_file(step.state_dict()))
    step(gradient(p, 1))
    resumed(gradient(q, 1))
    assert p.item() == 1 and weights(resumed)[0].item() == pytest.approx(1 - 11e-5, abs=1e-6)
    assert_same(weights(resumed), weights(step))


@pytest.mark.parametrize("own_scaler", [False, True])
def test_the_scale_grows_on_time(engine, own_scaler, device):
    def build(scale):
        p = parameter([0.0])
        scaler = torch.amp.GradScaler(device, init_scale=scale) if own_scaler else LossScale(init_scale=scale)
        return p, scaler, OptimizerStep(SGD([p], lr=1), precision="fp16", loss_scale=scaler, engine=engine)

    p, _, step = build(1024.0)
    for _ in range(1999):
        step(gradient(p, 1))
    q, scaler, resumed = build(65536.0)
    resumed.load_state_dict(through_a_file(step.state_dict()))
    assert resumed.loss_scale == 1024
    resumed(gradient(q, 1))
    assert resumed.loss_scale == 2048 and (not own_scaler or scaler.get_scale() == 2048)


def test_runs_of_overflows_and_of_skips_carry_on():
    def build():
        scale = LossScale(init_scale=64.0, hysteresis=2)
        faults = dict.fromkeys(range(9), "gradient")
        return Run("fp16", faults=faults, accumulation_steps=1, loss_scale=scale, max_consecutive_skips=3)

    resumed = build().load(build().train(0, 1).save()).train(1, 2)
    assert resumed.step.loss_scale == 32
    with pytest.raises(StalledError):
        resumed.train(2, 3)


@pytest.mark.parametrize("stop", [4, 5, 10])
def test_after_add_param_group(mode, engine, stop):
    def build(seed):
        return Run(mode, engine, seed=seed, scheduler=None, optimizer=lambda m: AdamW(m[:2].parameters(), lr=0.02))

    def widen(run):
        run.optimizer.add_param_group({"params": run.model[3].parameters(), "lr": 0.005})
        return run

    run = widen(build(0).train(0, 4)).train(4, stop)
    saved = run.save()
    with pytest.raises(CheckpointError, match="add_param_group"):
        build(1).load(saved)
    assert_same(widen(build(1)).load(saved).train(stop, 15).observed(), run.train(stop, 15).observed())


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("frozen_first", [False, True])
@pytest.mark.parametrize("built_frozen", [False, True])
def test_frozen_parameters(mode, order, frozen_first, built_frozen):
    def build(seed, frozen):
        model = mlp(mode, seed)
        model[0].requires_grad_(not frozen)
        return Run(mode, model=model)

    def go_on(run):
        run.model[0].requires_grad_(False)
        run.train(9, 12).model[0].requires_grad_(True)
        return run.train(12, 18).observed()

    run = build(0, frozen_first).train(0, 6)
    run.model[0].requires_grad_(False)
    saved = run.train(6, 9).save()
    assert_same(go_on(build(1, built_frozen).load(saved, order)), go_on(run))


@pytest.mark.parametrize("mode", MASTER_MODES)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("edited", ["weight", "master"])
def test_an_edit_just_before_saving_is_kept(mode, engine, order, edited):
    run = Run(mode, engine).train(0, 6)
    with torch.no_grad():
        tensor = run.model[0].weight.data if edited == "weight" else next(run.step.named_parameters())[1]
        tensor[0] = 0.123
    saved = run.save()
    assert_same(Run(mode, engine, seed=1).load(saved, order).train(6, 12).observed(), run.train(6, 12).observed())


def test_changed_options_are_restored_unless_the_step_is_built_otherwise():
    run = Run(scheduler=None).train(0, 4)
    run.step.accumulation_steps, run.optimizer.param_groups[0]["lr"] = 5, np.float64(0.003)
    saved = run.save()
    resumed = Run(scheduler=None).load(saved)
    assert resumed.step.accumulation_steps == 5 and resumed.optimizer.param_groups[0]["lr"] == 0.003
    assert Run(scheduler=None, accumulation_steps=2).load(saved).step.accumulation_steps == 2


class Odd(nn.Module):
    """Sparse, tied, scalar, empty, unused, complex and channels_last parameters."""

    def __init__(self, mode, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.table, self.conv = nn.Embedding(5, 4, sparse=True), nn.Conv2d(2, 2, 2)
        self.first, self.second, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(2, 2)
        self.second.weight = self.first.weight
        self.gain, self.empty = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.zeros(0))
        self.conv.to(memory_format=torch.channels_last)
        cast_model(self, weight_dtype(mode))
        self.phase = nn.Parameter(torch.randn(3, dtype=torch.complex64))

    def forward(self, index):
        x = self.second(self.first(self.table(torch.tensor([index % 5, 1, 1, 3]))))
        rest = self.phase.abs().sum() + self.empty.float().sum()
        return self.conv(x.view(1, 2, 2, 4)).float().square().mean() * self.gain.float() + rest


@pytest.mark.parametrize("stop", [3, 4, 5])
def test_unusual_parameters(mode, stop):
    class OddRun(Run):
        def loss(self, index):
            with self.step.autocast():
                return self.model(index)

    def optimizers(model):
        dense = [p for p in model.parameters() if p is not model.table.weight]
        return [AdamW(dense, lr=0.01), torch.optim.SparseAdam(model.table.parameters(), lr=0.01)]

    run = OddRun(mode, model=Odd(mode, 0), optimizer=optimizers).train(0, stop)
    resumed = OddRun(mode, model=Odd(mode, 1), optimizer=optimizers).load(run.save())
    assert_same(resumed.train(stop, 12).observed(), run.train(stop, 12).observed())
    assert resumed.step.updates == 4 and resumed.model.unused.weight not in resumed.optimizer.state


def test_a_window_of_weight_zero_is_still_open():
    run = Run()
    run.step(run.loss(0), weight=0)
    resumed = Run(seed=1).load(run.save())
    assert resumed.step.pending == 1
    assert_same(resumed.train(1, 6).observed(), run.train(1, 6).observed())


def test_saving_from_a_hook_after_the_update(mode, engine):
    class Save(Hook):
        def after_update(self, step, result):
            self.saved = run.save()

    saver, history, other = Save(), History(), History()
    run = Run(mode, engine, hooks=[history, saver])
    run.train(0, 6)
    resumed = Run(mode, engine, seed=1, hooks=[other]).load(saver.saved)
    assert_same(resumed.train(6, 12).observed(), run.train(6, 12).observed())
    assert other.points == history.points and len(other.points) == 4


@pytest.mark.parametrize("method", ["on_backward", "before_update"])
@pytest.mark.parametrize("action", ["state_dict", "load_state_dict"])
def test_the_middle_of_a_call_is_no_place_to_save_or_load(method, action):
    arguments = [Run(hooks=[]).step.state_dict()] if action == "load_state_dict" else []
    hook = type("Early", (Hook,), {method: lambda self, step, *_: getattr(step, action)(*arguments)})()
    with pytest.raises(CheckpointError, match="after_update"):
        Run(hooks=[hook]).train(0, 3)


def test_state_that_weights_only_refuses_is_kept_with_a_warning(caplog):
    run = Run()
    run.hook.reasons["range"] = range(3)
    with caplog.at_level(logging.WARNING, "ampstep"):
        state = run.step.state_dict()
    assert "CountSkips.state.range holds a range" in caplog.text
    resumed = Run()
    resumed.step.load_state_dict(state)
    assert resumed.hook.reasons["range"] == range(3)
