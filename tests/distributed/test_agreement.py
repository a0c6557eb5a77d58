"""A setting that differs between ranks is an error on all of them. What may rightly differ goes on working."""

import inspect
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR

from ampstep import (
    EMA,
    AdaptiveClip,
    AmpStepError,
    AssertTrained,
    ClipNorm,
    ClipValue,
    Compact,
    GradNormLogger,
    History,
    LossScale,
    OptimizerStep,
    UnsupportedError,
    biases_and_norms,
)
from ampstep.compat.torch_internals import local
from tests.distributed.support import Run, as_lists, batch, both_wrappers, net, on, sgd, whole_weights, wrap
from tests.support import Looking, assert_same


def is_odd_one():
    return dist.get_rank() == dist.get_world_size() - 1


def own_loss(model):
    return model(batch(0, 0)).mean()


def refused(step, model, setting):
    """Returns the message, so that the ranks are seen to have the same."""
    shards, pending = [local(each).detach() for each in model.parameters()], step.pending
    before = [each.clone() for each in shards]
    with pytest.raises(UnsupportedError, match=f"The ranks disagree on {re.escape(setting)}") as caught:
        step(own_loss(model))
    assert_same(shards, before)
    assert step.pending == pending
    return str(caught.value)


# The name in the message, then the arguments of most ranks and those of the odd one.
ARGUMENTS = {
    "max_grad_norm": ("max_grad_norm or clip", {"max_grad_norm": 1.0}, {"max_grad_norm": 2.0}),
    "no clipping": ("max_grad_norm or clip", {}, {"max_grad_norm": 2.0}),
    "norm_type": ("max_grad_norm or clip", {"clip": ClipNorm(1)}, {"clip": ClipNorm(1, 1)}),
    "limit": ("max_grad_norm or clip", {"clip": ClipValue(1)}, {"clip": ClipValue(2)}),
    "clip function": ("max_grad_norm or clip", {}, {"clip": print}),
    "adaptive": ("max_grad_norm or clip", {"clip": AdaptiveClip()}, {"clip": AdaptiveClip(warmup=3)}),
    "storage": ("storage", {"storage": Compact(24, 8)}, {"storage": Compact(24, 16)}),
    "no storage": ("storage", {}, {"storage": Compact(32, 16)}),
    "accumulation_steps": ("accumulation_steps", {"accumulation_steps": 1}, {"accumulation_steps": 2}),
    "precision": ("precision", {}, {"precision": "bf16"}),
    "a scale": ("loss_scale", {}, {"loss_scale": 1.0}),
    "growth": ("loss_scale", {"loss_scale": LossScale()}, {"loss_scale": LossScale(growth_interval=5)}),
    "weight_decay": ("weight_decay", {"weight_decay": 0.1}, {"weight_decay": 0.2}),
    "no_decay": ("no_decay for first.bias", {"weight_decay": 1}, {"weight_decay": 1, "no_decay": biases_and_norms}),
    "on_nonfinite": ("on_nonfinite", {}, {"on_nonfinite": "raise"}),
    "max_consecutive_skips": ("max_consecutive_skips", {}, {"max_consecutive_skips": None}),
    "before_update": ("hooks with before_update", {}, {"hooks": [Looking()]}),
    "AssertTrained": ("hooks of the class AssertTrained", {}, {"hooks": [AssertTrained()]}),
}


@pytest.mark.every_case
@both_wrappers
@pytest.mark.parametrize("case", ARGUMENTS)
def test_an_argument_differs(wrapper, case):
    model, (setting, *arguments) = wrap(net(), wrapper), ARGUMENTS[case]
    return refused(OptimizerStep(sgd(model.parameters()), model, **arguments[is_odd_one()]), model, setting)


@pytest.mark.parametrize("wrapper", [on(4, "ddp"), on(4, "hsdp")])
def test_the_message_has_the_rank_and_both_values_and_the_step_can_go_on(wrapper):
    run = Run(wrapper, accumulation_steps=3 if dist.get_rank() >= 2 else 2)
    assert "accumulation_steps: rank 0 has 2, and rank 2 has 3." in refused(run.step, run.model, "accumulation_steps")
    run.step.discard()
    run.step.accumulation_steps = 2
    return run.window([0, 1])


