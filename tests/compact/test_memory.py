"""Bytes per parameter, counted from the tensors that are alive."""

import pytest
import torch

from ampstep import EMA, Compact, OptimizerStep
from ampstep.engines.torch import batched
from ampstep.engines.torch import engine as torch_engine
from ampstep.engines.torch_fused import blocks
from ampstep.storage import packs
from tests.compact.support import name_of
from tests.memory import Alive
from tests.support import assert_same, gradient, parameter

TENSORS, SIZE = 16, 2**14
PEAKS = {None: 16, (32, 32): 14, (32, 16): 10, (16, 16): 8, (24, 8): 7.03}
# Packs of 2,048 elements, and with accumulation the one 16-bit gradient that is being folded.
SLACK = 0.55


@pytest.fixture(autouse=True)
def _small_packs(monkeypatch):
    monkeypatch.setattr(packs, "CAPACITY", {"cpu": 2048, "other": 2048})
    monkeypatch.setattr(batched, "STRETCH", {"cpu": 2048, "other": 2048})
    monkeypatch.setattr(blocks, "CAPACITY", {"cpu": 2048, "cuda": 2048})
    monkeypatch.setattr(torch_engine, "_SHORT", 1024)
    monkeypatch.setattr(torch_engine, "_BLOCK", 2048)


def build(bits, **options):
    model = torch.nn.ParameterList(torch.ones(SIZE, dtype=torch.bfloat16) for _ in range(TENSORS))
    optimizer = torch.optim.AdamW(model.parameters())
    step = OptimizerStep(optimizer, model, max_grad_norm=1.0, storage=bits and Compact(*bits), **options)
    return step, optimizer, lambda weight=1: step(sum(p.sum().float() for p in model), weight=weight)


@pytest.mark.parametrize("bits", PEAKS, ids=name_of)
@pytest.mark.parametrize("window", [1, 2, None])
def test_the_peak_and_the_two_bytes_of_accumulation(engine, bits, window):
    if bits is None and engine == "torch":
        pytest.skip("optimizer.step() needs fp32 gradients")
    with Alive(TENSORS * SIZE) as alive:
        step, _, feed = build(bits, engine=engine, accumulation_steps=window)
        for length in (window or 2, window or 2, 1)[: 2 if window == 1 else 3]:
            for _ in range(length):
                feed()
            step.flush()
    assert 0 <= alive.per_parameter() - PEAKS[bits] - 2 * (window != 1) < SLACK


@pytest.mark.parametrize(("bits", "peak"), [((32, 16, 16), 10), ((24, 8, 8), 6.05), ((16, 8, 8), 5.05)], ids=str)
@pytest.mark.parametrize("window", [1, 3, None])
def test_with_compact_sums_the_peak_is_the_same_for_any_window(engine, bits, peak, window):
    with Alive(TENSORS * SIZE) as alive:
        step, _, feed = build(bits, engine=engine, accumulation_steps=window)
        for _ in range(2):
            for weight in range(window or 3):
                feed(weight + 1)
            step.flush()
    assert 0 <= alive.per_parameter() - peak + 0.01 < SLACK


@pytest.mark.cpu_only
@pytest.mark.parametrize("bits", [(32, 16), (24, 8)], ids=name_of)
def test_saving_loading_and_averaging_make_no_full_size_temporary(bits):
    resident = PEAKS[bits] - 2
    with Alive(TENSORS * SIZE) as alive:
        step, optimizer, feed = build(bits)
        feed()
        alive.per_parameter()
        state = step.state_dict()
        step.load_state_dict(state)
        assert alive.per_parameter() < 2 * resident - 2 + SLACK
        del state
        alive.per_parameter()
        optimizer.load_state_dict(optimizer.state_dict())
        assert alive.per_parameter() < resident + 8 + 4 * (bits[0] > 16) + SLACK  # The moments and the masters.
    with Alive(TENSORS * SIZE) as alive:
        build(bits, hooks=[EMA(0.9)])[2]()
    assert alive.per_parameter() < resident + 4 + SLACK


@pytest.mark.parametrize("mode", ["fp16-master", "bf16-master"])
def test_folded_sums_are_fp32_also_for_unused_weightless_and_twice_reached_parameters(mode, engine):
    first, second, idle = parameters = [parameter(torch.zeros(SIZE), mode) for _ in range(3)]
    step = OptimizerStep(torch.optim.SGD(parameters, lr=1.0), engine=engine, loss_scale=1.0, accumulation_steps=4)
    start = torch.ones((), requires_grad=True)

    def in_a_pass_of_its_own(g):
        return torch.utils.checkpoint.checkpoint(lambda x: x * gradient(second, g), start, use_reentrant=True)

    for _ in range(2):
        step(gradient(first, 1.0))
        step(gradient(idle, 1.0), weight=0)
        step(gradient(first, 2.0**-12) + in_a_pass_of_its_own(1.0) + in_a_pass_of_its_own(2.0**-12))
        step(gradient(first, 2.0**-12), weight=2)
    expected = [-2 * (1 + 3 * 2.0**-12) / 4, -2 * (1 + 2.0**-12) / 4, 0.0]
    assert_same([master.unique().tolist() for _, master in step.named_parameters()], [[each] for each in expected])
    assert not any(p._post_accumulate_grad_hooks for p in parameters)
