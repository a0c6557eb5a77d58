"""The step's own promises, on the default path."""

import copy
import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

from ampstep import AmpStepError, Hook, OptimizerStep
from tests.support import assert_same, gradient, make_step, mlp, mlp_loss, parameter, poisoned, snapshot, weights


def test_results_while_open_and_at_the_close(mode, engine):
    p = parameter([1.0, 1.0], mode)
    step = make_step(SGD([p], lr=1), mode=mode, engine=engine, accumulation_steps=2)
    scale = 16 if mode.startswith("fp16") else 1
    first = step(gradient(p, [3, 4]), weight=2)
    assert dataclasses.astuple(first) == (False, False, None, None, None, False, scale, None, ())
    assert (bool(first), step.pending, step.pending_weight, step.updates) == (False, 1, 2, 0)
    last = step.step(gradient(p, [3, 4]), weight=torch.tensor(2))
    assert dataclasses.astuple(last) == (True, False, None, 7, 5, False, scale, 4, ())
    assert (bool(last), step.pending, step.pending_weight, step.updates, step.skips) == (True, 0, 0, 1, 0)
    with pytest.raises(AttributeError):
        last.updated = False


def test_flush_with_no_window_does_nothing():
    p = parameter([1.0])
    step = OptimizerStep(SGD([p], lr=1), weight_decay=0.5)
    result = step.flush()
    assert (result.updated, result.skipped, step.updates, p.item()) == (False, False, 0, 1)


@pytest.mark.parametrize("ending", ["flush", "discard"])
def test_counting_starts_anew(ending):
    p = parameter([0.0])
    step = OptimizerStep(SGD([p], lr=1), accumulation_steps=3)
    step(gradient(p, 8))
    getattr(step, ending)()
    assert [bool(step(gradient(p, 1))) for _ in range(3)] == [False, False, True]
    assert (p.item(), step.skips) == (-9 if ending == "flush" else -1, 0)


def test_accumulation_steps_can_change_in_mid_window():
    p = parameter([0.0])
    step = OptimizerStep(SGD([p], lr=1), accumulation_steps=None)
    assert not any(step(gradient(p, g)) for g in (1, 2, 3))
    step.accumulation_steps = 2
    assert step(gradient(p, 6)).updated and p.item() == -3


@pytest.mark.parametrize("constant", [1e-300, 1e-6, 3.0, 1e9, 1e300])
def test_the_size_of_the_weights_does_not_matter(mode, engine, constant):
    p = parameter([0.0], mode)
    step = make_step(SGD([p], lr=1), mode=mode, engine=engine, accumulation_steps=3)
    for g, weight in ((1000, 1), (-8, 4), (16, 2)):
        result = step(gradient(p, g), weight=weight * constant)
    assert result.updated and weights(step)[0].item() == pytest.approx(-1000 / 7)


def test_a_window_of_no_weight_is_skipped(mode, engine):
    p = parameter([1.0], mode)
    step = make_step(SGD([p], lr=1), mode=mode, engine=engine, weight_decay=0.5)
    result = step(gradient(p, 1), weight=0)
    assert (result.reason, result.weight, p.item(), step.skips) == ("zero_weight", 0, 1, 1)


@pytest.mark.parametrize("pack", [list, tuple, lambda losses: dict(enumerate(losses))])
def test_several_losses_are_summed(mode, pack):
    p = parameter([1.0], mode)
    step = make_step(SGD([p], lr=1), mode=mode)
    result = step(pack([gradient(p, 1), gradient(p, 2).reshape(1, 1), torch.tensor(4.0)]))
    assert (result.loss, p.item()) == (7, -2)


def test_fp16_losses_are_summed_in_fp32():
    p = parameter([1.0])
    step = OptimizerStep(SGD([p], lr=0), precision="fp16", loss_scale=1.0)
    assert step([gradient(p, 60000).half(), gradient(p, 60000).half()]).loss == 120000


def test_the_loss_is_recorded_before_the_user_edits_it():
    p = parameter([1.0])
    step = OptimizerStep(SGD([p], lr=1), accumulation_steps=2)
    loss = gradient(p, 4).double()
    step(loss)
    loss.detach().zero_()
    assert step(gradient(p, 2)).loss == 3


