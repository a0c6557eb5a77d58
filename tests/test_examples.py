"""The recipes in examples/ run, and do what they say."""

import importlib
import os
import re
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import SGD

from ampstep import AdaptiveClip, LossScale, cast_model
from tests.gradients.apex_double import LEVELS, amp_module, as_modules
from tests.support import assert_same, make_step, snapshot, weight_dtype, weights

ROOT = Path(__file__).parents[1]


def example(name):
    return importlib.import_module(f"examples.{name}")


def run_script(name):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize("level", LEVELS)
def test_apex(level, device):
    with amp_module():
        assert example("apex_amp").train(level, device) < 0.1


def test_apex_says_what_is_missing():
    with as_modules({"apex": None}), pytest.raises(SystemExit, match="25.05.*precision='fp16'"):
        run_script("apex_amp")


def test_tensorboard_norms(tmp_path, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.chdir(tmp_path)
    run_script("tensorboard_norms")
    log = events.EventAccumulator("runs/norms").Reload()
    parts = [log.Scalars(f"grad_2.0_norm/{name}") for name in ("0.weight", "0.bias", "2.weight", "2.bias")]
    totals = log.Scalars("grad_2.0_norm_total")
    assert [event.step for event in totals] == list(range(10, 101, 10))
    assert totals[0].value ** 2 == pytest.approx(sum(part[0].value ** 2 for part in parts), rel=1e-5)


def test_ema():
    last, averaged = example("ema").train()
    assert averaged < last / 3


def test_assert_trained(capsys):
    example("assert_trained").train(with_bug=False)
    run_script("assert_trained")
    assert "No gradient for 10 updates in a row: encoder.weight, encoder.bias." in capsys.readouterr().out


def test_lbfgs():
    assert example("lbfgs").train() == pytest.approx([1, -2, 0.5], abs=5e-3)


def test_sam():
    assert example("sam").train() < 0.1


@pytest.mark.cpu_only
def test_gan():
    assert example("gan").train() == pytest.approx([2, -1], abs=0.4)


@pytest.mark.cpu_only
@pytest.mark.full
def test_hogwild():
    command, paths = [sys.executable, "examples/hogwild.py"], [str(ROOT), *sys.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"\d+\.\d+", done.stdout))
    assert after < before / 4


@pytest.mark.cpu_only
@pytest.mark.full
def test_spike_control_ends_at_a_lower_loss():
    train = partial(example("spike_control").train, seed=0)
    unclipped = train(None)
    assert train(AdaptiveClip()) < unclipped and train(AdaptiveClip(on_spike="skip")) < unclipped


def test_adversarial():
    assert example("adversarial").train() < 0.05


def tied_model(mode):
    """The head is tied to the embeddings, so autocast caches a copy of the weights that the adversary moves."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 4), nn.Tanh(), nn.Linear(4, 5))
    model[2].weight = model[0].weight
    return cast_model(model, weight_dtype(mode))


def next_token_loss(model, tokens):
    return nn.functional.cross_entropy(model(tokens).float(), (tokens + 1) % 5)


@pytest.mark.parametrize("within_autocast", [False, True])
def test_the_adversary_equals_a_plain_fp32_loop(mode, engine, within_autocast):
    batches, reference = torch.randint(5, (4, 2, 8)), tied_model(mode).float()
    table, plain = reference[0].weight, SGD(reference.parameters(), lr=0.5)
    for window in batches:
        plain.zero_grad()
        for tokens, share in zip(window, (0.25, 0.75), strict=True):
            (share * next_token_loss(reference, tokens)).backward()
            original = table.detach().clone()
            table.data += 0.5 * table.grad / table.grad.norm()
            (share * next_token_loss(reference, tokens)).backward()
            table.data.copy_(original)
        plain.step()

    model = tied_model(mode)
    adversary = example("adversarial").Adversary(model[0].weight, distance=0.5)
    options = {"engine": engine, "hooks": [adversary], "accumulation_steps": 2}
    step = make_step(SGD(model.parameters(), lr=0.5), model, mode=mode, **options)
    with step.autocast() if within_autocast else torch.enable_grad():
        for index, tokens in enumerate(batches.flatten(0, 1)):
            adversary.compute_loss = partial(next_token_loss, model, tokens)
            with step.autocast():
                loss = adversary.compute_loss()
            step(loss, weight=1 + 2 * (index % 2))
    tolerance = {"fp32": 1e-6, "fp16": 2e-3, "bf16": 2e-2}[mode[:4]]
    torch.testing.assert_close(weights(step), list(reference.parameters()), rtol=0, atol=tolerance)


@pytest.mark.parametrize("mode", ["fp16", "fp16-master"])
def test_an_overflow_under_the_adversary_changes_nothing(mode, engine):
    model = tied_model(mode)
    adversary, optimizer = example("adversarial").Adversary(model[0].weight, distance=0.5), SGD(model.parameters())
    step = make_step(optimizer, model, mode=mode, engine=engine, hooks=[adversary], loss_scale=LossScale(2.0**30))
    adversary.compute_loss = partial(next_token_loss, model, torch.arange(5))
    before = snapshot(step, optimizer)
    assert step(adversary.compute_loss).reason == "overflow" and step.loss_scale == 2**29
    assert_same(snapshot(step, optimizer), before)
