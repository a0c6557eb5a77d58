"""Optimizers that call the closure themselves, against the same optimizers in plain loops."""

import math

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, AdamW, Optimizer

from ampstep import EMA, AdaptiveClip, GradNormLogger, Hook, UnsupportedError
from tests.support import (
    assert_same,
    gradient,
    make_step,
    mlp,
    mlp_loss,
    parameter,
    poisoned,
    snapshot,
    through_a_file,
    weights,
)

TOLERANCE = {"fp32": 1e-6, "fp16": 2e-3, "bf16": 2e-2}


class Sharpness(Optimizer):
    """What the styles of SAM below share: an inner optimizer on the same groups, and the way uphill."""

    def __init__(self, parameters, base=SGD, rho=0.5, **options):
        self.base_optimizer, self.rho = base(parameters, **options), rho
        super().__init__(self.base_optimizer.param_groups, self.base_optimizer.defaults)
        self.param_groups = self.base_optimizer.param_groups

    def uphill(self):
        used = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = torch.stack([p.grad.norm() for p in used]).norm()
        return {p: p.grad * (self.rho / norm) for p in used}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base_optimizer.param_groups = self.param_groups


class CallsTwice(Sharpness):
    @torch.no_grad()
    def step(self, closure):
        self.zero_grad()
        with torch.enable_grad():
            closure()
        moves = self.uphill()
        for p, move in moves.items():
            p.add_(move)
        self.zero_grad()
        with torch.enable_grad():
            closure()
        for p, move in moves.items():
            p.sub_(move)
        self.base_optimizer.step()


class ExpectsGradients(Sharpness):
    @torch.no_grad()
    def step(self, closure=None):
        moves = self.uphill()
        for p, move in moves.items():
            self.state[p]["before"] = p.data.clone()
            p.add_(move)
        self.zero_grad()
        torch.enable_grad()(closure)()
        for p in moves:
            p.data = self.state[p]["before"]
        self.base_optimizer.step()


class KeepsTheOldTensor(Sharpness):
    def step(self, closure=None):
        moves = self.uphill()
        before = {p: p.data for p in moves}
        for p, move in moves.items():
            p.data = p.data + move
        closure()
        for p in moves:
            p.data = before[p]
        self.base_optimizer.step()


every_sam = pytest.mark.parametrize("sam", [CallsTwice, ExpectsGradients, KeepsTheOldTensor])
OPTIMIZERS = {
    "LBFGS": lambda parameters: LBFGS(parameters, lr=0.3, max_iter=4, history_size=3),
    "line search": lambda parameters: LBFGS(parameters, max_iter=4, history_size=3, line_search_fn="strong_wolfe"),
    "calls twice": lambda parameters: CallsTwice(parameters, AdamW, lr=0.01),
    "expects gradients": lambda parameters: ExpectsGradients(parameters, AdamW, lr=0.01),
    "keeps the old tensor": lambda parameters: KeepsTheOldTensor(parameters, lr=0.1, momentum=0.9),
}
every_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)


def run(name, mode, seed=0, **options):
    model = mlp(mode, seed)
    optimizer = OPTIMIZERS[name](model.parameters())
    return model, optimizer, make_step(optimizer, model, mode=mode, reevaluate=True, **options)


def everything(step, optimizer):
    return [snapshot(step, each) for each in (optimizer, getattr(optimizer, "base_optimizer", optimizer))]


def plain_update(model, optimizer, index, max_norm=None):
    x = torch.randn(8, 6, generator=torch.Generator().manual_seed(index), device="cpu").to(model[0].weight.device)
    losses = []

    def closure():
        optimizer.zero_grad()
        losses.append((model(x) - x[:, :3]).square().mean())
        losses[-1].backward()
        if max_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        return losses[-1].detach()

    if isinstance(optimizer, ExpectsGradients | KeepsTheOldTensor):
        closure()
    optimizer.step(closure)
    return [loss.item() for loss in losses]


@every_optimizer
@pytest.mark.parametrize("loss_scale", [None, 1024.0])
def test_fp32_equals_a_plain_loop_bit_for_bit_in_as_many_evaluations(name, loss_scale):
    model, _, step = run(name, "fp32", loss_scale=loss_scale)
    reference = mlp()
    plain = OPTIMIZERS[name](reference.parameters())
    for index in range(4):
        seen = []
        result = step(lambda: seen.append(mlp_loss(step, model, index)) or seen[-1])  # noqa: B023
        expected = plain_update(reference, plain, index)
        assert [loss.item() for loss in seen] == expected and result.loss == expected[0]
    assert_same(model.state_dict(), reference.state_dict())
    assert all(p.grad is None for p in model.parameters())


