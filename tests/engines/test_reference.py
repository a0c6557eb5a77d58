"""Each engine against torch's own optimizers in float64, with each option that a kernel has to know."""

import math
import warnings
from functools import partial

import pytest
import torch
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop
from torch.optim.lr_scheduler import StepLR

from ampstep import ClipNorm, ClipValue
from tests.engines.twin import Twin, exact_gradient, random_parameters, skip_unless_served
from tests.support import assert_same, gradient, make_step, parameter, poisoned, snapshot, weights

pytestmark = pytest.mark.all_engines

# Large enough for each option to move the result by far more than the tolerance.
ADAM = {"lr": 0.1, "betas": (0.8, 0.6), "eps": 1e-2}


def two_groups(kind, second, **options):
    return lambda parameters: kind([{"params": parameters[:2]}, {"params": parameters[2:], **second}], **options)


OPTIMIZERS = {
    "adamw": partial(AdamW, weight_decay=0.3, **ADAM),
    "adamw defaults": AdamW,
    "adamw amsgrad maximize": partial(AdamW, amsgrad=True, maximize=True, weight_decay=0.3, **ADAM),
    "adamw fused": partial(AdamW, fused=True, weight_decay=0.3, **ADAM),
    "adam l2 maximize": partial(Adam, weight_decay=0.3, maximize=True, **ADAM),
    "adam without averages": partial(Adam, lr=0.1, betas=(0.0, 0.0), eps=1e-2),
    "adam tensor lr": lambda parameters: Adam(parameters, **{**ADAM, "lr": torch.tensor(0.125)}, foreach=False),
    "adam groups": two_groups(Adam, {"lr": 0.03, "amsgrad": True, "betas": (0.3, 0.5), "fused": True}, **ADAM),
    "sgd l2": partial(SGD, lr=0.1, weight_decay=0.3),
    "sgd dampening maximize": partial(SGD, lr=0.1, momentum=0.8, dampening=0.4, weight_decay=0.3, maximize=True),
    "sgd nesterov fused": partial(SGD, lr=0.1, momentum=0.8, nesterov=True, fused=True),
    "sgd groups": two_groups(SGD, {"lr": 0.03, "momentum": 1.5, "weight_decay": 0.2}, lr=0.1),
    "rmsprop l2 maximize": partial(RMSprop, lr=0.1, alpha=0.6, eps=1e-2, weight_decay=0.3, maximize=True),
    "rmsprop centered momentum": partial(RMSprop, lr=0.02, alpha=0.8, eps=1e-2, centered=True, momentum=0.7),
    "rmsprop groups": two_groups(RMSprop, {"centered": True, "momentum": 0}, lr=0.03, alpha=0.8, momentum=0.5),
    "adagrad": partial(Adagrad, lr=0.1, lr_decay=0.5, weight_decay=0.3, initial_accumulator_value=0.7, eps=1e-2),
    "adagrad groups": two_groups(Adagrad, {"lr": 0.03, "maximize": True}, lr=0.1),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizer_options(mode, engine, optimizer):
    twin = Twin(random_parameters(mode), OPTIMIZERS[optimizer], mode, engine, clip=ClipNorm(5.0))
    twin.update()
    twin.update(shares=(1, 3))
    twin.update(size=0.125)  # Not clipped, and below amsgrad's maximum.


def test_adagrad_gives_a_later_group_its_initial_sum(engine):
    if engine == "torch":
        pytest.skip("older releases of torch make no state for a later group")
    skip_unless_served(engine, Adagrad)
    first, late = parameter([0.0]), parameter([0.0])
    optimizer = Adagrad([first], lr=1.0, initial_accumulator_value=16.0)
    step = make_step(optimizer, mode="fp32", engine=engine)
    optimizer.add_param_group({"params": [late]})
    step(gradient(late, 3))
    assert (late.item(), optimizer.state[late]["sum"].item()) == pytest.approx((-0.6, 25))


def test_adam_with_decoupled_decay(engine):
    if "decoupled_weight_decay" not in Adam([parameter([0.0])]).defaults:
        pytest.skip("this torch's Adam has no decoupled_weight_decay")
    make = partial(Adam, weight_decay=0.3, decoupled_weight_decay=True, **ADAM)
    twin = Twin(random_parameters("fp32"), make, "fp32", engine)
    twin.update()
    twin.update()


@pytest.mark.cuda_only
def test_capturable_adam(mode, engine):
    twin = Twin(random_parameters(mode), partial(AdamW, capturable=True, **ADAM), mode, engine)
    twin.update()
    twin.update()
    assert all(state["step"].is_cuda for state in twin.optimizer.state.values())


def halve(parameters):
    for p in parameters:
        p.grad.mul_(0.5)


CLIPS = {
    "none": None,
    "per group": ClipNorm(3.0, per_group=True),
    "per group, one within": ClipNorm(8.0, per_group=True),
    "order 1": ClipNorm(10.0, norm_type=1),
    "order 3 per group": ClipNorm(2.0, norm_type=3, per_group=True),
    "order inf": ClipNorm(2.0, norm_type=math.inf),
    "order inf per group": ClipNorm(2.0, norm_type=math.inf, per_group=True),
    "value": ClipValue(1.5),
    "function": halve,
}


@pytest.mark.parametrize("clip", CLIPS)
def test_clipping(mode, engine, clip):
    make = two_groups(SGD, {"maximize": True}, lr=0.1, weight_decay=0.3)
    twin = Twin(random_parameters(mode), make, mode, engine, clip=CLIPS[clip])
    twin.update(shares=(1, 3))
    twin.update()
    twin.update(size=0.125)


@pytest.mark.parametrize("no_decay", [False, True])
@pytest.mark.parametrize("decay", [0.4, "decouple"])
@pytest.mark.parametrize("mode", ["fp16", "bf16-master"])
@pytest.mark.parametrize("kind", [partial(Adam, **ADAM), partial(SGD, lr=0.1, momentum=0.5)], ids=["adam", "sgd"])
def test_the_steps_own_decay(mode, engine, decay, no_decay, kind):
    first, second = (0.3, 0.6) if decay == "decouple" else (0, 0)
    make = two_groups(kind, {"lr": 0.05, "weight_decay": second}, weight_decay=first)
    options = {"no_decay": lambda name, p: p.ndim < 2} if no_decay else {}
    twin = Twin(random_parameters(mode), make, mode, engine, weight_decay=decay, **options)
    twin.update()
    twin.update()


@pytest.mark.parametrize(
    "optimizer", ["adamw", "adamw fused", "sgd dampening maximize", "sgd nesterov fused", "adagrad"]
)
def test_parameters_that_come_and_go(engine, optimizer):
    twin = Twin(random_parameters("bf16-master"), OPTIMIZERS[optimizer], "bf16-master", engine)
    for idle in [(0,), (0,), (), (1, 2), ()]:
        twin.update(idle=idle)


@pytest.mark.parametrize(
    ("optimizer", "changes"),
    [
        ("adamw", {"lr": 0.02, "betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.0, "maximize": True}),
        ("adamw amsgrad maximize", {"amsgrad": False}),
        ("sgd l2", {"momentum": 0.5, "dampening": 0.5}),
        ("sgd dampening maximize", {"momentum": 0}),
        ("rmsprop centered momentum", {"momentum": 0, "alpha": 0.5}),
    ],
)
def test_options_that_change_mid_run(engine, optimizer, changes):
    twin = Twin(random_parameters("fp32"), OPTIMIZERS[optimizer], "fp32", engine)
    twin.update()
    twin.optimizer.param_groups[0].update(changes)
    twin.reference.param_groups[0].update(changes)
    twin.update()
    twin.update()


@pytest.mark.parametrize(
    "optimizer", ["adamw amsgrad maximize", "adamw fused", "sgd dampening maximize", "rmsprop groups", "adagrad"]
)
def test_the_engine_changes_mid_run(engine, optimizer):
    twin = Twin(random_parameters("fp16"), OPTIMIZERS[optimizer], "fp16", engine, clip=ClipNorm(5.0))
    for name in (engine, "torch", engine):
        twin.use(name)
        twin.update()
        twin.update()


@pytest.mark.parametrize("fault", [math.inf, math.nan, "loss"])
@pytest.mark.parametrize("optimizer", ["adamw", "adam groups", "sgd dampening maximize"])
def test_a_skip_changes_nothing(engine, optimizer, fault):
    twin = Twin(random_parameters("fp16-master"), OPTIMIZERS[optimizer], "fp16-master", engine, clip=ClipNorm(5.0))
    for _ in range(2):  # Before there is any state, and after.
        before = snapshot(twin.step, twin.optimizer)
        loss = twin.loss([exact_gradient(p) for p in twin.parameters])
        twin.step(loss - math.inf if fault == "loss" else poisoned(loss, twin.parameters[-1], fault))
        assert twin.step.flush().reason == ("nonfinite_loss" if fault == "loss" else "overflow")
        assert_same(snapshot(twin.step, twin.optimizer), before)
        twin.update()


@pytest.mark.parametrize(("size", "max_norm"), [(1e30, 1.0), (1e18, 1e-30)])
def test_a_huge_gradient_is_clipped_and_not_zeroed(engine, size, max_norm):
    p = parameter([0.0, 0.0])
    step = make_step(SGD([p], lr=1.0), mode="fp32", engine=engine, max_grad_norm=max_norm)
    for updates in (1, 2):
        assert step(gradient(p, [3 * size, 4 * size])).grad_norm == pytest.approx(5 * size)
        assert p.tolist() == pytest.approx([-0.6 * max_norm * updates, -0.8 * max_norm * updates], rel=1e-6, abs=0)


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_adam_takes_a_huge_gradient_that_is_not_clipped(engine, fused, amsgrad):
    """Its square overflows fp32, and a thousandth of that does not."""
    p, double = parameter([1.0, 1.0]), torch.ones(2, dtype=torch.float64, requires_grad=True)
    options = {"lr": 0.125, "weight_decay": 0.5, "amsgrad": amsgrad, "maximize": amsgrad}
    step, reference = (
        make_step(AdamW([p], fused=fused, **options), mode="fp32", engine=engine),
        AdamW([double], **options),
    )
    for size in (1e20, 1.0, 1.0, 1e20, 1.0):
        assert step(gradient(p, [size, -1.0])).updated
        double.grad = torch.tensor([size, -1.0], dtype=torch.float64)
        reference.step()
        assert p.tolist() == pytest.approx(double.tolist(), abs=2e-5)


@pytest.mark.parametrize(("decay", "after"), [(0, 0.25), (2, -0.3125)])
def test_an_infinite_weight_stays_infinite(mode, engine, decay, after):
    mask = parameter([-math.inf, 1.0], mode)
    step = make_step(AdamW([mask], lr=0.25, weight_decay=decay), mode=mode, engine=engine)
    for _ in range(3):
        step(mask[1].float())
    assert weights(step)[0].tolist() == pytest.approx([-math.inf, after], rel=1e-4)


def test_a_scheduler_sees_that_the_optimizer_stepped(engine):
    p = parameter([0.0])
    optimizer = SGD([p], lr=1.0)
    step = make_step(optimizer, mode="fp32", engine=engine, scheduler=StepLR(optimizer, 1, gamma=0.5))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*lr_scheduler.step.*")
        for _ in range(3):
            step(gradient(p, 1))
    assert p.item() == -1.75 and step.engine == engine


def test_autograd_notices_that_saved_weights_were_updated(mode, engine):
    p = parameter([1.0], mode)
    step = make_step(SGD([p], lr=0.25), mode=mode, engine=engine)
    for _ in range(2):
        stale = (p * p).sum()
        step(gradient(p, 1))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
