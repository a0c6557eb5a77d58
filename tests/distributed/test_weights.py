"""Rule one on several ranks: the weighted mean, from the first window on, for any weights, and nothing hangs."""

import math
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives
from torch import nn
from torch.utils.checkpoint import checkpoint

from ampstep import EMA, Hook, OptimizerStep, UnsupportedError
from ampstep.distributed import host
from tests.distributed.support import (
    Run,
    batch,
    both_wrappers,
    logged,
    net,
    on,
    squared_error,
    vector_step,
    whole_weights,
    wrap,
)


def _everyones(x):
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x.contiguous())
    return torch.stack(parts)


class Everyones(torch.autograd.Function):
    """As people write it themselves, with a helper and under a name that says nothing."""

    @staticmethod
    def forward(context, x):
        return _everyones(x)

    @staticmethod
    def backward(context, grad):
        return _everyones(grad).sum(0)[dist.get_rank()]


def checkpointed(x):
    return checkpoint(lambda x: torch.stack(collectives.all_gather(x)), x, use_reentrant=True)


GATHERS = {
    "checkpointed": checkpointed,
    "torch": lambda x: torch.stack(collectives.all_gather(x)),
    "own": Everyones.apply,
}


def contrastive_loss(own, everyones, rank):
    return (own - 0.5 * everyones[1 - rank] + 1 + rank).square().mean()


def gathering_window(run, index, weights, gather, how="step", poison=1.0):
    def compute():
        own = run.model(batch(index, run.share)).mean()
        loss = contrastive_loss(own, GATHERS[gather](own), run.share)
        return loss if weights[run.share] else loss * poison

    def backward(scale):
        (scale * (loss := compute())).backward()
        return loss

    weight = weights[run.share]
    result = run.step(compute(), weight=weight) if how == "step" else run.step.custom_backward(backward, weight=weight)
    outputs = [run.plain(batch(index, share)).mean() for share in range(2)]
    loss = sum(weights[rank] * contrastive_loss(outputs[rank], outputs, rank) for rank in range(2)) / sum(weights)
    return run.check(result, run.plain_update(range(sum(weights)), loss=loss))


@both_wrappers
@pytest.mark.parametrize("how", ["step", "custom_backward"])
@pytest.mark.parametrize("gather", GATHERS)
@pytest.mark.parametrize("first", [(1, 5), (7, 0)])
def test_a_loss_that_gathers_is_right_from_the_first_window(wrapper, gather, first, how):
    run = Run(wrapper)
    with logged() as messages:
        seen = [
            gathering_window(run, index, weights, gather, how) for index, weights in enumerate([first, (0, 2), (3, 2)])
        ]
    assert messages == []
    return seen


@both_wrappers
def test_such_a_loss_may_begin_later_and_be_nan_at_weight_0(wrapper):
    run = Run(wrapper)
    for index in range(3):
        run.window([index])
    return gathering_window(run, 3, (3, 0), "torch", poison=math.nan)


@both_wrappers
def test_weight_0_keeps_the_others_gradients_also_where_the_graph_hides_the_exchange(wrapper):
    run = Run(wrapper)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ampstep.distributed.exchanges._exchanges", lambda nodes: set())
        return [
            gathering_window(run, index, each, "checkpointed") for index, each in enumerate([(5, 5), (1, 5), (0, 5)])
        ]


@pytest.mark.ranks(2)
def test_ddp_lets_a_rank_pass_a_constant_beside_collectives_of_the_users(mode):
    run = Run("ddp", mode)
    for index in range(2):
        loss = run.loss(index) if run.share else torch.zeros(())
        dist.all_reduce(torch.ones(1))
        result = run.step(loss, weight=run.share * len(batch(index, 1)))
        seen = run.check(result, run.plain_update(run.joined([index], [1])))
    return seen


@both_wrappers
def test_a_constant_is_refused_on_all_ranks_where_the_others_would_wait_for_it(wrapper):
    run = Run(wrapper)
    gathering_window(run, 0, (1, 1), "own")
    loss = run.loss(1)
    with pytest.raises(UnsupportedError, match="loss of any batch, with weight=0"):
        run.step(loss if run.share else loss.detach(), weight=run.share)
    run.step.discard()
    assert run.step(run.loss(1).detach(), weight=0).reason == "zero_weight"
    return run.window([2])


