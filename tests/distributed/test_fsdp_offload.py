"""FSDP2 with `CPUOffloadPolicy`: the shards, their gradients and the update are on the CPU, and the passes on a GPU."""

import math
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy

from ampstep import EMA, Compact, Hook, cast_model
from tests.distributed import support
from tests.distributed.support import TOLERANCE, as_lists, batch, net, squared_error, wrap
from tests.support import assert_same, through_a_file, weight_dtype, whole

pytestmark = [pytest.mark.ranks(2), pytest.mark.cuda_only]

OFFLOAD = {"offload_policy": CPUOffloadPolicy()}
# With the default epsilon, Adam would hide a gradient that is off by a factor.
adamw = partial(torch.optim.AdamW, lr=0.01, eps=0.1)
engines = pytest.mark.parametrize("engine", ["auto", "torch", "torch-fused"])


def whole_weights(step):
    """NCCL gathers only what is on a GPU."""
    with step.fp32_weights():
        return [whole(tensor.detach().cuda()) for _, tensor in step.named_parameters()]


class Run(support.Run):
    def __init__(self, mode, **options):
        super().__init__("fsdp", mode, make_optimizer=adamw, wrap_with=OFFLOAD, accumulation_steps=2, **options)

    def check(self, result, expected):
        tolerance = TOLERANCE[self.mode]
        assert result.updated and (result.loss, result.grad_norm, result.weight) == pytest.approx(expected, tolerance)
        weights = whole_weights(self.step)
        for weight, plain, start in zip(weights, self.plain.parameters(), self.start, strict=True):
            assert (weight - plain).norm() <= 3 * tolerance * (plain - start).norm() + 3e-7
        return as_lists(weights)


def clip(parameters):
    torch.nn.utils.clip_grad_norm_(parameters, 0.5)


@engines
@pytest.mark.parametrize("defers", [False, True])
def test_adamw_equals_plain_torch(mode, engine, defers):
    run = Run(mode, engine=engine, max_grad_norm=0.5)
    run.model.set_requires_gradient_sync(not defers)
    checked = [run.window(indices, clip) for indices in ([0, 1], [2], [3, 4])]
    assert all(value.device.type == "cpu" for state in run.optimizer.state.values() for value in state.values())
    return checked


def test_the_passes_on_the_gpu_are_under_autocast(mode):
    run, x = Run(mode), batch(0, 0)
    expected = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[mode[:4]]
    with run.step.autocast(), torch.no_grad():
        assert run.model(x).dtype is expected
    cast = wrap(cast_model(net(), weight_dtype(mode)), "fsdp", **OFFLOAD)
    with torch.no_grad():
        assert cast(x).dtype is weight_dtype(mode)


@engines
@pytest.mark.parametrize("storage", [Compact(32, 32), Compact(32, 16), Compact(24, 8)], ids=str)
def test_compact_storage(engine, storage):
    run = Run("bf16-master", engine=engine, storage=storage)
    return [run.window([first, first + 1]) for first in (0, 2, 4)]


class Halving(Hook):
    """Halves the gradients, and the weights as well."""

    def before_update(self, step):
        halve([tensor for _, tensor in step.named_parameters()])


@torch.no_grad()
def halve(parameters):
    for each in parameters:
        each.grad.mul_(0.5)
        each.mul_(0.5)


def clamp(parameters):
    for each in parameters:
        each.grad.clamp_(-0.1, 0.1)


@engines
@pytest.mark.parametrize("by", ["hook", "clip function"])
@pytest.mark.parametrize(("mode", "storage"), [("fp32", None), ("bf16-master", None), ("bf16-master", Compact(24, 16))])
def test_edits_reach_the_update(mode, storage, engine, by):
    run = Run(mode, engine=engine, storage=storage, **({"hooks": [Halving()]} if by == "hook" else {"clip": clamp}))
    for first in (0, 2):
        run.feed(first)
        result = run.feed(first + 1)
        loss, norm, weight = run.plain_update(run.joined([first, first + 1]), halve if by == "hook" else clamp)
        checked = run.check(result, (loss, norm / 2 if by == "hook" else norm, weight))
    return checked


def test_a_backward_pass_in_pieces(mode):
    """Each piece's gradient is copied to the host while the next is on its way."""
    run = Run(mode)

    def backward(x, scale):
        losses = []
        for row in (x[:1], x[1:]):
            with run.step.autocast():
                losses.append(squared_error(run.model(row), row) * len(row) / len(x))
            (losses[-1] * scale).backward()
        return sum(losses)

    for x in (batch(0, run.share), batch(1, run.share)):
        result = run.step.custom_backward(partial(backward, x), weight=len(x))
    return run.check(result, run.plain_update(run.joined([0, 1])))


def test_a_skip_changes_nothing(mode):
    run = Run(mode)
    before = run.window([0, 1])
    run.feed(2)
    assert run.step(run.loss(3) * (math.nan if run.share else 1)).skipped
    assert as_lists(whole_weights(run.step)) == before
    return run.window([4, 5])


@pytest.mark.parametrize("form", ["a file per rank", "distributed checkpoint"])
@pytest.mark.parametrize(("mode", "storage"), [("fp32", None), ("fp16-master", None), ("bf16-master", Compact(24, 8))])
def test_resume_is_exact(mode, storage, form, tmp_path):
    averages = EMA(0.5), EMA(0.5)
    straight, resumed = (Run(mode, storage=storage, hooks=[average]) for average in averages)
    straight.window([0, 1])
    straight.feed(2)
    saved = {"model": get_model_state_dict(straight.model), "step": straight.step.state_dict(mid_window=True)}
    if form == "a file per rank":
        state = through_a_file(saved, weights_only=False)
    else:
        dcp.save(saved, checkpoint_id=tmp_path)
        state = {"model": get_model_state_dict(resumed.model), "step": resumed.step.state_dict(mid_window=True)}
        dcp.load(state, checkpoint_id=tmp_path)
    set_model_state_dict(resumed.model, state["model"])
    resumed.step.load_state_dict(state["step"])
    ends = []
    for run, average in zip((straight, resumed), averages, strict=True):
        for index in (3, 4, 5):
            run.feed(index)
        with average.applied():
            averaged = [whole(each.detach().cuda()) for each in run.model.parameters()]
        ends.append(whole_weights(run.step) + averaged)
    assert_same(*ends)
    assert resumed.step.updates == 3
    return as_lists(ends[0])
