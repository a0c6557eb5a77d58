"""Which collectives an update makes, and when."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from ampstep import ClipValue, GradNormLogger, Hook, OptimizerStep, UnsupportedError
from tests.distributed.support import (
    Collectives,
    HostReads,
    Net,
    Run,
    batch,
    both_wrappers,
    logged,
    on,
    squared_error,
    whole_weights,
)
from tests.support import assert_same, weight_dtype

TENSORS = 10
# Each tensor of Net, rounded up to 4 elements.
PADDED_ELEMENTS = 32 + 8 + 40 + 8 + 56 + 8 + 52 + 8 + 8 + 4
# In its first call the step compares the ranks' settings and then their engines, and with triton later its trials.
COMPARISON = ("allreduce", 32)
ROW_BYTES = 128


class Watching(Hook):
    """It might add a backward pass, so there is no overlap."""

    def on_backward(self, step, loss, backward_called):
        return False


def recorded(action, *arguments):
    with Collectives() as collectives:
        action(*arguments)
    return collectives.seen


@pytest.mark.parametrize("size", [on(2, 2), on(4, 4)])
@pytest.mark.parametrize("closed_by", ["call", "flush"])
def test_ddp_sends_one_table_and_each_gradient_once(size, mode, closed_by):
    steps = 3 if closed_by == "call" else None
    run = Run("ddp", mode, wrap_with={"bucket_cap_mb": 25}, accumulation_steps=steps, max_grad_norm=1.0)
    for at_first, at_close in (([COMPARISON], [COMPARISON]), ([], [])):
        seen = [recorded(run.feed, index) for index in range(3)] + [recorded(run.step.flush)]
        closing = seen.pop(2 if steps else 3)
        table, gradients = ("allreduce", ROW_BYTES * size), ("allreduce", 4 * (PADDED_ELEMENTS + TENSORS + 3))
        assert closing == [table, gradients, *at_close] and seen == [at_first, [], []]


@pytest.mark.ranks(2)
def test_ddp_buckets_follow_bucket_cap_mb():
    run = Run("ddp")
    run.feed(0)
    table, *buckets = (size for _, size in recorded(run.feed, 1))
    assert table == 2 * ROW_BYTES and len(buckets) > 3 and sum(buckets) == 4 * (PADDED_ELEMENTS + TENSORS + 3)


@pytest.mark.parametrize(("wrapper", "size"), [on(2, "fsdp", 2), on(4, "hsdp", 4), on(4, "fsdp+tp", 4)])
@pytest.mark.parametrize("mode", ["fp32", "bf16-master", "fp16"])
def test_sharded_adds_only_small_collectives_to_those_of_plain_fsdp(wrapper, size, mode):
    run = Run(wrapper, mode, accumulation_steps=2, max_grad_norm=1.0)
    plain = recorded(lambda: run.loss(0).backward())
    run.optimizer.zero_grad()

    def added():
        seen = recorded(lambda: run.step(run.loss(0)))
        for each in plain:
            seen.remove(each)
        return seen

    scalars, weights = ("allreduce", ROW_BYTES * size + 16 * TENSORS), ("allreduce", 32)
    # Replicas compare their weights and their optimizer's state, with two numbers per shard and way of cutting.
    replicas = {"fsdp": [], "hsdp": [("allreduce", 32)] * 2, "fsdp+tp": [("allreduce", 64)] * 2}[wrapper]
    assert [added() for _ in range(6)] == [
        [COMPARISON, *replicas, weights],
        [weights, scalars, COMPARISON],
        *[[weights], [scalars]] * 2,
    ]


@both_wrappers
@pytest.mark.parametrize("options", [{"max_grad_norm": 0.1}, {"clip": ClipValue(0.01)}, {"logs": True}], ids=str)
def test_one_host_read_per_update(wrapper, mode, engine, options):
    options = {"hooks": [GradNormLogger(lambda *_: None)]} if "logs" in options else options
    run, counts = Run(wrapper, mode, engine=engine, accumulation_steps=2, **options), []
    for index in range(4):
        loss = run.loss(index)
        with HostReads() as reads:
            run.step(loss)
        counts.append(reads.count)
    assert counts[2:] == [0, 1]


def buckets_started_before_the_first_layer(run, index):
    """How many had left when the backward pass reached the layer that it ends with."""
    counts = []
    with Collectives() as collectives:

        def watch(module, inputs, output):
            output.register_hook(lambda _: counts.append(len(collectives.seen)))

        with run.model.module.first.register_forward_hook(watch):
            result = run.feed(index)
    seen = list(itertools.dropwhile(COMPARISON.__eq__, collectives.seen))
    return max(0, counts[0] - 1 - (len(collectives.seen) - len(seen))), result, seen


@pytest.mark.ranks(2)
@pytest.mark.parametrize("steps", [1, 3])
def test_overlap_starts_buckets_early_and_changes_no_bit(mode, engine, steps):
    runs = [Run("ddp", mode, engine=engine, accumulation_steps=steps, hooks=hooks) for hooks in ([], [Watching()])]
    for index in range(2 * steps):
        (early, *overlapped), (none, *waited) = (buckets_started_before_the_first_layer(run, index) for run in runs)
        assert (early >= 3) == overlapped[0].updated and none == 0
        assert overlapped == waited
    assert_same(whole_weights(runs[0].step), whole_weights(runs[1].step))


@pytest.mark.ranks(2)
def test_ranks_need_not_agree_on_overlap(mode):
    run = Run("ddp", mode, accumulation_steps=2, hooks=[Watching()] if dist.get_rank() else [])
    return [run.window([0, 1]), run.window([2, 3])]


class Recomputing(Net):
    """`spare` gets gradient from two backward passes within the backward pass."""

    reentrant = True

    def forward(self, x, twice=True):
        x = self.down(self.up(self.first(x).tanh()).tanh())
        for _ in range(2 if twice else 1):
            x = checkpoint(self.spare, x, use_reentrant=self.reentrant)
        return self.head(x)


def recomputing(mode):
    torch.manual_seed(0)
    return Recomputing().to(weight_dtype(mode))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("steps", [1, 2])
def test_gradient_that_comes_after_its_bucket_has_left(mode, engine, steps):
    run = Run("ddp", mode, engine=engine, make_model=recomputing, accumulation_steps=steps, max_grad_norm=1e3)
    sent = []
    for window in range(2):
        indices = range(window * steps, (window + 1) * steps)
        early, result, seen = [buckets_started_before_the_first_layer(run, index) for index in indices][-1]
        checked = run.check(result, run.plain_update(run.joined(indices)))
        sent.append((early > 0, sum(size for _, size in seen) // (4 * PADDED_ELEMENTS)))
    assert sent == [(True, 2), (False, 1)]  # Sent twice once, and no overlap from then on.
    return checked


@pytest.mark.ranks(2)
def test_late_gradient_on_one_rank_only():
    run = Run("ddp", make_model=recomputing)
    result, x = run.feed(0, twice=run.share == 1), run.joined([0])
    output = torch.cat([run.plain(batch(0, share), twice=share == 1) for share in range(2)])
    return run.check(result, run.plain_update(x, loss=squared_error(output, x)))


@pytest.mark.ranks(2)
def test_non_reentrant_checkpointing_keeps_its_overlap():
    run = Run("ddp", make_model=recomputing)
    run.model.module.reentrant = False
    for index in range(2):
        early, result, _ = buckets_started_before_the_first_layer(run, index)
        assert early and run.check(result, run.plain_update(run.joined([index])))


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx, grad):
        return SumOverRanks.apply(grad)


def centred_window(run, index, weights):
    """Each rank's loss depends on the outputs of all, as with a contrastive loss."""
    own = run.model(batch(index, run.share))
    result = run.step((own - SumOverRanks.apply(own.mean()) + 1).square().mean(), weight=weights[run.share])
    outputs = [run.plain(batch(index, share)) for share in range(2)]
    losses = [(output - sum(each.mean() for each in outputs) + 1).square().mean() for output in outputs]
    loss = sum(weight * each for weight, each in zip(weights, losses, strict=True)) / sum(weights)
    return result, run.plain_update(range(sum(weights)), loss=loss)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("resumed", [False, True])