@every_sam
@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_sam_equals_fp32_sam(sam, mode, max_norm):
    model, reference = mlp(mode), mlp(mode).float()
    options = {"rho": 0.1, "lr": 0.1, "momentum": 0.9}
    step = make_step(sam(model.parameters(), **options), model, mode=mode, reevaluate=True, max_grad_norm=max_norm)
    plain = sam(reference.parameters(), **options)
    for index in range(4):
        assert step(lambda: mlp_loss(step, model, index)).clipped == bool(max_norm)  # noqa: B023
        plain_update(reference, plain, index, max_norm)
    for ours, weight, theirs in zip(weights(step), model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=TOLERANCE[mode[:4]])
        assert torch.equal(weight, ours.to(weight.dtype))


@every_sam
def test_sam_by_hand(sam, mode):
    p = parameter([2.0], mode)
    step = make_step(sam([p], lr=0.25), mode=mode, reevaluate=True)
    # The gradient of p²/2 is 2 here, and 2.5 half a unit uphill.
    result = step(lambda: p.float().square().sum() / 2)
    assert (result.loss, result.grad_norm, p.item()) == (2, 2, 2 - 0.25 * 2.5)


@every_sam
def test_sam_keeps_the_low_bits_of_the_masters(sam):
    p = parameter([1.0], "bf16-master")
    step = make_step(sam([p], lr=1e-4), mode="bf16-master", reevaluate=True)
    for _ in range(100):
        step(lambda: gradient(p, 1))
    assert weights(step)[0].item() == pytest.approx(0.99, abs=1e-5)


@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_lbfgs_reaches_the_minimum_of_a_quadratic(mode, line_search):
    model = nn.Linear(3, 1, bias=False)
    model.weight = parameter([[0.0, 0.0, 0.0]], mode)
    x = torch.tensor([[2.0, 0, 0], [1, 1, 0], [0, 1, 3]])
    step = make_step(LBFGS(model.parameters(), line_search_fn=line_search), model, mode=mode)
    for _ in range(3):
        assert step(lambda: (model(x).float().squeeze() - torch.tensor([2.0, -1, -0.5])).square().mean())
    assert model.weight[0].tolist() == pytest.approx([1, -2, 0.5], abs=2e-2 if "bf16" in mode else 2e-3)


def test_the_optimizer_gets_the_unscaled_loss_and_gradient_at_its_own_weights(mode):
    seen = []

    class Probing(SGD):
        def step(self, closure):
            for value in (3.0, 3.0, -1.0):
                p.data.fill_(value)
                seen.append((closure().item(), p.grad.item(), p.grad.dtype))

    p = parameter([0.0], mode)
    assert make_step(Probing([p]), mode=mode)(lambda: p.float().square().sum(), weight=7)
    assert seen == [(9, 6, torch.float32), (9, 6, torch.float32), (1, -2, torch.float32)] and p.item() == -1


@every_optimizer
@pytest.mark.parametrize("fault", ["gradient", "loss", "exception", "interrupt"])
@pytest.mark.parametrize(("warm", "failing"), [(0, 2), (2, 1), (2, 2), (2, 4)])
def test_a_fault_in_any_evaluation_changes_nothing(name, mode, fault, warm, failing):
    if failing > 2 and name not in ("LBFGS", "line search"):
        failing, warm = 2, 1
    model, optimizer, step = run(name, mode, scheduler=(advanced := []).append, weight_decay=_decay(name))
    for index in range(warm):
        assert step(lambda: mlp_loss(step, model, index))  # noqa: B023
    before, scale, calls = everything(step, optimizer), step.loss_scale, []

    def closure():
        calls.append(loss := mlp_loss(step, model, 9))
        if len(calls) != failing:
            return loss
        if fault in ("exception", "interrupt"):
            raise ZeroDivisionError if fault == "exception" else KeyboardInterrupt
        return poisoned(loss, model[0].bias) if fault == "gradient" else loss * math.nan

    if fault in ("exception", "interrupt"):
        with pytest.raises((ZeroDivisionError, KeyboardInterrupt)):
            step(closure)
    elif fault == "loss":
        result = step(closure)
        assert result.reason == "nonfinite_loss" and math.isnan(result.loss)
    else:
        result = step(closure)
        assert result.reason == ("overflow" if "fp16" in mode else "nonfinite_grad")
        assert result.nonfinite_parameters == ("0.bias",) and result.grad_norm == math.inf
    assert_same(everything(step, optimizer), before)
    assert step.loss_scale == (scale / 2 if fault == "gradient" and "fp16" in mode else scale)
    assert len(calls) == failing and len(advanced) == warm
    assert step(lambda: mlp_loss(step, model, 9))


