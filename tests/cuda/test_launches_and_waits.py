"""What an update asks of a GPU, with a default AdamW and `engine="auto"`, where that cannot take triton."""

import math

import pytest
import torch
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import StepLR

from ampstep import EMA, AdaptiveClip, ClipNorm, ClipValue, Compact, GradNormLogger, biases_and_norms
from tests.cuda_standin.activity import watching
from tests.support import make_step, parameter, poisoned

pytestmark = [pytest.mark.cuda_only, pytest.mark.usefixtures("without_triton")]

MOST_LAUNCHES = 40

OPTIONS = {
    "no clipping": dict,
    "norm": lambda: {"max_grad_norm": 1.0},
    "accumulation": lambda: {"max_grad_norm": 1.0, "accumulation_steps": 3},
    "1-norm": lambda: {"clip": ClipNorm(1.0, 1)},
    "3-norm": lambda: {"clip": ClipNorm(1.0, 3)},
    "inf-norm": lambda: {"clip": ClipNorm(1.0, math.inf)},
    "per group": lambda: {"clip": ClipNorm(1.0, per_group=True)},
    "value": lambda: {"clip": ClipValue(0.01)},
    "adaptive": lambda: {"clip": AdaptiveClip(warmup=1)},
    "logger": lambda: {"max_grad_norm": 1.0, "hooks": [GradNormLogger(lambda *_: None)]},
    "ema": lambda: {"max_grad_norm": 1.0, "hooks": [EMA(0.9)]},
    "decay": lambda: {"max_grad_norm": 1.0, "weight_decay": "decouple", "no_decay": biases_and_norms},
    "all at once": lambda: {"clip": ClipNorm(1.0, 1), "accumulation_steps": 2, "hooks": [EMA(0.9)]},
}


class Run:
    """Two groups. As in a cast model, some parameters are fp32 beside the 16-bit ones."""

    def __init__(self, mode, tensors=100, make_optimizer=AdamW, **options):
        shapes = [((2, 4), mode), ((3,), mode), ((2, 4), mode), ((4,), "fp32")] * (tensors // 4)
        self.parameters = [parameter(torch.ones(shape), kind) for shape, kind in shapes]
        groups = [{"params": self.parameters[::2]}, {"params": self.parameters[1::2], "weight_decay": 0.0}]
        self.optimizer = make_optimizer(groups)
        self.step = make_step(self.optimizer, mode=mode, scheduler=StepLR(self.optimizer, 1), **options)

    def loss(self):
        return torch.cat([each.float().flatten() for each in self.parameters]).sum()

    def call(self, loss=None, weight=1.0):
        loss = self.loss() if loss is None else loss
        with watching() as activity:
            result = self.step(loss, weight=weight)
        return result, activity


def check_each_call(run, updates=3):
    while run.step.updates < updates:
        result, activity = run.call(weight=run.step.pending + 1.0)
        assert len(activity.waits) == result.updated, activity
        # The first update also makes the optimizer's state and the averages.
        assert activity.launches <= MOST_LAUNCHES or run.step.updates == result.updated, activity
    assert run.step.engine == "torch-fused"
    return activity


@pytest.mark.every_case
@pytest.mark.parametrize("options", OPTIONS)
def test_few_launches_and_one_wait(mode, options):
    check_each_call(Run(mode, **OPTIONS[options]()))


@pytest.mark.parametrize("options", ["norm", "3-norm", "all at once"])
def test_a_thousand_tensors_take_as_many_launches_as_a_hundred(mode, options):
    few, many = (check_each_call(Run(mode, tensors, **OPTIONS[options]()), updates=2) for tensors in (100, 1000))
    assert many.launches == few.launches


def test_groups_with_the_same_options_share_their_launches():
    def a_group_each(groups):
        return AdamW([{"params": each} for group in groups for each in group["params"]])

    check_each_call(Run("bf16-master", make_optimizer=a_group_each, max_grad_norm=1.0))


def test_an_overflow(mode):
    run = Run(mode, max_grad_norm=1.0)
    check_each_call(run, updates=2)
    loss = run.loss()
    for each in run.parameters:
        loss = poisoned(loss, each)
    result, activity = run.call(loss)
    assert len(result.nonfinite_parameters) == 100 and activity.launches <= MOST_LAUNCHES, activity
    # The second tells a sum of squares that overflowed from a gradient that did.
    assert len(activity.waits) == 2


@pytest.mark.parametrize("decay", [None, "decouple"])
@pytest.mark.parametrize("kind", [AdamW, SGD])
def test_a_learning_rate_on_the_gpu_is_not_read(mode, kind, decay):
    def make_optimizer(groups):
        return kind([{**group, "lr": torch.tensor(0.1)} for group in groups], weight_decay=0.1, fused=True)

    check_each_call(Run(mode, make_optimizer=make_optimizer, weight_decay=decay))


@pytest.mark.parametrize("options", ["no clipping", "norm", "accumulation", "1-norm", "per group", "ema", "decay"])
def test_the_host_waits_for_the_outcome_only(mode, options):
    entries = check_each_call(Run(mode, 8, **OPTIONS[options]())).entries
    order = [each.what for each in entries if each.what in ("record", "_fused_adamw_") or each.waits]
    assert list(dict.fromkeys(order)) == ["record", "_fused_adamw_", "event"]


def test_the_count_sees_what_a_slow_update_does():
    run = Run("bf16-master", engine="torch", make_optimizer=lambda groups: SGD(groups, lr=torch.tensor(0.1)))
    run.call()
    _, activity = run.call()
    assert activity.launches > 200 and len(activity.waits) > 2


@pytest.mark.parametrize("bits", [(32, 16), (24, 8)], ids=str)
@pytest.mark.parametrize("fused", [None, True])
def test_compact_storage_waits_once_and_its_launches_do_not_grow(bits, fused):
    def last_call(tensors):
        options = {"max_grad_norm": 1.0, "hooks": [EMA(0.9)], "storage": Compact(*bits)}
        run = Run("bf16-master", tensors, lambda groups: AdamW(groups, fused=fused), **options)
        return [run.call()[1] for _ in range(3)][-1]

    few, many = last_call(20), last_call(200)
    assert len(few.waits) == len(many.waits) == 1 and few.launches == many.launches, (few, many)


@pytest.mark.parametrize("bits", [16, 8])
def test_compact_sums_wait_once_and_their_launches_do_not_grow(bits):
    def window(tensors):
        parameters = [parameter(torch.ones(2**14), "bf16-master") for _ in range(tensors)]
        step = make_step(
            AdamW(parameters), mode="bf16-master", storage=f"24/8/{bits}", max_grad_norm=1.0, accumulation_steps=2
        )
        for _ in range(4):
            loss = torch.cat(parameters).sum()
            with watching() as activity:
                result = step(loss)
            assert len(activity.waits) == result.updated or step.updates == result.updated, activity
        return activity.launches - tensors  # The backward pass itself copies each gradient.

    assert window(128) <= window(64)


@pytest.mark.parametrize("fused", [None, True])
def test_the_salt_takes_one_wait_and_its_launches_do_not_grow(fused):
    def first_call(tensors):
        run = Run("bf16-master", tensors, lambda groups: AdamW(groups, fused=fused), storage=Compact(24, 8))
        run.call()
        run.step = make_step(run.optimizer, mode="bf16-master", storage=Compact(24, 8))  # Now there are step counts.
        return run.call()[1]

    few, many = first_call(20), first_call(200)
    assert len(few.waits) == len(many.waits) == 2 and few.launches == many.launches, (few, many)