def frozen_bias(parameters):
    parameters[1].requires_grad_(False)
    return sgd(parameters)


def with_state(parameters):
    optimizer = sgd(parameters)
    optimizer.state[parameters[0]]["momentum_buffer"] = torch.ones_like(parameters[0])
    return optimizer


OPTIMIZERS = {
    "the optimizer of first.weight": AdamW,
    "the optimizer's lr for first.weight": lambda ps: SGD(ps, lr=0.2, momentum=0.5),
    "the optimizer's momentum for first.weight": lambda ps: SGD(ps, lr=0.1, momentum=0.9),
    "the optimizer of head.bias": lambda ps: sgd(ps[:-1]),
    "the optimizer of group0.param10": lambda ps: sgd([*ps, nn.Parameter(torch.zeros(1))]),
    "the parameter group of up.weight": lambda ps: sgd([{"params": ps[:2]}, {"params": ps[2:]}]),
    "requires_grad of first.bias": frozen_bias,
}


@pytest.mark.every_case
@both_wrappers
@pytest.mark.parametrize("setting", OPTIMIZERS)
def test_the_optimizer_differs(wrapper, setting):
    model = wrap(net(), wrapper)
    optimizer = (OPTIMIZERS[setting] if is_odd_one() else sgd)(list(model.parameters()))
    return refused(OptimizerStep(optimizer, model), model, setting)


@pytest.mark.parametrize("wrapper", [on(2, "ddp"), on(2, "tp"), on(4, "hsdp"), on(4, "fsdp+tp")])
@pytest.mark.parametrize("what", ["the values", "the optimizer's state"])
def test_replicas_do_not_start_alike(wrapper, what):
    model = wrap(net(), wrapper)
    make_optimizer = with_state if is_odd_one() and what != "the values" else sgd
    step = OptimizerStep(make_optimizer(list(model.parameters())), model)
    if is_odd_one() and what == "the values":
        local(next(model.parameters())).detach()[-1].add_(1)
    return refused(step, model, what)


@pytest.mark.ranks(4)
def test_hsdp_from_a_seed_for_each_rank():
    model = wrap(net(seed=dist.get_rank()), "hsdp")
    assert "one seed" in refused(OptimizerStep(sgd(model.parameters()), model), model, "the values")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setting", ["DDP's bucket_cap_mb", "DDP's broadcast_buffers", "the dtype of 1.first.weight"])
def test_ddp_is_set_up_otherwise(setting):
    options = {"DDP's bucket_cap_mb": {"bucket_cap_mb": 1}, "DDP's broadcast_buffers": {"broadcast_buffers": False}}
    if "init_sync" not in inspect.signature(nn.parallel.DistributedDataParallel).parameters:
        pytest.skip("this DDP compares the ranks' models itself")
    own = options.get(setting, {}) if is_odd_one() else {}
    model = wrap(nn.Sequential(nn.BatchNorm1d(6), net()), "ddp", init_sync=False, **own)
    if is_odd_one() and not own:
        model.module[1].first.double()
    step = OptimizerStep(sgd(model.parameters()), model)
    with pytest.raises(UnsupportedError, match=setting):
        step(sum(each.sum() for each in model.parameters()))


@pytest.mark.ranks(2)
def test_fsdp_defers_on_one_rank_only():
    model = wrap(net(), "fsdp")
    model.set_requires_gradient_sync(is_odd_one())
    return refused(OptimizerStep(sgd(model.parameters()), model), model, "FSDP's set_requires_gradient_sync")


@pytest.mark.ranks(2)
def test_fsdp_reduces_in_another_dtype():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32 if is_odd_one() else None)
    model = wrap(net(), "fsdp", mp_policy=policy)
    return refused(OptimizerStep(sgd(model.parameters()), model), model, "FSDP's reduce_dtype")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("calls", [1, 2])