def _decay(name):
    return "decouple" if name in ("calls twice", "expects gradients") else 0.01


@pytest.mark.parametrize("name", ["LBFGS", "line search"])
def test_lbfgs_goes_on_after_a_skip_as_if_there_had_been_none(name, mode):
    def train(skip_at):
        model, optimizer, step = run(name, mode, loss_scale=4.0)
        for index in range(4):
            factors = iter([1, 1, 1, math.nan])
            if index == skip_at:
                assert step(lambda: mlp_loss(step, model, 9) * next(factors)).skipped  # noqa: B023
            step(lambda: mlp_loss(step, model, index))  # noqa: B023
        return everything(step, optimizer)

    assert_same(train(skip_at=2), train(skip_at=None))


@every_optimizer
def test_resume_is_exact(name, mode):
    def train(model, step, indices):
        for index in indices:
            assert step(lambda: mlp_loss(step, model, index))  # noqa: B023

    model, optimizer, step = run(name, mode)
    train(model, step, range(2))
    saved = through_a_file([model.state_dict(), step.state_dict()])
    train(model, step, range(2, 4))
    expected = everything(step, optimizer)
    model, optimizer, step = run(name, mode, seed=1)
    model.load_state_dict(saved[0])
    step.load_state_dict(saved[1])
    train(model, step, range(2, 4))
    assert_same(everything(step, optimizer), expected)


@every_sam
def test_gradient_hooks_run_for_each_evaluation_and_the_others_once(sam, mode):
    class Doubling(Hook):
        def before_update(self, step):
            for _, tensor in step.named_parameters():
                tensor.grad.mul_(2)

    p, logged, ema = parameter([2.0], mode), [], EMA(0.5)
    hooks = [Doubling(), GradNormLogger(lambda norms, update: logged.append(norms["grad_2.0_norm_total"])), ema]
    step = make_step(sam([p], lr=0.25), mode=mode, reevaluate=True, hooks=hooks)
    step(lambda: p.float().square().sum() / 2)
    with ema.applied():
        assert p.item() == 2 - 0.25 * 5 and logged == [4]


@pytest.mark.parametrize("on_spike", ["clip", "skip"])
def test_adaptive_clip_learns_that_sams_second_gradient_is_the_larger(on_spike):
    p = parameter([0.1])
    clip = AdaptiveClip(warmup=5, on_spike=on_spike)
    step = make_step(CallsTwice([p], lr=0.0), mode="fp32", clip=clip)
    results = [step(lambda: p.square().sum()) for _ in range(30)]
    assert all(result.updated and not result.clipped for result in results)


def test_an_ordinary_optimizer_runs_the_closure_once_under_autocast(mode, engine):
    model, dtypes = mlp(mode), []
    step = make_step(AdamW(model.parameters()), model, mode=mode, engine=engine, accumulation_steps=2)

    def closure():
        dtypes.append((output := model(torch.ones(2, 6))).dtype)
        return {"loss": output.float().sum()}

    with torch.no_grad():
        assert [bool(step(closure)) for _ in range(2)] == [False, True]
    assert dtypes == [{"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[mode[:4]]] * 2


def test_refusals():
    p = parameter([1.0])
    step = make_step(LBFGS([p]), mode="fp32")
    with pytest.raises(TypeError, match="needs a closure"):
        step(gradient(p, 1))
    with pytest.raises(ValueError, match="accumulation_steps=1"):
        step.accumulation_steps = 2
    for options, message in [
        ({"accumulation_steps": None}, "accumulation_steps=1"),
        ({"max_grad_norm": 1.0}, "line search"),
        ({"clip": AdaptiveClip()}, "line search"),
        ({"reevaluate": False}, "must call the closure"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_step(LBFGS([p]), mode="fp32", **options)
    with pytest.raises(ValueError, match="its own"):
        make_step([LBFGS([p]), SGD([parameter([1.0])])], mode="fp32")
    with pytest.raises(UnsupportedError, match="re-evaluates"):
        make_step(LBFGS([p]), mode="fp32", engine="numba")
    assert p.item() == 1 and step.accumulation_steps == 1
