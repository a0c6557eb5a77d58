"""When several ranks wait for their GPUs, and what those decide alone. One rank is enough to run NCCL's code."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.optim import AdamW

from ampstep import AmpStepError, ClipNorm, ClipValue
from tests.cuda_standin.activity import watching
from tests.distributed.support import Run, as_lists, on, whole_weights
from tests.support import assert_same

pytestmark = [
    pytest.mark.cuda_only,
    pytest.mark.parametrize(("wrapper", "size"), [on(size, name, size) for name in ("ddp", "fsdp") for size in (1, 2)]),
]

CLIPS = {
    "2": ClipNorm(0.1),
    "1 per group": ClipNorm(0.1, 1, True),
    "inf": ClipNorm(0.1, math.inf),
    "value": ClipValue(0.01),
}


def watched(run, index, **how):
    loss = run.loss(index, **how)
    with watching() as activity:
        result = run.step(loss, weight=index + 1 + dist.get_rank())
    return result, activity


@pytest.mark.parametrize("clip", CLIPS)
def test_one_wait_per_update(wrapper, size, mode, clip):
    run = Run(wrapper, mode, make_optimizer=AdamW, engine="torch-fused", accumulation_steps=2, clip=CLIPS[clip])
    for index in range(6):
        result, activity = watched(run, index)
        compares_settings = index == 0 and size > 1
        assert len(activity.waits) - compares_settings == result.updated == index % 2, activity
    assert run.step.engine == "torch-fused"


@pytest.mark.parametrize("spare", [True, False])
def test_the_host_waits_for_the_outcome_only(wrapper, size, mode, spare):
    run = Run(wrapper, mode, make_optimizer=AdamW, engine="torch-fused", max_grad_norm=0.1)
    for index in range(3):
        _, activity = watched(run, index, spare=spare)
    order = [each.what for each in activity.entries if each.what == "_fused_adamw_" or each.waits]
    assert order == ["_fused_adamw_", "event"], activity


@pytest.mark.parametrize("order", [2, 1])
def test_the_update_is_that_of_the_joined_batch(wrapper, size, mode, engine, order):
    run = Run(wrapper, mode, engine=engine, accumulation_steps=2, clip=ClipNorm(0.5, order))
    return [
        run.window([first, first + 1], lambda parameters: torch.nn.utils.clip_grad_norm_(parameters, 0.5, order))
        for first in (0, 2, 4)
    ]


@pytest.mark.parametrize("surprise", ["nan loss", "weight 0", "unused", "disagreement"])
def test_a_surprise_after_ordinary_updates(wrapper, size, surprise):
    """The update is queued by then, and the device must hold it back."""
    run = Run(wrapper, "bf16-master", make_optimizer=AdamW, max_grad_norm=0.1)
    for index in range(3):
        run.feed(index)
    before, is_last = whole_weights(run.step), dist.get_rank() == size - 1
    if surprise == "unused":
        assert run.feed(3, spare=False).updated
        names, after = [name for name, _ in run.step.named_parameters()], whole_weights(run.step)
        same = [name for name, old, new in zip(names, before, after, strict=True) if torch.equal(old, new)]
        assert same == ["spare.weight", "spare.bias"]
        return as_lists(after)
    if surprise == "disagreement":
        if size == 1:
            pytest.skip("one rank agrees with itself")
        run.step._inner.skips.updates += is_last
        with pytest.raises(AmpStepError, match="disagree"):
            run.feed(3)
    elif surprise == "weight 0":
        assert run.step(run.loss(3), weight=0).reason == "zero_weight"
    else:
        assert run.step(run.loss(3) + (math.nan if is_last else 0)).reason == "nonfinite_loss"
    assert_same(whole_weights(run.step), before)
    return None
