"""Hooks, closures and ZeroRedundancyOptimizer on several ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.utils import clip_grad_norm_

from ampstep import (
    EMA,
    AssertTrained,
    GradNormLogger,
    Hook,
    OptimizerStep,
    TrainingCheckError,
    UnsupportedError,
)
from tests.distributed.support import (
    TOLERANCE,
    Run,
    all_wrappers,
    as_lists,
    batch,
    both_wrappers,
    net,
    on,
    sgd,
    squared_error,
    vector_step,
    whole_weights,
    wrap,
)
from tests.support import assert_same, make_step, weight_dtype, whole


@both_wrappers
def test_second_backward_in_a_hook(wrapper, mode, engine):
    class Again(Hook):
        def on_backward(self, step, loss, backward_called):
            step.backward(loss)
            step.backward(run.loss(index + 5) * 0.5)
            return True

    def weighted(index, share):
        own, extra = batch(index, share), batch(index + 5, share)
        return len(own) * (squared_error(run.plain(own), own) + 0.5 * squared_error(run.plain(extra), extra))

    run = Run(wrapper, mode, engine=engine, accumulation_steps=2, hooks=[Again()])
    for index in range(2):
        result = run.feed(index)
    x = run.joined([0, 1])
    reported = squared_error(run.plain(x), x).item()
    loss = sum(weighted(index, share) for index in range(2) for share in range(2)) / len(x)
    return run.check(result, (reported, *run.plain_update(x, loss=loss)[1:]))


@all_wrappers
def test_before_update_sees_and_edits_the_gradient_of_all_ranks(wrapper, mode):
    seen = []

    class Doubling(Hook):
        def before_update(self, step):
            for _, p in step.named_parameters():
                seen.append(whole(p.grad))
                p.grad.mul_(2)

    def double(parameters):
        for p, grad in zip(parameters, seen, strict=True):
            assert (p.grad - grad).norm() <= 3 * TOLERANCE[mode] * p.grad.norm()
            p.grad.mul_(2)

    run = Run(wrapper, mode, hooks=[Doubling()])
    result = run.feed(0)
    loss, norm, weight = run.plain_update(run.joined([0]), double)
    return run.check(result, (loss, 2 * norm, weight))


@all_wrappers
def test_logged_norms_are_global(wrapper, engine):
    logs = []
    run = Run(wrapper, engine=engine, hooks=[GradNormLogger(lambda norms, update: logs.append(norms))])
    run.window([0])
    expected = {f"grad_2.0_norm/{name}": p.grad.norm().item() for name, p in run.plain.named_parameters()}
    assert {key: logs[0][key] for key in expected} == pytest.approx(expected, rel=1e-5)
    return logs


@all_wrappers
@pytest.mark.parametrize("mode", ["fp32", "bf16-master"])
def test_ema(wrapper, mode, engine):
    ema = EMA(0.75)
    run, history, x = Run(wrapper, mode, engine=engine, hooks=[ema]), [], batch(9, 0)
    for index in range(2):
        run.window([index])
        history.append(whole_weights(run.step))
    averaged = net(mode)
    with torch.no_grad():
        for p, first, second in zip(averaged.parameters(), *history, strict=True):
            p.copy_(0.75 * first + 0.25 * second)
        run.loss(9)  # Leaves FSDP's root unsharded.
        with ema.applied(), run.step.autocast():
            output, expected = run.model(x), averaged(x)
    assert (output - expected).abs().max() <= (1e-6 if mode == "fp32" else 1e-2)
    assert_same(whole_weights(run.step), history[1])
    return run.window([2])


@both_wrappers
def test_assert_trained_looks_at_all_shards(wrapper):
    model, step = vector_step(wrapper, 2, hooks=[AssertTrained()])
    assert step(model([1, 0])).updated
    with pytest.raises(TrainingCheckError, match="changed no weight"):
        step(model([0, 0]))


@both_wrappers
def test_gradient_so_far(wrapper, mode):
    model, step = vector_step(wrapper, 2, mode, accumulation_steps=None)
    p, (g, weight) = next(model.parameters()), [(8, 1), (4, 3)][dist.get_rank()]
    step(model(g), weight=weight)
    # DDP has not reduced yet; FSDP has.
    assert whole(step.gradient(p)).tolist() == pytest.approx([g if wrapper == "ddp" else 5] * 2, rel=1e-2)
    assert step.flush().updated


@both_wrappers
def test_fp32_weights(wrapper, engine):
    model, step = vector_step(wrapper, 3, "bf16-master", engine=engine)
    step(model(256))
    step(model(1))
    with step.fp32_weights():
        (weight,) = map(whole, model.state_dict().values())
    assert weight.dtype is torch.float32 and weight.tolist() == [-257] * 3
    assert step(model(1)).updated and whole(next(model.parameters())).tolist() == [-258] * 3


@both_wrappers
def test_diagnose_leaves_the_run_as_it_was(wrapper, mode):
    without_a_step = wrap(net(), "fsdp")(batch(0, 0)).mean()
    without_a_step.backward(retain_graph=True)
    try:
        without_a_step.backward()
    except RuntimeError:
        if wrapper == "fsdp":
            pytest.skip("this torch's FSDP cannot go through a graph twice")
    run = Run(wrapper, mode, accumulation_steps=2)
    run.feed(0)
    loss = run.loss(1)
    assert len(run.step.diagnose(loss).parameters) == len(run.step.diagnose().parameters) == 10
    result = run.step(loss, weight=len(batch(1, run.share)))
    return run.check(result, run.plain_update(run.joined([0, 1])))


@both_wrappers
def test_several_optimizers(wrapper, engine):
    run = Run(wrapper)
    parameters = list(run.model.parameters())
    run.step = OptimizerStep([sgd(parameters[:3]), sgd(parameters[3:])], run.model, engine=engine, max_grad_norm=0.5)
    return [run.window([index], lambda ps: clip_grad_norm_(ps, 0.5)) for index in range(2)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_lbfgs_under_ddp(line_search):
    def lbfgs(parameters):
        return torch.optim.LBFGS(parameters, lr=0.5, max_iter=4, line_search_fn=line_search)

    def plain_closure():
        run.plain_optimizer.zero_grad()
        loss = squared_error(run.plain(x), x)
        loss.backward()
        return loss

    run = Run("ddp", make_optimizer=lbfgs, loss_scale=64.0)
    x = run.joined([0])
    assert run.step(lambda: run.loss(0), weight=len(batch(0, run.share))).updated
    run.plain_optimizer.step(plain_closure)
    torch.testing.assert_close(whole_weights(run.step), list(run.plain.parameters()), rtol=0, atol=1e-4)
    return as_lists(whole_weights(run.step))


@pytest.mark.ranks(2)
def test_nan_in_one_ranks_later_evaluation_undoes_lbfgs_on_all(mode):
    run, calls = Run("ddp", mode, make_optimizer=torch.optim.LBFGS), []

    def closure():
        calls.append(None)
        return run.loss(0) * (torch.nan if (len(calls), run.share) == (3, 1) else 1)

    assert run.step(closure).reason == "nonfinite_loss" and len(calls) == 3
    assert_same(whole_weights(run.step), run.start)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.05, eps=0.1, weight_decay=0.3)


def zero(parameters, **options):
    return ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, lr=0.05, eps=0.1, weight_decay=0.3, **options)


@pytest.mark.parametrize("size", [on(2, 2), on(4, 4)])
@pytest.mark.parametrize("weight_decay", [None, "decouple"])
def test_zero_redundancy_optimizer(size, mode, weight_decay):
    run = Run("ddp", mode, make_optimizer=adamw)
    optimizer = zero(run.model.parameters())
    schedule, plain = (torch.optim.lr_scheduler.StepLR(o, 1, 0.5) for o in (optimizer, run.plain_optimizer))
    options = {"accumulation_steps": 2, "max_grad_norm": 1.0, "scheduler": schedule, "weight_decay": weight_decay}
    run.step = make_step(optimizer, run.model, mode=mode, **options)
    for first in (0, 2, 4):
        seen = run.window([first, first + 1], lambda ps: clip_grad_norm_(ps, 1.0))
        plain.step()
    states = optimizer.optim.state.values()
    assert 0 < len(states) < 10 and all(state["exp_avg"].dtype is torch.float32 for state in states)
    assert_same(list(run.model.parameters()), [w.to(weight_dtype(mode)) for w in whole_weights(run.step)])
    return seen


@pytest.mark.ranks(2)
def test_zero_with_parameters_as_bucket_view():
    run = Run("ddp", make_optimizer=adamw)
    run.step = OptimizerStep(zero(run.model.parameters(), parameters_as_bucket_view=True), run.model)
    return [run.window([index]) for index in range(2)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("option", ["parameters_as_bucket_view", "overlap_with_ddp"])
def test_zero_options_that_cannot_be_right_are_refused(option):
    model = wrap(net("bf16-master"), "ddp")
    with pytest.raises(UnsupportedError, match=option):
        OptimizerStep(zero(model.parameters(), **{option: True}), model)