def test_a_closure_runs_once_under_autocast():
    layer, seen = nn.Linear(2, 1), []
    step = OptimizerStep(SGD(layer.parameters(), lr=1), precision="bf16")

    def closure():
        seen.append(layer(torch.ones(2)))
        return seen[-1]

    with torch.no_grad():
        assert step(closure).updated
    assert [output.dtype for output in seen] == [torch.bfloat16]


def test_retain_graph_allows_a_second_pass():
    p = parameter([2.0])
    step = OptimizerStep(SGD([p], lr=1), accumulation_steps=2)
    loss = p.square().sum()
    step(loss, retain_graph=True)
    assert step(loss).grad_norm == 4


def test_several_optimizers_share_one_norm_and_one_decision(mode, engine):
    a, b = parameter([0.0], mode), parameter([0.0], mode)
    step = make_step([SGD([a], lr=1), SGD([b], lr=2)], mode=mode, engine=engine, max_grad_norm=1)
    assert step(poisoned(gradient(a, 3) + gradient(b, 4), b)).skipped and a.item() == 0
    assert step(gradient(a, 3) + gradient(b, 4)).grad_norm == pytest.approx(5)
    assert [w.item() for w in weights(step)] == pytest.approx([-0.6, -1.6])


@pytest.mark.parametrize("ending", ["call", "flush", "weightless call"])
def test_only_its_own_gradients_count(mode, engine, ending):
    used, idle = parameter([0.0], mode), parameter([0.0], mode)
    optimizer = SGD([used, idle], lr=1)
    step = make_step(optimizer, mode=mode, engine=engine, accumulation_steps=3, on_stray_grad="warn")
    for _ in range(2):
        (gradient(used, 100) + gradient(idle, 100)).backward()
        step(gradient(used, 1))
        assert used.grad is None and idle.grad is None
        optimizer.zero_grad(set_to_none=False)
    (gradient(used, 100) + gradient(idle, 100)).backward()
    assert step.flush() if ending == "flush" else step(gradient(used, 1), weight=int(ending == "call"))
    assert (used.item(), idle.item(), used.grad, idle.grad) == (-1, 0, None, None)


@pytest.mark.parametrize("accumulation_steps", [1, 3])
@pytest.mark.parametrize("fused", [None, True])
def test_gradients_that_share_memory_are_not_scaled_twice(mode, engine, accumulation_steps, fused):
    a, b, c = parameter([[0.0]], mode), parameter([[0.0]], mode), parameter([[0.0, 0.0]], mode)
    step = make_step(SGD([a, b, c], lr=1, fused=fused), mode=mode, engine=engine, accumulation_steps=accumulation_steps)
    for _ in range(accumulation_steps):
        step(gradient(torch.cat([a.view(-1), b.view(-1)]) + c.view(-1), [1, 2]))
    assert [a.item(), b.item(), *c[0].tolist()] == pytest.approx([-1, -2, -1, -2])


def test_a_skip_changes_nothing(mode, engine):
    model = mlp(mode)
    optimizer = AdamW(model.parameters(), lr=0.01)
    step = make_step(optimizer, model, mode=mode, engine=engine, weight_decay="decouple", max_grad_norm=1)
    for index in range(2):
        before = snapshot(step, optimizer)
        result = step(poisoned(mlp_loss(step, model, index), model[3].bias))
        assert result.skipped and result.nonfinite_parameters == ("3.bias",) and not math.isfinite(result.grad_norm)
        assert_same(snapshot(step, optimizer), before)
        assert step(mlp_loss(step, model, index)).updated


@pytest.mark.parametrize("mode", ["fp32", "bf16", "bf16-master"])
@pytest.mark.parametrize("size", [1e20, 2.0**127])
def test_huge_gradients_are_clipped_not_zeroed(mode, engine, size):
    p = parameter([0.0] * 4, mode)
    step = make_step(SGD([p], lr=1e6, fused=True), mode=mode, engine=engine, max_grad_norm=1e-6)
    assert step(gradient(p, size)).grad_norm == pytest.approx(2 * size, rel=1e-2)
    assert weights(step)[0].tolist() == pytest.approx([-0.5] * 4)


def test_huge_fp64_gradients_have_a_finite_norm():
    p = nn.Parameter(torch.zeros(4, dtype=torch.float64))
    step = OptimizerStep(SGD([p], lr=1), max_grad_norm=1)
    assert step((p * 1e200).sum()).grad_norm == pytest.approx(2e200)
    assert p.tolist() == pytest.approx([-0.5] * 4)


