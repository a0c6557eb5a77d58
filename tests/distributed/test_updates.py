"""Under every wrapper, an update is that of one process on the joined batch."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from ampstep import ClipNorm, ClipValue, biases_and_norms
from tests.distributed.support import (
    Run,
    all_wrappers,
    batch,
    both_wrappers,
    on,
    sgd,
    squared_error,
    vector_step,
    whole_weights,
)
from tests.support import weight_dtype, whole


@pytest.mark.parametrize(
    "wrapper",
    [*(on(n, wrapper) for wrapper in ("ddp", "fsdp") for n in (1, 2, 4)), on(2, "tp"), on(4, "hsdp"), on(4, "fsdp+tp")],
)
def test_update_is_that_of_the_joined_batch(wrapper, mode, engine):
    run = Run(wrapper, mode, engine=engine, accumulation_steps=2, max_grad_norm=1.5)
    seen = [run.window(indices, lambda ps: clip_grad_norm_(ps, 1.5)) for indices in ([0, 1], [2, 3], [4])]
    assert run.step.engine == engine and seen[0][2]
    for weight, master in zip(run.model.parameters(), whole_weights(run.step), strict=True):
        assert weight.grad is None and torch.equal(whole(weight), master.to(weight_dtype(mode)))
    return seen


@all_wrappers
def test_adamw_with_a_schedule(wrapper, engine):
    run = Run(wrapper, engine=engine, make_optimizer=lambda ps: torch.optim.AdamW(ps, lr=0.05, eps=1e-3))
    schedule, plain = (torch.optim.lr_scheduler.StepLR(o, 1, 0.5) for o in (run.optimizer, run.plain_optimizer))
    run.step = type(run.step)(run.optimizer, run.model, engine=engine, scheduler=schedule)
    for index in range(3):
        seen = run.window([index])
        plain.step()
    assert run.step.engine == engine
    return seen


@both_wrappers
def test_ranks_count_by_their_weights(wrapper, mode, engine):
    model, step = vector_step(wrapper, 2, mode, engine=engine)
    g, weight = [(4, 1), (0, 3)][dist.get_rank()]
    result = step(model(g), weight=weight)
    assert whole_weights(step)[0].tolist() == pytest.approx([-1, -1], rel=1e-6 if wrapper == "ddp" else 4e-3)
    assert result.weight == 4


@both_wrappers
@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_size_of_the_weights_does_not_matter(wrapper, mode, unit):
    model, step = vector_step(wrapper, 2, mode, accumulation_steps=2)
    for _ in range(3):
        for g, weight in [[(8, 1), (0, 4)], [(4, 2), (0, 1)]][dist.get_rank()]:
            result = step(model(g), weight=weight * unit)
        assert result.updated and result.weight == pytest.approx(8 * unit)
    assert whole_weights(step)[0].tolist() == pytest.approx([-6, -6])


@both_wrappers
def test_rank_with_weight_0_takes_part_and_adds_nothing(wrapper, mode, engine):
    run = Run(wrapper, mode, engine=engine, accumulation_steps=2)
    for first, idle in [(0, 1), (2, 0)]:
        for index in (first, first + 1):
            result = run.step(run.loss(index) * math.nan, weight=0) if run.share == idle else run.feed(index)
        seen = run.check(result, run.plain_update(run.joined([first, first + 1], [1 - idle])))
    return seen


@all_wrappers
@pytest.mark.parametrize("masked", [0, 1])
def test_masked_micro_batch_with_nan_inputs(wrapper, masked):
    run = Run(wrapper, accumulation_steps=2)
    for index in range(2):
        if (index, run.share) == (masked, 0):
            result = run.step(run.model(batch(index, 0) * math.nan).mean(), weight=0)
        else:
            result = run.feed(index)
    kept = [batch(index, share) for index in range(2) for share in range(run.shares) if (index, share) != (masked, 0)]
    return run.check(result, run.plain_update(torch.cat(kept)))


@both_wrappers
def test_parameter_that_only_weight_0_reached_is_untouched(wrapper):
    run = Run(wrapper, accumulation_steps=2, make_optimizer=lambda ps: torch.optim.SGD(ps, 0.1, weight_decay=0.5))
    run.step(run.loss(0), weight=0)
    result, x = run.feed(1, spare=False), run.joined([1])
    return run.check(result, run.plain_update(x, loss=squared_error(run.plain(x, spare=False), x)))


@both_wrappers
def test_changing_accumulation_steps_flush_and_discard(wrapper, mode):
    run = Run(wrapper, mode, accumulation_steps=4)
    run.feed(0)
    run.feed(1)
    run.step.accumulation_steps = 1
    run.check(run.feed(2), run.plain_update(run.joined([0, 1, 2])))
    run.step.accumulation_steps = None
    run.feed(3)
    run.step.discard()
    assert not run.step.flush().updated
    return run.window([4, 5])


@both_wrappers
@pytest.mark.parametrize("with_grad", [False, True])
def test_validation_in_mid_window_and_before_flush(wrapper, mode, with_grad):
    run = Run(wrapper, mode, accumulation_steps=None)
    for first in (0, 2):
        for index in (first, first + 1):
            run.feed(index)
            with torch.set_grad_enabled(with_grad):
                run.loss(9)
        seen = run.check(run.step.flush(), run.plain_update(run.joined([first, first + 1])))
    return seen


@both_wrappers
def test_parameter_used_only_early_in_the_window(wrapper, mode, engine):
    run = Run(wrapper, mode, engine=engine, accumulation_steps=2)
    run.feed(0)
    result, early, late = run.feed(1, spare=False), run.joined([0]), run.joined([1])
    x, output = torch.cat([early, late]), torch.cat([run.plain(early), run.plain(late, spare=False)])
    return run.check(result, run.plain_update(x, loss=squared_error(output, x)))


@both_wrappers
def test_unused_parameter_has_no_momentum_or_decay(wrapper, mode, engine):
    run = Run(wrapper, mode, engine=engine, weight_decay=0.5)
    run.feed(0)
    before = dict(zip(dict(run.step.named_parameters()), whole_weights(run.step), strict=True))
    assert run.feed(1, spare=False).updated
    changed = {name for name, p in run.step.named_parameters() if not torch.equal(whole(p), before[name])}
    assert set(before) - changed == {"spare.weight", "spare.bias"}


@both_wrappers
def test_decay_with_exemptions(wrapper, mode, engine):
    def decay(parameters):
        for p in parameters:
            p.data.mul_(1 - 0.1 * 0.5 if p.ndim > 1 else 1)

    run = Run(wrapper, mode, engine=engine, weight_decay=0.5, no_decay=biases_and_norms)
    return [run.window([index], decay) for index in range(2)]


def two_groups(parameters):
    parameters = list(parameters)
    return sgd([{"params": parameters[:4]}, {"params": parameters[4:]}])


def halve(parameters):
    for p in parameters:
        p.grad.mul_(0.5)


CLIPS = {
    "norm 1": (ClipNorm(0.5, 1), lambda ps: clip_grad_norm_(ps, 0.5, 1)),
    "norm 3": (ClipNorm(0.5, 3), lambda ps: clip_grad_norm_(ps, 0.5, 3)),
    "norm inf": (ClipNorm(0.5, math.inf), lambda ps: clip_grad_norm_(ps, 0.5, math.inf)),
    "groups": (ClipNorm(0.1, per_group=True), lambda ps: [clip_grad_norm_(g, 0.1) for g in (ps[:4], ps[4:])]),
    "groups inf": (ClipNorm(0.01, "inf", True), lambda ps: [clip_grad_norm_(g, 0.01, "inf") for g in (ps[:4], ps[4:])]),
    "value": (ClipValue(0.05), lambda ps: clip_grad_value_(ps, 0.05)),
    "function": (halve, halve),
}


@all_wrappers
@pytest.mark.parametrize("kind", CLIPS)
def test_every_kind_of_clipping(wrapper, engine, kind):
    run = Run(wrapper, engine=engine, make_optimizer=two_groups, clip=CLIPS[kind][0])
    seen = run.window([0], CLIPS[kind][1])
    assert seen[2]
    return seen


@both_wrappers
def test_torch_clip_function(wrapper, mode):
    def clip(parameters):
        clip_grad_norm_(parameters, 0.5)

    return Run(wrapper, mode, clip=clip).window([0], clip)


@all_wrappers
def test_huge_finite_gradients_are_clipped(wrapper, engine):
    run = Run(wrapper, engine=engine, max_grad_norm=1.0)
    result = run.step(run.loss(0) * 1e25, weight=len(batch(0, run.share)))
    loss, norm, weight = run.plain_update(run.joined([0]), lambda ps: clip_grad_norm_(ps, 1.0))
    assert norm > 1
    return run.check(result, (loss * 1e25, norm * 1e25, weight))


@both_wrappers
def test_freezing_unfreezing_and_add_param_group(wrapper, engine):
    run = Run(wrapper, engine=engine, make_optimizer=lambda ps: sgd(list(ps)[:-2]))
    run.feed(0)
    run.plain_update(run.joined([0]))
    for model, optimizer in ((run.model, run.optimizer), (run.plain, run.plain_optimizer)):
        optimizer.add_param_group({"params": list(model.parameters())[-2:]})
    for index, trainable in [(1, True), (2, False), (3, True)]:
        for model in (run.model, run.plain):
            list(model.parameters())[2].requires_grad_(trainable)
        seen = run.window([index])
    return seen


@both_wrappers
def test_edit_of_a_16_bit_weight_reaches_its_master(wrapper, engine):
    model, step = vector_step(wrapper, 3, "bf16-master", engine=engine)
    step(model(1))
    with torch.no_grad():
        next(model.parameters()).fill_(8)
    step(model(1))
    assert whole_weights(step)[0].tolist() == [7, 7, 7]


@both_wrappers
@pytest.mark.parametrize("name", ["Adam", "Adagrad", "Adamax", "NAdam", "RMSprop"])
def test_other_optimizers_on_masters(wrapper, name):
    def make_optimizer(parameters):
        return getattr(torch.optim, name)(parameters, lr=0.01, eps=0.1)

    run = Run(wrapper, "fp16-master", engine="torch", make_optimizer=make_optimizer)
    return [run.window([index]) for index in range(2)]


@both_wrappers
@pytest.mark.parametrize("mode", ["fp16", "fp16-master"])
@pytest.mark.parametrize("how", ["fused", "foreach"])
def test_fused_and_foreach_adamw(wrapper, mode, how):
    def make_optimizer(parameters):
        return torch.optim.AdamW(parameters, lr=0.01, eps=0.1, **{how: True})

    run = Run(wrapper, mode, engine="torch", make_optimizer=make_optimizer)
    return [run.window([index]) for index in range(2)]
