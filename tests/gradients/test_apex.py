"""The step on `apex.amp`: the real one on a GPU where it imports, and else the double."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, Adam, AdamW
from torch.optim.lr_scheduler import StepLR

from ampstep import EMA, CheckpointError, ClipNorm, Hook, OptimizerStep, UnsupportedError, cast_model
from tests.gradients.apex_double import LEVELS, amp_module, as_modules, double
from tests.support import assert_same, gradient, poisoned, snapshot, through_a_file, weights, without_masters

every_level = pytest.mark.parametrize("level", LEVELS)
dynamic_levels = pytest.mark.parametrize("level", ["O1", "O2"])
TOLERANCE = {"O0": 1e-6, "O1": 2e-3, "O2": 2e-3, "O3": 6e-3}


@pytest.fixture
def amp():
    with amp_module() as module:
        yield module


def set_scale(amp, value, unskipped=0):
    amp.load_state_dict({"loss_scaler0": {"loss_scale": value, "unskipped": unskipped}})


def initialized(amp, level, model, optimizer, **options):
    """With a dynamic scale low enough for the first window not to overflow."""
    model, optimizer = amp.initialize(model, optimizer, opt_level=level, verbosity=0, **options)
    if level in ("O1", "O2") and "loss_scale" not in options:
        set_scale(amp, 256.0)
    return model, optimizer


def network(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
    return model.half().float()


def loss_on(model, index):
    x = torch.randn(16, 6, generator=torch.Generator().manual_seed(index), device="cpu").to(model[0].weight.device)
    return (model(x).float() - x[:, :3]).square().mean()


def momentum(parameters):
    return SGD(parameters, lr=0.1, momentum=0.9)


def run(amp, level, make_optimizer=momentum, seed=0, **options):
    model = network(seed)
    model, optimizer = initialized(amp, level, model, make_optimizer(model.parameters()))
    return model, optimizer, OptimizerStep(optimizer, model, **options)


def vector(amp, level, values, lr=1.0, loss_scale=None, **options):
    model = nn.ParameterDict({"p": nn.Parameter(torch.tensor(values))})
    given = {} if loss_scale is None else {"loss_scale": loss_scale}
    model, optimizer = initialized(amp, level, model, SGD(model.parameters(), lr=lr), **given)
    return model["p"], OptimizerStep(optimizer, model, **options)


@every_level
def test_equals_a_plain_loop_with_weights_clipping_decay_and_a_schedule(amp, level):
    shares, reference, norms = [3.0, 1.0, 8.0], network(), []
    plain = momentum(reference.parameters())
    schedule = StepLR(plain, 1, 0.8)
    for update in range(4):
        plain.zero_grad()
        for index, share in enumerate(shares):
            (loss_on(reference, 3 * update + index) * share / sum(shares)).backward()
        norms.append(nn.utils.clip_grad_norm_(reference.parameters(), 0.5).item())
        for p in reference.parameters():
            p.data.mul_(1 - plain.param_groups[0]["lr"] * 0.2)
        plain.step()
        schedule.step()

    model = network()
    model, optimizer = initialized(amp, level, model, momentum(model.parameters()))
    options = {"accumulation_steps": 3, "max_grad_norm": 0.5, "weight_decay": 0.2}
    step = OptimizerStep(optimizer, model, scheduler=StepLR(optimizer, 1, 0.8), **options)
    results = [step(loss_on(model, index), weight=shares[index % 3]) for index in range(12)][2::3]
    assert (step.precision, step.engine, step.updates) == ("apex", "torch", 4)
    assert all(result.clipped for result in results)
    assert [result.grad_norm for result in results] == pytest.approx(norms, rel=2 * TOLERANCE[level])
    for (name, ours), theirs, weight in zip(
        step.named_parameters(), reference.named_parameters(), model.parameters(), strict=True
    ):
        assert name == theirs[0] and ours.grad is None and weight.grad is None
        torch.testing.assert_close(ours.float(), theirs[1], rtol=0, atol=TOLERANCE[level])
        assert torch.equal(weight, ours.to(weight.dtype))


@every_level
def test_equals_apexs_own_loop_bit_for_bit(amp, level):
    model = network()
    model, optimizer = initialized(amp, level, model, momentum(model.parameters()))
    for index in range(5):
        optimizer.zero_grad()
        with amp.scale_loss(loss_on(model, index), optimizer) as scaled:
            scaled.backward()
        optimizer.step()
    expected, scaler = copy.deepcopy(model.state_dict()), amp.state_dict()
    model, _, step = run(amp, level)
    for index in range(5):
        step(loss_on(model, index))
    assert_same([model.state_dict(), amp.state_dict()], [expected, scaler])


@every_level
@pytest.mark.parametrize("loss_scale", [None, 64.0])
def test_the_norm_and_the_clipping_are_those_of_the_true_gradient(amp, level, loss_scale):
    p, step = vector(amp, level, [0.0, 0.0], loss_scale=loss_scale, max_grad_norm=1)
    result = step(gradient(p, [3, 4]))
    assert result.grad_norm == pytest.approx(5) and p.tolist() == pytest.approx([-0.6, -0.8], abs=1e-3)
    assert result.loss_scale == step.loss_scale == (loss_scale or {"O1": 256, "O2": 256}.get(level, 1))


@pytest.mark.parametrize("level", ["O2", "O3"])
def test_sums_are_fp32(amp, level):
    p, step = vector(amp, level, [0.0], accumulation_steps=65)
    for g in [64.0] + [1 / 64] * 64:  # In fp16, 64 + 1/64 is 64.
        step(gradient(p, g))
    assert p.item() == pytest.approx(-1, abs=1e-6)


@dynamic_levels
@pytest.mark.parametrize("bad", [{0}, {1}, {2}, {0, 2}])
def test_an_overflow_skips_its_window_and_not_the_next(amp, level, bad):
    model, optimizer, step = run(amp, level, AdamW, accumulation_steps=3, scheduler=(advanced := []).append)
    for index in range(3):
        step(loss_on(model, index))
    before = snapshot(step, optimizer)
    for index in range(3):
        loss = loss_on(model, index)
        result = step(poisoned(loss, model[0].bias) if index in bad else loss)
    assert (result.skipped, result.reason, result.loss_scale) == (True, "overflow", 256)
    assert result.grad_norm == math.inf and math.isfinite(result.loss) and result.nonfinite_parameters == ("0.bias",)
    assert step.loss_scale == 256 / 2 ** len(bad) and advanced == [1]
    assert_same(snapshot(step, optimizer), before)
    assert [bool(step(loss_on(model, index))) for index in range(3)] == [False, False, True]
    assert not torch.equal(weights(step)[0], before["masters"][0])


@pytest.mark.parametrize(
    ("level", "loss_scale", "reason"),
    [("O0", None, "nonfinite_grad"), ("O3", None, "overflow"), ("O1", 8.0, "overflow"), ("O2", 8.0, "overflow")],
)
def test_a_static_scale_signals_nothing_and_the_window_is_still_skipped(amp, level, loss_scale, reason):
    p, step = vector(amp, level, [1.0], loss_scale=loss_scale)
    assert step(poisoned(gradient(p, 1), p)).reason == reason and p.item() == 1
    assert step.loss_scale == (loss_scale or 1)
    assert step(gradient(p, 1)) and p.item() == 0


@dynamic_levels
def test_only_an_overflow_lowers_the_scale_and_never_below_one(amp, level):
    p, step = vector(amp, level, [1.0], accumulation_steps=2)
    before = amp.state_dict()
    step(gradient(p, 1))
    assert step(gradient(p, math.nan)).reason == "nonfinite_loss" and amp.state_dict() == before
    step(poisoned(gradient(p, 1), p))
    step.discard()
    assert amp.state_dict() == before
    for _ in range(40):
        step(poisoned(gradient(p, 1), p))
    assert step.loss_scale == 1
    step(gradient(p, 1))
    assert step(gradient(p, math.nan), weight=0) and p.item() == 0


@dynamic_levels
def test_the_scale_may_grow_in_mid_window(amp, level):
    p, step = vector(amp, level, [0.0], accumulation_steps=2)
    set_scale(amp, 256.0, unskipped=1999)
    step(gradient(p, 1))
    assert step(gradient(p, 3)) and p.item() == -2 and step.loss_scale == 512


@every_level
def test_a_failed_backward_pass_leaves_nothing_behind(amp, level):
    p, step = vector(amp, level, [0.0], accumulation_steps=2, on_stray_grad="drop")
    step(gradient(p, 100))
    failing = p.float().clone()
    failing.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        step(failing.sum() + gradient(p, 100))
    gradient(p, 100).backward()
    step(gradient(p, 1))
    assert step(gradient(p, 3)) and p.item() == -2


@every_level
def test_two_optimizers_of_which_one_is_idle(amp, level):
    model = nn.ParameterList([torch.ones(1), torch.ones(1)])
    model, optimizers = initialized(amp, level, model, [SGD([p], lr=1) for p in model])
    step, (a, b) = OptimizerStep(tuple(optimizers), model, weight_decay=0.5), model
    assert step(poisoned(gradient(a, 1), a)).skipped
    assert step(gradient(a, 1)) and (a.item(), b.item()) == (-0.5, 1)
    assert step(gradient(a, 1) + gradient(b, 2)) and (a.item(), b.item()) == (-1.25, -1.5)


@every_level
def test_hooks_see_true_gradients(amp, level):
    class Twice(Hook):
        def on_backward(self, step, loss, backward_called):
            step.backward(loss)
            assert step.gradient(p).item() == 3
            step.backward(gradient(p, 1))
            return True

        def before_update(self, step):
            dict(step.named_parameters())["p"].grad.add_(1)

    p, step = vector(amp, level, [0.0], hooks=[Twice()])
    assert step(gradient(p, 3), weight=5).grad_norm == 5 and p.item() == -5


@every_level
def test_gradient_penalty(amp, level):
    p, step = vector(amp, level, [2.0], lr=0.125)
    x = torch.ones(1, requires_grad=True)
    (slope,) = step.grad((p * x.to(p.dtype)).float(), x, create_graph=True)
    assert step(slope.square().sum()).loss == 4 and p.item() == 1.5


@every_level
def test_the_next_forward_pass_sees_the_update(amp, level):
    """O1 drops its cached fp16 weights only in `scale_loss`, which a micro-batch of weight 0 never enters."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    model, optimizer = initialized(amp, level, model, SGD(model.parameters(), lr=1))
    step, x = OptimizerStep(optimizer, model, accumulation_steps=2), torch.ones(1, 1)
    step(model(x).sum())
    assert step(model(x).sum(), weight=0) and model(x).item() == 0