def test_calling_inside_autocast_equals_calling_outside(mode, engine):
    outcomes = []
    for inside in (False, True):
        model = mlp(mode)
        step = make_step(SGD(model.parameters(), lr=0.1), model, mode=mode, engine=engine, accumulation_steps=2)
        with step.autocast() if inside else torch.enable_grad():
            for index in range(6):
                step(mlp_loss(step, model, index))
        outcomes.append(weights(step))
    # A cached cast is shared by a window's micro-batches, which changes no value.
    assert_same(*outcomes)


def test_the_order_of_one_update():
    events = []

    class Recorder(Hook):
        def on_backward(self, step, loss, backward_called):
            events.append("on_backward")

        def before_update(self, step):
            events.append(("before_update", p.grad.item()))

        def log_grad_norm(self, step, norms):
            events.append(("log_grad_norm", norms["grad_2.0_norm_total"]))

        def after_update(self, step, result):
            events.append("after_update")

    def clip(parameters):
        events.append("clip")
        parameters[0].grad.mul_(0.5)

    p = parameter([8.0])
    optimizer = SGD([p], lr=1)
    optimizer.register_step_pre_hook(lambda *_: events.append(("optimizer", p.item(), p.grad.item())))
    options = {"clip": clip, "weight_decay": 0.25, "scheduler": lambda n: events.append(("scheduler", n, p.item()))}
    OptimizerStep(optimizer, precision="fp16", loss_scale=8.0, hooks=[Recorder()], **options)(gradient(p, 2))
    expected = [("before_update", 2), ("log_grad_norm", 2), "clip", ("optimizer", 6, 1), ("scheduler", 1, 5)]
    assert events == ["on_backward", *expected, "after_update"]


def test_it_is_not_reentrant():
    class Flusher(Hook):
        def before_update(self, step):
            step.flush()

    p = parameter([0.0])
    step = OptimizerStep(SGD([p], lr=1), hooks=[Flusher()])
    with pytest.raises(AmpStepError, match="in the middle of"):
        step(gradient(p, 1))
    assert (p.item(), step.pending) == (0, 0)


def test_a_deep_copy_goes_its_own_way(mode, engine):
    model = mlp(mode)
    step = make_step(AdamW(model.parameters()), model, mode=mode, engine=engine)
    step(mlp_loss(step, model, 0))
    before = weights(step)
    twin_model, twin = copy.deepcopy((model, step))
    twin(mlp_loss(twin, twin_model, 1))
    assert_same(weights(step), before)
    step(mlp_loss(step, model, 1))
    assert_same(weights(twin), weights(step))


def test_cuda_sync_waits_only_for_a_gpu(monkeypatch, device):
    waited = []
    monkeypatch.setattr(torch.cuda, "synchronize", waited.append)
    p = parameter([0.0])
    step = OptimizerStep(SGD([p], lr=1), cuda_sync=True, accumulation_steps=2)
    step(gradient(p, 1))
    assert waited == []
    step(gradient(p, 1))
    assert waited == ([] if device == "cpu" else [p.device])


def test_repr_says_why_no_faster_engine_was_taken():
    p = parameter([0.0], "bf16-master")
    text = repr(OptimizerStep(torch.optim.Adamax([p]), precision="bf16"))
    assert "precision='bf16-master'" in text and "engine='torch'" in text and "not Adamax" in text


def test_will_update_tells_whether_the_next_micro_batch_closes_the_window():
    p, told = parameter([0.0]), []
    step = OptimizerStep(torch.optim.SGD([p]), accumulation_steps=3)
    for steps in (3, 3, 3, None, None, 2, 1):
        step.accumulation_steps = steps
        told.append(step.will_update)
        assert step(gradient(p, 1)).updated == told[-1]
    assert told == [False, False, True, False, False, True, True]


@pytest.mark.parametrize("constant", [lambda: torch.zeros(()), lambda: [torch.tensor(torch.nan)], lambda: 0.0])
def test_a_constant_of_weight_0_adds_nothing(mode, engine, constant):
    p = parameter([0.0], mode)
    step = make_step(torch.optim.SGD([p], lr=1), mode=mode, engine=engine, accumulation_steps=3)
    step(constant(), weight=0)
    step(gradient(p, 4) + 2)
    result = step(constant, weight=0)
    assert (result.updated, result.loss, result.weight, p.item()) == (True, 2, 1, -4)
