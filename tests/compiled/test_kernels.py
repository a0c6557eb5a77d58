"""The compiled kernels in real steps, with `engine="auto"`. These run on the PTX stand-in and on a GPU."""

import copy
import json
import math
import pickle

import pytest
import torch
from torch.optim import SGD, AdamW

from ampstep import ClipNorm, ClipValue, Compact, OptimizerStep
from ampstep.demo import cli as demo
from tests.compiled.runs import Run
from tests.cuda_standin.activity import watching
from tests.support import assert_same, gradient, parameter, poisoned

pytestmark = pytest.mark.compiled_only

STORAGES = [None, Compact(32, 32), Compact(32, 16), Compact(16, 16), Compact(24, 8), Compact(24, 4)]


@pytest.mark.parametrize("accumulation_steps", [1, 2])
@pytest.mark.parametrize("storage", STORAGES, ids=["default", "32-32", "32-16", "16-16", "24-8", "24-4"])
@pytest.mark.parametrize("mode", ["fp32", "fp16-master", "bf16-master"])
def test_they_give_numbas_very_bits(mode, storage, accumulation_steps):
    pytest.importorskip("numba")
    options = {"storage": storage, "accumulation_steps": accumulation_steps, "clip": ClipValue(1.0)}
    run = Run(mode, sizes=(8192 + 1024 + 700, 5), **options).train(2)
    with torch.device("cpu"):
        expected = Run(mode, sizes=(8192 + 1024 + 700, 5), **options).train(2)
    assert (run.step.engine, expected.step.engine) == ("triton", "numba")
    assert_same(run.bits(), expected.bits())


@pytest.mark.parametrize("storage", ["32/16/16", "24/8/8"])
@pytest.mark.parametrize("mode", ["fp32", "fp16-master", "bf16-master"])
def test_they_give_numbas_very_bits_with_compact_sums(mode, storage):
    pytest.importorskip("numba")

    def train():
        run = Run(mode, sizes=(2**14 + 700, 5), storage=storage, accumulation_steps=2, clip=ClipValue(1.0))
        for weight in (1, 2):
            run.step(run.loss(), weight=weight)
        return run

    run = train()
    with torch.device("cpu"):
        expected = train()
    assert (run.step.engine, expected.step.engine, run.step.updates) == ("triton", "numba", 1)
    assert_same(run.bits(), expected.bits())


def test_with_8_bit_sums_an_update_waits_once():
    run = Run(sizes=(2**14, 5), storage="24/8/8", accumulation_steps=2, max_grad_norm=1.0).train(1)
    for _ in range(2):
        loss = run.loss()
        with watching() as activity:
            result = run.step(loss)
        assert len(activity.waits) == result.updated, activity
    assert run.step.engine == "triton"


def test_a_large_models_longer_chunks_give_the_same_bits(monkeypatch):
    def train():
        return Run(sizes=[3 * 8192 + 5], storage=Compact(24, 8), accumulation_steps=2).train(1).bits()

    expected = train()
    monkeypatch.setattr("ampstep.engines.triton.engine.LARGE_SET", 2**14)
    assert_same(train(), expected)


CLIPS = {"2": ClipNorm(1.0), "1 per group": ClipNorm(1.0, 1, per_group=True), "inf": ClipNorm(1.0, math.inf)}


def in_two_groups(parameters):
    return AdamW([{"params": parameters[:1]}, {"params": parameters[1:], "maximize": True}], fused=True)


@pytest.mark.every_case
@pytest.mark.parametrize("clip", CLIPS)
def test_an_ordinary_update_waits_once_with_its_kernels_queued(clip):
    run = Run(make_optimizer=in_two_groups, sizes=(9, 5), accumulation_steps=2, clip=CLIPS[clip]).train(1)
    for _ in range(4):  # Being watched changes what torch's guards see, so the first window builds a plan.
        loss = run.loss()
        with watching() as activity:
            result = run.step(loss)
        assert len(activity.waits) == result.updated, activity
    assert activity.waits[0].startswith("event") and run.step.engine == "triton"


@pytest.mark.every_case
@pytest.mark.parametrize("clip", CLIPS)
def test_the_device_decides_as_the_host_does(clip):
    """The first update after a load is the host's."""
    on_device, on_host = (Run("fp16", in_two_groups, (9, 5), clip=CLIPS[clip]).train(1) for _ in range(2))
    for _ in range(2):
        on_host.step.load_state_dict(on_host.step.state_dict())
        assert_same(on_device.train(1).bits(), on_host.train(1).bits())
    before = on_device.bits()
    assert on_device.step(poisoned(on_device.loss(), on_device.parameters[1])).skipped
    assert_same(on_device.bits(), before)


def test_a_subnormal_peak_is_not_lost():
    p = parameter([0.0, 0.0])
    step = OptimizerStep(SGD([p], lr=1.0), clip=ClipValue(2.0**-140))
    assert step(gradient(p, [2.0**-130, 0])).clipped and p.tolist() == [-(2.0**-140), 0]


def test_a_pickle_does_not_need_triton_and_a_copy_takes_it_again():
    run = Run(sizes=[5]).train(1)
    assert b"triton" not in pickle.dumps(run.step)
    twin = copy.deepcopy(run)
    assert_same(twin.train(1).bits(), run.train(1).bits())
    assert twin.step.engine == "triton"


@pytest.mark.parametrize("storage", [[], ["--compact", "24/8"]], ids=["default", "24-8"])
def test_the_demo_trains_on_them(storage, capsys):
    assert demo.main(["--device", "cuda", "--precision", "bf16-master", "--updates", "3", "--json", *storage]) == 0
    (report,) = json.loads(capsys.readouterr().out)
    assert report["engine"] == "triton" and report["final_loss"] < report["first_loss"]
