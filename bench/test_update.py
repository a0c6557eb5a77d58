"""The update stage, and whole windows, against the fused recipe."""

import math
from functools import lru_cache

import pytest

from ampstep import EMA, ClipNorm, ClipValue, GradNormLogger, biases_and_norms
from bench.contenders import BASELINE, Ampstep, DropIn, fast_engine, make
from bench.race import Entrant, race, streaming
from bench.selection import is_slow
from bench.workloads import SETS, shapes_of

pytestmark = pytest.mark.parametrize("parameters", list(SETS))


# Building is slow and two contenders fill the memory, so conftest.py sorts the tests by set and contender.
@lru_cache(maxsize=1)
def rivals(parameters, device, small):
    shapes = shapes_of(parameters, small)
    return Entrant(make(BASELINE), shapes, device).checked(), streaming(shapes, device)


@lru_cache(maxsize=1)
def entrant(name, parameters, device, small):
    return Entrant(make(name), shapes_of(parameters, small), device).checked()


@pytest.fixture(scope="module", autouse=True)
def free_memory():
    yield
    rivals.cache_clear()
    entrant.cache_clear()


def test_update_stage(benchmark, name, parameters, device, small, rounds):
    (baseline, limit), ours = rivals(parameters, device, small), entrant(name, parameters, device, small)
    benchmark.group = f"update stage, {parameters}"
    others = {"limit": limit} if name.startswith(fast_engine(device)) and parameters in ("gpt2", "large") else {}
    count = rounds(parameters, 3 if is_slow(name) else 1)
    race(benchmark, device, count, ours.update_stage(), baseline=baseline.update_stage(), **others)


@pytest.mark.parametrize("micro_batches", [1, 8])
def test_window(benchmark, name, micro_batches, parameters, device, small, rounds):
    (baseline, _), ours = rivals(parameters, device, small), entrant(name, parameters, device, small)
    benchmark.group = f"window of {micro_batches}, {parameters}"
    others = {"baseline": baseline.window(micro_batches)}
    if micro_batches > 1 and name.startswith(fast_engine(device)) and parameters in ("many", "tiny"):
        others["backward"] = ours.backward_passes(micro_batches)
    race(benchmark, device, rounds(parameters, 1 + micro_batches // 2), ours.window(micro_batches), **others)


@pytest.mark.parametrize("mode", ["bf16-master", "24/8"])
def test_drop_in(benchmark, mode, parameters, device, small, rounds):
    """`ampstep.optim.AdamW`'s `step()` and `zero_grad()`, beside the step's update stage in the same storage."""
    contenders = DropIn(mode if "/" in mode else None), Ampstep(mode, "auto")
    ours, step = (Entrant(each, shapes_of(parameters, small), device).checked() for each in contenders)
    benchmark.group = f"drop-in, {parameters}"
    race(benchmark, device, 3 * rounds(parameters), ours.update_stage(), step=step.update_stage())


OPTIONS = {
    "ClipValue": lambda: {"clip": ClipValue(0.01)},
    "ClipNorm per group": lambda: {"clip": ClipNorm(1.0, per_group=True)},
    "ClipNorm, infinity norm": lambda: {"clip": ClipNorm(0.01, math.inf)},
    "decay with no_decay": lambda: {"weight_decay": "decouple", "no_decay": biases_and_norms},
    "GradNormLogger": lambda: {"hooks": [GradNormLogger(lambda norms, update: None)]},
    "EMA": lambda: {"hooks": [EMA(0.99)]},
}


@pytest.mark.parametrize("option", list(OPTIONS))
def test_option(benchmark, option, parameters, device, small, rounds):
    """These compute other updates than the baseline, which only clips by the norm. tests/ checks their values."""
    pytest.importorskip(fast_engine(device))
    baseline, _ = rivals(parameters, device, small)
    contender = Ampstep("fp16", fast_engine(device), **OPTIONS[option]())
    ours = Entrant(contender, baseline.shapes, device)
    benchmark.group = f"options, {parameters}"
    race(benchmark, device, rounds(parameters), ours.update_stage(), baseline=baseline.update_stage())
    assert contender.step.engine == fast_engine(device)