def test_loss_that_exchanges_gradients_between_ranks(resumed):
    run = Run("ddp")
    with logged() as messages:
        for index, weights in enumerate([(2, 2), (1, 5), (7, 0), (3, 2)]):
            seen = run.check(*centred_window(run, index, weights))
            if resumed:
                state, run.step = run.step.state_dict(), OptimizerStep(run.optimizer, run.model)
                run.step.load_state_dict(state)
    assert messages == []
    return seen


@pytest.mark.ranks(2)
def test_an_exchange_that_the_graph_does_not_show_is_not_silent():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ampstep.distributed.ddp.has_exchange", lambda loss: False)
        with pytest.raises(UnsupportedError, match="exchanges gradients.*custom_backward"):
            centred_window(run := Run("ddp"), 0, (1, 5))
    assert (run.step.updates, run.step.pending) == (0, 0)


class Centring(nn.SyncBatchNorm):
    """Communicates in both passes as its parent does, which runs only on a GPU."""

    def forward(self, x):
        return x - SumOverRanks.apply(x.sum(0)) / SumOverRanks.apply(torch.tensor(float(len(x))))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("weights", [(1, 5), (3, 0)])
def test_sync_batch_norm_is_right_from_the_first_window(weights):
    run = Run("ddp")
    for model in (run.model.module, run.plain):  # After wrapping, or DDP would ask for a GPU.
        model.first = nn.Sequential(model.first, Centring(5, affine=False, track_running_stats=False))
    run.step = OptimizerStep(run.optimizer, run.model)
    run.plain.first[1].forward = lambda x: x - x.mean(0)
    for index in range(2):
        result, x = run.step(run.loss(index), weight=weights[run.share]), run.joined([index])
        sizes = [len(batch(index, share)) for share in range(2)]
        parts = zip(weights, run.plain(x).split(sizes), x.split(sizes), strict=True)
        loss = sum(weight * squared_error(output, rows) for weight, output, rows in parts) / sum(weights)
        expected = run.plain_update(range(sum(weights)), loss=loss)
        assert (result.loss, result.grad_norm, result.weight) == pytest.approx(expected, rel=1e-5)
        torch.testing.assert_close(whole_weights(run.step), list(run.plain.parameters()))