@every_level
def test_ema(amp, level):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    model, optimizer = initialized(amp, level, model, SGD(model.parameters(), lr=1))
    step, x = OptimizerStep(optimizer, model, hooks=[ema := EMA(0.5)]), torch.ones(1, 1)
    for _ in range(2):
        step(model(x).sum())
    with torch.no_grad():
        assert model(x).item() == -1
        with ema.applied():
            assert model(x).item() == -0.5
        assert model(x).item() == -1
    assert step(model(x).sum()) and model(x).item() == -2


@pytest.mark.parametrize("level", ["O0", "O1"])
def test_lbfgs_without_masters(amp, level):
    model = nn.ParameterList([torch.zeros(2)])
    model, optimizer = initialized(amp, level, model, LBFGS(model.parameters()))
    step, calls = OptimizerStep(optimizer, model), []

    def closure():
        calls.append(None)
        loss = (model[0] - torch.tensor([1.0, -2.0])).square().sum()
        return poisoned(loss, model[0]) if len(calls) == 2 else loss

    assert step(closure).skipped and model[0].tolist() == [0, 0] and not optimizer.state
    assert step(closure) and model[0].tolist() == pytest.approx([1, -2])


def test_fp32_weights_are_the_masters(amp):
    p, step = vector(amp, "O2", [1.0], lr=1e-4)
    step(gradient(p, 1))
    with step.fp32_weights():
        assert p.dtype is torch.float32 and p.item() == pytest.approx(0.9999)
        p.data.add_(1)
    assert p.dtype is torch.float16 and p.item() == 2 and weights(step)[0].item() == pytest.approx(1.9999)


