"""Faults that other training loops have had, cut down to numbers that can be checked by hand."""

import math

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

from ampstep import LossScale, OptimizerStep, cast_model
from tests.support import assert_same, gradient, make_step, parameter, poisoned, snapshot, weight_dtype, weights

pytestmark = pytest.mark.all_engines


def sgd_step(values, mode, engine, lr=1.0, fused=None, **options):
    p = parameter(values, mode)
    return p, make_step(SGD([p], lr=lr, fused=fused), mode=mode, engine=engine, **options)


def test_weighted_mean_is_not_a_mean_of_means(mode, engine):
    p, step = sgd_step([0.0], mode, engine, accumulation_steps=2)
    step(gradient(p, 4), weight=1)
    result = step(gradient(p, 0), weight=3)
    assert p.item() == pytest.approx(-1) and result.weight == 4


def test_flush_averages_over_what_came(mode, engine):
    p, step = sgd_step([0.0], mode, engine, accumulation_steps=4)
    step(gradient(p, 1))
    step(gradient(p, 1))
    assert step.flush().updated and p.item() == -1


def test_updates_come_on_every_nth_call(mode, engine):
    p, step = sgd_step([0.0], mode, engine, accumulation_steps=3)
    assert [call for call in range(1, 10) if step(gradient(p, 1))] == [3, 6, 9]


@pytest.mark.parametrize("masked_first", [True, False])
def test_a_fully_masked_batch_adds_nothing(mode, engine, masked_first):
    p, step = sgd_step([1.0], mode, engine, accumulation_steps=2)
    batches = [(math.nan, 0), (2, 5)]
    for g, weight in batches if masked_first else reversed(batches):
        result = step(gradient(p, g), weight=weight)
    assert p.item() == -1 and result.loss == 2


def test_bf16_gradients_are_summed_in_fp32(engine):
    p, step = sgd_step([0.0], "bf16-master", engine, accumulation_steps=512)
    for _ in range(512):
        step(gradient(p, 1))
    assert p.item() == -1


def test_small_updates_add_up_in_the_master(engine):
    p, step = sgd_step([1.0], "fp16-master", engine, lr=1e-4)
    for _ in range(100):
        step(gradient(p, 1))
    assert weights(step)[0].item() == pytest.approx(0.99, abs=1e-5)
    assert p.item() == torch.tensor(0.99).half().item()


@pytest.mark.parametrize("fused", [None, True])
def test_the_norm_is_that_of_the_unscaled_gradient(mode, engine, fused):
    p, step = sgd_step([0.0, 0.0], mode, engine, fused=fused, max_grad_norm=1)
    result = step(gradient(p, [3, 4]))
    assert result.grad_norm == pytest.approx(5) and result.clipped
    assert weights(step)[0].tolist() == pytest.approx([-0.6, -0.8])


def test_large_fp16_gradients_have_a_finite_norm(engine):
    p, step = sgd_step([0.0] * 4, "fp16-master", engine, loss_scale=1.0, max_grad_norm=1)
    assert step(gradient(p, 60000)).grad_norm == pytest.approx(120000)
    assert p.tolist() == [-0.5] * 4


def test_an_overflow_holds_the_scheduler_and_halves_the_scale(engine):
    p = parameter([1.0])
    optimizer = AdamW([p], lr=1, fused=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = OptimizerStep(optimizer, precision="fp16", scheduler=scheduler, engine=engine)
    result = step(poisoned(gradient(p, 1), p))
    assert (result.reason, result.loss_scale, step.loss_scale) == ("overflow", 65536, 32768)
    assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"], len(optimizer.state)) == (0, 1, 0)


@pytest.mark.parametrize("mode", ["fp32", "bf16", "bf16-master"])
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_one_bad_element_skips_without_a_scale(mode, engine, value):
    p, step = sgd_step([1.0, 2.0], mode, engine)
    result = step(poisoned(gradient(p, 1), p, value))
    assert (result.skipped, result.reason, p.tolist()) == (True, "nonfinite_grad", [1, 2])


def test_a_skip_does_not_decay(mode, engine):
    p, step = sgd_step([1.0], mode, engine, weight_decay=0.1)
    assert step(poisoned(gradient(p, 1), p)).skipped
    assert p.item() == weights(step)[0].item() == 1


def test_nan_losses_leave_the_scale_alone(engine):
    p, step = sgd_step([1.0], "fp16", engine, loss_scale=LossScale(), max_consecutive_skips=None)
    assert {step(gradient(p, math.nan)).reason for _ in range(300)} == {"nonfinite_loss"}
    assert (step.loss_scale, step.skips) == (65536, 300)


@pytest.mark.parametrize("accumulation_steps", [1, 3])
@pytest.mark.parametrize("pass_model", [True, False])
def test_a_sparse_embedding_equals_the_dense_one(mode, accumulation_steps, pass_model):
    outcomes = []
    for sparse in (True, False):
        torch.manual_seed(0)
        table = cast_model(nn.Embedding(5, 3, sparse=sparse), weight_dtype(mode))
        options = {"max_grad_norm": 1, "accumulation_steps": accumulation_steps}
        step = make_step(SGD(table.parameters(), lr=1), table if pass_model else None, mode=mode, **options)
        for weight in range(1, accumulation_steps + 1):
            result = step(gradient(table(torch.tensor([1, 1, 3])), [1, 2, 2]), weight=weight)
        # Row 1 has twice the gradient of row 3, whose norm is 3.
        assert result.grad_norm == pytest.approx(math.sqrt(6**2 + 3**2), rel=1e-2)
        outcomes.append(weights(step))
    torch.testing.assert_close(*outcomes)


def test_an_idle_head_does_not_drift(mode, engine):
    heads = cast_model(nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)]), weight_dtype(mode))
    optimizer = AdamW(heads.parameters(), lr=0.1, weight_decay=0.1)
    step = make_step(optimizer, heads, mode=mode, engine=engine, accumulation_steps=2)
    x = torch.randn(4, 3)

    def train(used):
        for _ in range(2):
            with step.autocast():
                losses = [head(x).float().square().mean() for head in heads]  # Validation runs both.
            result = step(losses[:used])
        assert result.updated

    train(2)
    before = snapshot(step, optimizer)
    for _ in range(10):
        train(1)
    after = snapshot(step, optimizer)
    for index in (2, 3):
        assert_same(after["masters"][index], before["masters"][index])
        assert_same(after["weights"][index], before["weights"][index])
        assert_same(after["optimizer"]["state"][index], before["optimizer"]["state"][index])
    assert not torch.equal(after["masters"][0], before["masters"][0])
