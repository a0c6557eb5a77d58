"""Ranks may list their parameters and groups in any order, as they do when those come from a set of names."""

import math
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.nn.utils import clip_grad_norm_
from torch.optim import AdamW

from ampstep import ClipNorm, Compact
from tests.distributed.support import Run, as_lists, batch, both_wrappers, on, sgd, squared_error
from tests.support import Looking, whole


def grouped(parameters, seed=None):
    """Three groups with rates of their own. With a `seed`, they and their members are shuffled."""
    parameters, shuffle = list(parameters), random.Random(seed).shuffle
    groups = [{"params": parameters[first::3], "lr": 0.01 * (1 + first)} for first in range(3)]
    for members in [] if seed is None else [groups, *(group["params"] for group in groups)]:
        shuffle(members)
    return groups


@pytest.mark.parametrize("wrapper", [on(2, "ddp"), on(4, "hsdp")])
@pytest.mark.parametrize("storage", [None, Compact(16, 16), Compact(24, 8)], ids=str)
@pytest.mark.parametrize("extra", ["nothing", "hook", "norm 3 per group"])
def test_the_bits_are_those_of_ranks_that_all_have_one_order(wrapper, storage, engine, extra):
    def trained(seed):
        options = {"clip": ClipNorm(0.1) if "norm" not in extra else ClipNorm(0.1, 3, per_group=True)}
        options |= {"storage": storage, "engine": engine, "hooks": [Looking()] * (extra == "hook")}
        run = Run(wrapper, "bf16-master", make_optimizer=lambda ps: AdamW(grouped(ps, seed)), **options)
        norms = [run.feed(index).grad_norm for index in range(6)]
        with run.step.fp32_weights():
            return norms, as_lists(map(whole, run.model.parameters()))

    shuffled = trained(dist.get_rank())
    assert shuffled == trained(None)
    return shuffled


def from_a_set(seed):
    """One group, in the order that a set of names might have in that process."""
    draw = random.Random(seed).random
    return lambda parameters: AdamW(sorted(parameters, key=lambda _: draw()), lr=0.01)


@pytest.mark.full
@pytest.mark.ranks(2)
@pytest.mark.parametrize("storage", [Compact(16, 16), Compact(24, 8)], ids=str)
def test_replicas_are_identical_after_1000_updates(storage):
    run = Run("ddp", "bf16-master", make_optimizer=from_a_set(dist.get_rank()), storage=storage)
    assert all(run.feed(index % 8).updated for index in range(1000))
    with run.step.fp32_weights():
        return as_lists(run.model.parameters())


@both_wrappers
@pytest.mark.parametrize("storage", [None, Compact(24, 8)], ids=str)
def test_a_resume_is_exact_in_yet_other_orders(wrapper, storage, tmp_path):
    straight, resumed = (
        Run(wrapper, "bf16-master", make_optimizer=from_a_set(first + dist.get_rank()), storage=storage)
        for first in (0, 10)
    )
    for index in range(3):
        straight.feed(index)
    dcp.save({"model": get_model_state_dict(straight.model), "step": straight.step}, checkpoint_id=tmp_path)
    dcp.load(state := {"model": get_model_state_dict(resumed.model), "step": resumed.step}, checkpoint_id=tmp_path)
    set_model_state_dict(resumed.model, state["model"])
    ends = []
    for run in (straight, resumed):
        norms = [run.feed(index).grad_norm for index in range(3, 6)]
        with run.step.fp32_weights():
            ends.append((norms, as_lists(map(whole, run.model.parameters()))))
    assert ends[0] == ends[1]
    return ends[0]


def check(run, result, expected):
    assert (result.loss, result.grad_norm, result.weight) == pytest.approx(expected, rel=2e-5)
    weights = [whole(each) for each in run.model.parameters()]
    torch.testing.assert_close(weights, [each.detach() for each in run.plain.parameters()])
    return as_lists(weights)


@both_wrappers
@pytest.mark.parametrize("order", [2, 1, math.inf])
def test_unused_parameters_and_norms_by_group_stay_with_their_own(wrapper, engine, order):
    def make_optimizer(parameters):
        return torch.optim.SGD(grouped(parameters, dist.get_rank()), weight_decay=0.5)

    def clip(parameters):
        for group in grouped(parameters):
            clip_grad_norm_(group["params"], 0.1, order)

    run = Run(wrapper, engine=engine, make_optimizer=make_optimizer, clip=ClipNorm(0.1, order, per_group=True))
    for index in range(3):
        result, x = run.feed(index, spare=False), run.joined([index])
        seen = check(run, result, run.plain_update(x, clip, squared_error(run.plain(x, spare=False), x)))
    return seen


@both_wrappers
def test_all_ranks_name_the_same_bad_gradient(wrapper):
    run = Run(wrapper, make_optimizer=lambda ps: sgd(grouped(ps, dist.get_rank())))
    loss, inner = run.loss(0), getattr(run.model, "module", run.model)
    inner.up.bias.register_hook(lambda grad: grad * math.nan)
    assert run.step(loss, weight=len(batch(0, run.share))).nonfinite_parameters == ("up.bias",)
