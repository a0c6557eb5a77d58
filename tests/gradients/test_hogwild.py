"""`shared_model`: first within one process, then with real workers."""

import copy
import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, Adam
from torch.optim.lr_scheduler import StepLR

from ampstep import EMA, OptimizerStep
from tests.support import assert_same, gradient, make_step, mlp, mlp_loss, parameter, poisoned, through_a_file

pytestmark = pytest.mark.cpu_only
TOLERANCE = {"fp32": 1e-6, "fp16": 2e-3, "bf16": 2e-2}


def holder(value, mode="fp32"):
    return nn.ParameterList([parameter([value], mode)])


def worker(shared, mode, engine, **options):
    own = holder(99.0, mode)
    optimizer = SGD(shared.parameters(), lr=1)
    return own[0], make_step(optimizer, own, mode=mode, engine=engine, shared_model=shared, **options)


def test_equals_a_plain_push_and_pull_loop(mode, engine):
    shared, own, plain_shared = mlp().share_memory(), mlp(mode, seed=1), mlp()
    optimizer, plain = (SGD(model.parameters(), lr=0.1, momentum=0.9) for model in (shared, plain_shared))
    options = {"accumulation_steps": 2, "max_grad_norm": 0.5, "scheduler": StepLR(optimizer, 1, 0.8)}
    step = make_step(optimizer, own, mode=mode, engine=engine, shared_model=shared, **options)
    schedule, fp32 = StepLR(plain, 1, 0.8), OptimizerStep(SGD([parameter([0.0])]))
    for update in range(4):
        plain_own = copy.deepcopy(plain_shared)
        for model in (shared, plain_shared):
            model[3].bias.data += 0.25  # Another worker's update, which this one sees only after its own.
        for index in (2 * update, 2 * update + 1):
            step(mlp_loss(step, own, index))
            (mlp_loss(fp32, plain_own, index) / 2).backward()
        nn.utils.clip_grad_norm_(plain_own.parameters(), 0.5)
        for target, source in zip(plain_shared.parameters(), plain_own.parameters(), strict=True):
            target.grad = source.grad
        plain.step()
        schedule.step()
    torch.testing.assert_close(shared.state_dict(), plain_shared.state_dict(), rtol=0, atol=TOLERANCE[mode[:4]])
    assert step.engine == engine
    for ours, theirs in zip(own.parameters(), shared.parameters(), strict=True):
        assert torch.equal(ours, theirs.to(ours.dtype)) and theirs.is_shared()
        assert ours.grad is None and theirs.grad is None


@pytest.mark.parametrize("shared_is", ["fp32", "alike", "frozen"])
def test_workers_build_on_each_others_updates(mode, engine, shared_is):
    shared = holder(0.0, mode if shared_is == "alike" else "fp32").requires_grad_(shared_is != "frozen").share_memory()
    (a, first), (b, second) = worker(shared, mode, engine), worker(shared, mode, engine, weight_decay=0.5)
    assert a.item() == b.item() == 0
    first(gradient(a, 2))
    assert (shared[0].item(), a.item(), b.item()) == (-2, -2, 0)
    assert second(poisoned(gradient(b, 1), b)).skipped and shared[0].item() == -2
    second(gradient(b, 3))
    first(gradient(a, 1))
    assert (shared[0].item(), a.item(), b.item()) == (-5, -5, -4) and shared[0].is_shared()


def test_ema_is_applied_to_the_workers_own_model(mode, engine):
    shared, ema = holder(0.0), EMA(0.5)
    p, step = worker(shared, mode, engine, hooks=[ema])
    step(gradient(p, 1))
    step(gradient(p, 1))
    with ema.applied():
        assert (p.item(), shared[0].item()) == (-1.5, -2)
    assert p.item() == -2


@pytest.mark.parametrize("stop", [2, 3])
def test_resume_of_a_lone_worker_is_exact(mode, engine, stop):
    def run(indices, saved=None):
        shared, own = mlp(), mlp(mode)
        options = {"engine": engine, "shared_model": shared, "accumulation_steps": 2}
        everything = [shared, own, step := make_step(Adam(shared.parameters()), own, mode=mode, **options)]
        for each, state in zip(everything, saved or (), strict=False):
            each.load_state_dict(state)
        for index in indices:
            step(mlp_loss(step, own, index))
        return through_a_file([each.state_dict() for each in everything])

    assert_same(run(range(stop, 6), run(range(stop)))[:2], run(range(6))[:2])


def test_refusals_leave_the_workers_model_alone():
    shared, own = holder(0.0), holder(1.0)
    for optimizer, model, message in [
        (SGD(shared.parameters()), None, "needs model"),
        (SGD(shared.parameters()), shared, "needs model"),
        (SGD(shared.parameters()), nn.ParameterList([torch.ones(2)]), "differ in parameter 0"),
        (SGD(own.parameters()), own, r"built on shared_model.parameters\(\)"),
        (LBFGS(shared.parameters()), own, "trial weights"),
    ]:
        with pytest.raises(ValueError, match=message):
            OptimizerStep(optimizer, model, shared_model=shared)
    assert own[0].item() == 1


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.full
def test_real_processes(method, engine):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this platform cannot {method}")
    root = Path(__file__).parents[2]
    command = [sys.executable, "-m", "tests.gradients.hogwild_workers", method, engine]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["fp32", "fp16", "bf16-master"]