def test_weights_loaded_inside_fp32_weights_reach_the_masters(amp):
    model, _, step = run(amp, "O2")
    wanted = {name: p.detach() + 1e-5 for name, p in network(seed=1).named_parameters()}
    with step.fp32_weights():
        model.load_state_dict(wanted, strict=False)
    assert_same({name: tensor.detach() for name, tensor in step.named_parameters()}, wanted)


def test_a_parameter_unfrozen_after_the_masters_is_refused_and_one_added_works(amp):
    model = nn.ParameterList([torch.ones(1), torch.ones(1), torch.ones(1)])
    a, late, added = model
    late.requires_grad_(False)
    model, optimizer = initialized(amp, "O2", model, SGD([a, late], lr=1))
    step = OptimizerStep(optimizer, model)
    optimizer.add_param_group({"params": [added]})
    assert step(gradient(added, 3)) and added.item() == -2
    late.requires_grad_()
    with pytest.raises(UnsupportedError, match="1 was unfrozen.*add_param_group"):
        step(gradient(late, 1))
    assert late.item() == 1 and step.pending == 0


def train(model, step, indices):
    for index in indices:
        loss = loss_on(model, index)
        if index in (3, 12):
            loss = poisoned(loss, model[0].bias)
        step(loss * math.nan if index == 7 else loss, weight=1 + index % 4)


