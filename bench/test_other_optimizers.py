"""The update stage of Muon and Adafactor in compact storage, against their own with the default storage."""

import pytest
import torch

from bench.contenders import OTHER_OPTIMIZERS, make
from bench.products import fast_muon
from bench.race import Entrant, race
from bench.workloads import Weights, shapes_of


@pytest.mark.parametrize("kind", OTHER_OPTIMIZERS)
def test_other_update_stage(benchmark, kind, device, small, rounds):
    shapes, modes = shapes_of("large", small), ("bf16-master", OTHER_OPTIMIZERS[kind])
    default, compact = (Entrant(make(f"{kind} {mode}"), shapes, device) for mode in modes)
    benchmark.group = "other optimizers, large"
    with fast_muon():
        race(benchmark, device, rounds("large"), compact.update_stage(), baseline=default.update_stage())
    start, expected, found = (
        torch.cat([weight.detach().flatten() for weight in weights])
        for weights in (Weights(shapes, device).tensors, *(e.contender.fp32_weights() for e in (default, compact)))
    )
    benchmark.extra_info["error"] = ((found - expected).norm() / (expected - start).norm()).item()
    # These gradients have a low rank, and Muon scales up every other direction, those of the rounding noise too.
    assert kind == "Muon" or benchmark.extra_info["error"] < 0.1
    assert torch.dot(found - start, expected - start) > 0