@pytest.mark.parametrize("wrapper", [on(2, "ddp"), on(2, "fsdp"), on(4, "hsdp")])
@pytest.mark.parametrize(
    ("mode", "windows", "g"),
    [
        ("fp16", (20, 20, 4096), 1),
        ("fp16-master", (4096, 4096, 1), 2**-20),
        ("fp32", (1, 1e-40, 1e40), 1),
        ("bf16", (1e200, 1), 1),
    ],
)
def test_the_weights_may_jump_between_windows(wrapper, mode, windows, g):
    model, step = vector_step(wrapper, 4, mode, loss_scale=1024.0)
    with logged() as messages:
        norms = [step(model(g), weight=weight).grad_norm for weight in windows]
    assert norms == pytest.approx([2 * g] * len(windows), rel=2e-7) and messages == []
    assert whole_weights(step)[0].tolist() == [-len(windows) * g] * 4


@pytest.mark.ranks(2)
@pytest.mark.cpu_only
@pytest.mark.parametrize("has_gloo", [True, False])
def test_ranks_agree_also_if_their_group_takes_no_cpu_tensors(has_gloo):
    group = dist.new_group(timeout=timedelta(seconds=77))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
        patch.setattr(dist, "is_gloo_available", lambda: has_gloo)
        for _ in range(2):
            assert host.largest([dist.get_rank(), -dist.get_rank()], group, torch.device("cpu")) == [1, 0]
    assert (group in host._gloo_twins) == has_gloo
    if has_gloo:
        assert host._gloo_twins[group]._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=77)


@both_wrappers
@pytest.mark.parametrize("idle", [None, 0, 1])
def test_custom_backward_beside_step_in_one_window(wrapper, mode, engine, idle):
    """Each of two chunks has a forward and a backward pass. One rank's first or second micro-batch has weight 0."""

    def in_two_chunks(index, poison, scale):
        x, total = batch(index, run.share), 0
        for rows in (x[:1], x[1:]):
            with run.step.autocast():
                loss = squared_error(run.model(rows * poison), rows) * len(rows) / len(x)
            (scale * loss).backward()
            total += loss.detach()
        return total

    run = Run(wrapper, mode, engine=engine, accumulation_steps=3)
    for index in range(3):
        weight = 0 if (index, run.share) == (idle, 0) else len(batch(index, run.share))
        if index == 1:
            result = run.step(run.loss(index), weight=weight)
        else:
            result = run.step.custom_backward(partial(in_two_chunks, index, 1 if weight else math.nan), weight=weight)
    kept = [batch(index, share) for index in range(3) for share in range(2) if (index, share) != (idle, 0)]
    return run.check(result, run.plain_update(torch.cat(kept)))


@both_wrappers
def test_custom_pieces_are_summed_in_fp32(wrapper):
    def backward(scale):
        for g in (256, 1, 1, 1):
            (scale * model(g)).backward()
        return 0

    model, step = vector_step(wrapper, 2, "bf16-master")
    step.custom_backward(backward)
    assert whole_weights(step)[0].tolist() == [-259, -259]


@both_wrappers
@pytest.mark.parametrize("added_later", [False, True])
@pytest.mark.parametrize("differs", [None, "shapes", "values"])
def test_a_parameter_outside_the_wrapper(wrapper, differs, added_later):
    rank, model = dist.get_rank(), wrap(net(), wrapper)
    outside = nn.Parameter(torch.full((1 + rank * (differs == "shapes"),), float(rank * (differs == "values"))))
    optimizer = torch.optim.SGD([*model.parameters(), *[outside] * (not added_later)], lr=1.0)

    def train():
        step = OptimizerStep(optimizer, model)
        if added_later:
            optimizer.add_param_group({"params": [outside]})
        for _ in range(2):
            step(model(batch(0, 0)).mean() + outside.sum() * (1 + 2 * rank))

    if differs:
        with pytest.raises(UnsupportedError, match=f"group.* outside the wrapped model, with other {differs}"):
            train()
    else:
        with logged() as messages:
            train()
        assert outside.item() == -4 and len(messages) == 1 and "are averaged" in messages[0]


@both_wrappers
def test_a_sound_run_with_hooks_logs_nothing(wrapper, mode):
    def look(self, step):
        masters = dict(step.named_parameters()).values()
        assert all(p.grad is master.grad is not None for p, master in zip(run.model.parameters(), masters, strict=True))

    ema = EMA(0.5, device="cpu")
    with logged() as messages:
        run = Run(
            wrapper, mode, hooks=[ema, type("Looking", (Hook,), {"before_update": look})()], on_stray_grad="raise"
        )
        for index in range(3):
            with ema.applied(), torch.no_grad():
                run.loss(9)
            seen = run.window([index])
    assert messages == []
    return seen