def test_one_rank_alone_has_loaded_a_checkpoint(calls):
    run = Run("ddp", accumulation_steps=2)
    for index in range(calls):
        run.feed(index)
    state = run.step.state_dict()
    run.step.discard()
    step = OptimizerStep(run.optimizer, run.model, accumulation_steps=2)
    if is_odd_one():
        step.load_state_dict(state)
    return refused(step, run.model, "the number of updates" if calls == 2 else "the number of micro-batches")


@pytest.mark.ranks(2)
def test_a_resumed_window_is_compared_before_flush_closes_it():
    run = Run("ddp", accumulation_steps=2)
    run.feed(0)
    step = OptimizerStep(run.optimizer, run.model, accumulation_steps=2, max_grad_norm=1.0 + dist.get_rank())
    step.load_state_dict(run.step.state_dict())
    with pytest.raises(UnsupportedError, match="max_grad_norm"):
        step.flush()
    assert step.pending == 1


@both_wrappers
def test_torchs_scheduler_has_another_length(wrapper):
    model = wrap(net(), wrapper)
    optimizer = sgd(model.parameters())
    step = OptimizerStep(optimizer, model, scheduler=CosineAnnealingLR(optimizer, 10 + dist.get_rank()))
    assert "T_max=11" in refused(step, model, "scheduler")


@both_wrappers
def test_rates_that_part_later_stop_that_update(wrapper, engine):
    run, rank = Run(wrapper), dist.get_rank()
    scheduler = LambdaLR(run.optimizer, lambda updates: 1 if updates < 2 + rank else 0.5)
    run.step = OptimizerStep(run.optimizer, run.model, scheduler=scheduler, engine=engine)
    run.window([0])
    run.window([1])
    before = whole_weights(run.step)
    with pytest.raises(AmpStepError, match="disagree on the learning rate.*scheduler"):
        run.feed(2)
    assert_same(whole_weights(run.step), before)


@pytest.mark.ranks(2)
def test_zero_needs_one_order():
    model = wrap(net(), "ddp")
    parameters = list(model.parameters())[:: -1 if is_odd_one() else 1]
    step = OptimizerStep(ZeroRedundancyOptimizer(parameters, SGD, lr=0.1), model)
    return refused(step, model, "the order of the optimizer's parameters")


class Tagged(SGD):
    """Its options and its state know their rank."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1, momentum=0.5)
        self.defaults["rank"] = self.param_groups[0]["rank"] = dist.get_rank()
        self.state[self.param_groups[0]["params"][0]]["seed"] = torch.tensor(dist.get_rank())


@both_wrappers
@pytest.mark.parametrize("make_optimizer", [sgd, Tagged])
def test_what_may_rightly_differ(wrapper, mode, make_optimizer):
    seen = []
    watching = {
        "hooks": [History(), GradNormLogger(lambda *_: None), EMA(0.5)],
        "scheduler": seen.append,
        "on_stray_grad": "raise",
        "cuda_sync": True,
        "clip": ClipNorm(1),
    }
    options = watching if is_odd_one() else {"max_grad_norm": 1.0}
    run = Run(wrapper, mode, make_optimizer=make_optimizer, accumulation_steps=2, **options)
    outcome = [run.window([i, i + 1], lambda ps: nn.utils.clip_grad_norm_(ps, 1.0)) for i in (0, 2, 4)]
    assert seen == ([1, 2, 3] if is_odd_one() else [])
    return outcome


@pytest.mark.ranks(2)
def test_one_rank_alone_builds_saves_and_looks_before_training():
    run = Run("ddp", "bf16-master", make_optimizer=AdamW)
    run.feed(0)
    if is_odd_one():
        OptimizerStep(run.optimizer, run.model)
    step = OptimizerStep(run.optimizer, run.model, storage=Compact(24, 8))
    if is_odd_one():
        step.state_dict(), step.flush(), step.diagnose(run.loss(1)), list(step.named_parameters())
    for index in range(3):
        assert step(run.loss(index)).updated
    return as_lists(run.model.parameters())