def adam(parameters):
    return Adam(parameters, lr=0.01, eps=1e-3)  # The default eps is 0 in O3's fp16.


@every_level
@pytest.mark.parametrize("stop", [0, 2, 3, 4, 6, 7, 8, 10, 13])
@pytest.mark.parametrize("model_first", [True, False])
def test_resume_is_exact(amp, level, stop, model_first):
    model, optimizer, step = run(amp, level, adam, accumulation_steps=3)
    train(model, step, range(stop))
    saved = through_a_file([model.state_dict(), step.state_dict()])
    train(model, step, range(stop, 18))
    expected = [snapshot(step, optimizer), amp.state_dict(), step.updates, step.skips]
    assert expected[2:] == [3, 3]

    model, optimizer, step = run(amp, level, adam, seed=1, accumulation_steps=3)
    for each, state in list(zip((model, step), saved, strict=True))[:: 1 if model_first else -1]:
        each.load_state_dict(state)
    train(model, step, range(stop, 18))
    assert_same([snapshot(step, optimizer), amp.state_dict(), step.updates, step.skips], expected)


@pytest.mark.parametrize(
    ("level", "mode"), [("O0", "fp32"), ("O1", "fp16"), ("O2", "fp16-master"), ("O2", "fp32"), ("O3", "fp16-master")]
)
@pytest.mark.parametrize("stop", [3, 4])
def test_a_run_can_leave_apex(amp, level, mode, stop, engine):
    def train_on(p, step, indices):
        for index in indices:
            step(gradient(p, [1 + index, 2]))

    model = nn.ParameterList([torch.ones(2)])
    model, optimizer = initialized(amp, level, model, SGD(model.parameters(), lr=2**-14, momentum=0.5))
    step = OptimizerStep(optimizer, model, accumulation_steps=3)
    train_on(model[0], step, range(stop))
    saved, held = through_a_file([model.state_dict(), step.state_dict()]), weights(step)[0].float()
    step.discard()

    model = cast_model(nn.ParameterList([torch.zeros(2)]), torch.float16 if "master" in mode else torch.float32)
    optimizer = SGD(model.parameters(), lr=1, momentum=0.5)
    step = OptimizerStep(optimizer, model, precision=mode, accumulation_steps=3, engine=engine)
    model.load_state_dict(saved[0])
    step.load_state_dict(saved[1])
    assert step.loss_scale == (256 if mode != "fp32" and level != "O3" else 1)
    train_on(model[0], step, range(stop, 6))
    # The mean gradients are [2, 2] and then [5, 2].
    assert_same(weights(step)[0], held - 2**-14 * torch.tensor([6.0, 3.0]))


@pytest.mark.parametrize(("level", "mode"), [("O1", "fp32"), ("O2", "fp16-master"), ("O3", "fp32")])
def test_adams_state_leaves_apex_in_fp32(amp, level, mode):
    model, optimizer, step = run(amp, level, adam)
    train(model, step, range(3))
    saved, before = through_a_file([model.state_dict(), step.state_dict()]), snapshot(step, optimizer)
    model = cast_model(network(seed=1), torch.float16 if "master" in mode else torch.float32)
    step = OptimizerStep(optimizer := adam(model.parameters()), model, precision=mode)
    step.load_state_dict(saved[1])
    model.load_state_dict(saved[0])
    state = {key: {name: t.float() for name, t in each.items()} for key, each in before["optimizer"]["state"].items()}
    assert_same(
        [weights(step), without_masters(optimizer.state_dict())["state"]],
        [[w.float() for w in before["masters"]], state],
    )


def test_checkpoints_without_a_meaning_are_refused(amp):
    model = network()
    native = OptimizerStep(momentum(model.parameters()), model, precision="fp16").state_dict()
    other_level = run(amp, "O0")[2].state_dict()
    step = run(amp, "O2")[2]
    with pytest.raises(CheckpointError, match="Resume without apex"):
        step.load_state_dict(native)
    with pytest.raises(CheckpointError, match="opt_level"):
        step.load_state_dict(other_level)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16"}, "contradicts"),
        ({"loss_scale": 8.0}, "amp.initialize"),
        ({"engine": "numba"}, "apex runs the optimizer"),
        ({"reevaluate": True}, "O2 refuses closures"),
        ({"shared_model": nn.Linear(1, 1)}, "shared_model"),
    ],
)
def test_contradicting_arguments_are_refused(amp, options, message):
    with pytest.raises(ValueError, match=message):
        run(amp, "O2", **options)


def test_needs_amp_initialize(amp):
    model = network()
    model, optimizer = amp.initialize(model, momentum(model.parameters()), enabled=False)
    with pytest.raises(ValueError, match="amp.initialize.*enabled=True"):
        OptimizerStep(optimizer, model, precision="apex")
    assert OptimizerStep(optimizer, model).precision == "fp32"


def test_fused_sgd_with_scaled_gradients_is_refused_only_under_amp(amp):
    model = network()
    optimizer = momentum(model.parameters())
    optimizer.materialize_master_grads = False
    assert OptimizerStep(optimizer, model)(loss_on(model, 0))
    with pytest.raises(UnsupportedError, match="materialize_master_grads=True"):
        OptimizerStep(initialized(amp, "O2", model, optimizer)[1], model)


def test_a_stash_without_apex_amp_says_what_to_use():
    optimizer = momentum(network().parameters())
    optimizer._amp_stash = object()
    with as_modules({"apex.amp": None}), pytest.raises(UnsupportedError, match="removed amp.*precision='fp16'"):
        OptimizerStep(optimizer)


def test_the_double_punishes_wrong_driving():
    with double() as amp:
        model = nn.ParameterList([torch.ones(1)])
        (p,), optimizer = initialized(amp, "O2", model, SGD(model.parameters(), lr=1))
        assert next(amp.master_params(optimizer)) is p
        with pytest.raises(AssertionError, match="tuple"), amp.scale_loss(gradient(p, 1), (optimizer,)):
            pass
        with amp.scale_loss(gradient(p, 1e4), optimizer) as scaled:
            scaled.backward()
        assert next(amp.master_params(optimizer)).grad.isfinite().all()
        for expected in (1, 0):  # The overflow's skip was not used up, and swallows the first good update.
            optimizer.zero_grad()
            with amp.scale_loss(gradient(p, 1), optimizer) as scaled:
                scaled.backward()
            optimizer.step()
            assert p.item() == expected


class TestO1:
    """It casts the step's own arithmetic too, and keeps fp16 copies of the weights until a backward pass ends."""

    def test_the_traps_are_there(self, amp):
        model, _, _ = run(amp, "O1")
        wide = torch.ones(2, dtype=torch.float64)
        with pytest.raises(NotImplementedError):
            wide + wide.sum()
        loss_on(model, 0)
        with pytest.raises(IndexError):
            loss_on(model, 1)

    @pytest.mark.parametrize(("order", "norm"), [(1, 7), (3, 91 ** (1 / 3)), (math.inf, 4)])
    def test_clipping_by_another_norm(self, amp, order, norm):
        p, step = vector(amp, "O1", [0.0, 0.0], clip=ClipNorm(1.0, norm_type=order))
        assert step(gradient(p, [3, 4])).clipped and p.tolist() == pytest.approx([-3 / norm, -4 / norm])

    def test_a_huge_gradient_and_an_overflow(self, amp):
        p, step = vector(amp, "O1", [0.0, 0.0], max_grad_norm=1.0)
        assert step(gradient(p, [3e20, 4e20])).grad_norm == pytest.approx(5e20)
        assert step(poisoned(gradient(p, 1), p)).nonfinite_parameters == ("p",)
        assert p.tolist() == pytest.approx([-0.6, -0.8])

    @pytest.mark.parametrize("how", ["weight 0", "discard", "an error"])
    def test_a_forward_pass_with_no_backward_pass(self, amp, how):
        (model, _, step), other = run(amp, "O1", accumulation_steps=None), network()
        step(loss_on(model, 0))
        loss = loss_on(model, 1)
        if how == "weight 0":
            step(loss, weight=0)
        elif how == "discard":
            step.discard()
        else:
            with loss.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
                step(loss)
        step(loss_on(model, 2))
        with amp.disable_casts():
            losses = [loss_on(other, index).item() for index in ((0, 2) if how == "weight 0" else (2,))]
        assert step.flush().loss == pytest.approx(sum(losses) / len(losses), rel=TOLERANCE["O1"])

    def test_the_casts_are_back_after_an_error_and_on_in_after_update(self, amp):
        class Failing(Hook):
            def before_update(self, step):
                if not seen:
                    seen.append(None)
                    raise KeyError

            def after_update(self, step, result):
                seen.append(half.sum().dtype)

        seen, half = [], torch.ones(1, dtype=torch.float16)
        p, step = vector(amp, "O1", [0.0], hooks=[Failing()])
        with pytest.raises(KeyError):
            step(gradient(p, 1))
        step(gradient(p, 1))
        assert seen == [None, torch.float32]
