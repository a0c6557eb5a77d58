import math

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, update_bn

from ampstep import EMA, AmpStepError, Hook
from tests.support import (
    assert_same,
    gradient,
    make_step,
    mlp,
    mlp_loss,
    parameter,
    poisoned,
    snapshot,
    through_a_file,
    weights,
)


def run(mode, engine="torch", seed=0, **options):
    model, ema = mlp(mode, seed), EMA(0.75)
    optimizer = AdamW(model.parameters(), lr=0.01)
    return model, optimizer, ema, make_step(optimizer, model, mode=mode, engine=engine, hooks=[ema], **options)


def train(model, step, indices):
    for index in indices:
        step(mlp_loss(step, model, index))


def averages(ema):
    return list(ema.state_dict()["parameters"].values())


def test_averages_the_masters_once_per_applied_update(mode, engine):
    model, _, ema, step = run(mode, engine, accumulation_steps=2)
    expected = None
    for index in range(12):
        loss = mlp_loss(step, model, index)
        if step(poisoned(loss, model[0].bias) if index == 4 else loss):
            now = [weight.double() for weight in weights(step)]
            expected = [0.75 * old + 0.25 * new for old, new in zip(expected or now, now, strict=True)]
    assert (step.updates, step.engine) == (5, engine)
    torch.testing.assert_close(averages(ema), [each.float() for each in expected], rtol=0, atol=3e-7)


def test_equals_torchs_averaged_model():
    model, _, ema, step = run("fp32")
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.75))
    for index in range(5):
        train(model, step, [index])
        averaged.update_parameters(model)
    with ema.applied():
        assert_same(model.state_dict(), averaged.module.state_dict())


@pytest.mark.parametrize("raises", [False, True])
def test_evaluating_on_the_average_leaves_no_trace(mode, engine, raises):
    def outcome(evaluates):
        model, optimizer, ema, step = run(mode, engine, accumulation_steps=2)
        for index in range(8):
            if evaluates:
                try:
                    with ema.applied(), torch.no_grad():
                        for weight, average in zip(model.parameters(), averages(ema), strict=True):
                            assert torch.equal(weight, average.to(weight.dtype))
                        mlp_loss(step, model, 99)
                        weights(step), step.state_dict()
                        if raises:
                            raise KeyError
                except KeyError:
                    pass
            train(model, step, [index])
        return snapshot(step, optimizer), averages(ema)

    assert_same(outcome(evaluates=True), outcome(evaluates=False))


def test_an_enclosing_autocast_sees_the_swap(mode):
    model, ema = nn.Linear(1, 1, bias=False), EMA(0.5)
    model.weight = parameter([[1.0]], mode)
    step, x = make_step(SGD(model.parameters(), lr=1), model, mode=mode, hooks=[ema]), torch.ones(1, 1)
    with step.autocast():
        step(model(x))
        step(model(x))
        assert model(x).item() == -1
        with ema.applied():
            assert model(x).item() == -0.5
        assert model(x).item() == -1


def test_another_hook_can_evaluate_after_the_update(mode, engine):
    class Evaluating(Hook):
        def after_update(self, step, result):
            with ema.applied():
                seen.append(p.item())

    p, ema, seen = parameter([0.0], mode), EMA(0.5), []
    step = make_step(SGD([p], lr=1), mode=mode, engine=engine, hooks=[ema, Evaluating()])
    for _ in range(3):
        step(gradient(p, 1))
    assert seen == [-1, -1.5, -2.25] and p.item() == -3


def test_a_slow_average_of_16_bit_weights_moves():
    p, ema = parameter([1.0], "bf16-master"), EMA(0.9999)
    step = make_step(SGD([p], lr=1), mode="bf16-master", hooks=[ema])
    for g in [0, -1] + [0] * 99:
        step(gradient(p, g))
    assert averages(ema)[0].item() == pytest.approx(2 - 0.9999**100, abs=1e-5)


def test_follows_idle_edited_added_and_resized_parameters(mode, engine):
    a, b, late, ema = parameter([0.0], mode), parameter([0.0], mode), parameter([8.0], mode), EMA(0.5)
    optimizer = SGD([a, b], lr=1)
    step = make_step(optimizer, mode=mode, engine=engine, hooks=[ema])
    step(gradient(a, 1))
    b.data.fill_(4)
    optimizer.add_param_group({"params": [late]})
    step(gradient(a, 2) + gradient(late, 1))
    assert [each.item() for each in averages(ema)] == [-2, 2, 7]
    a.data = a.data.repeat(2)
    with ema.applied():
        assert (a.tolist(), b.item()) == ([-3, -3], 2)
    step(gradient(a, 1))
    optimizer.param_groups.pop()
    step.load_state_dict(step.state_dict())
    assert [each.tolist() for each in averages(ema)] == [[-4, -4], [3]]


@pytest.mark.parametrize("stop", [0, 1, 5])
def test_resume_is_exact(mode, engine, stop):
    model, _, ema, step = run(mode, engine, accumulation_steps=2)
    train(model, step, range(stop))
    saved = through_a_file([model.state_dict(), step.state_dict()])
    train(model, step, range(stop, 10))
    model, _, resumed, step = run(mode, engine, seed=1, accumulation_steps=2)
    step.load_state_dict(saved[1])
    model.load_state_dict(saved[0])
    train(model, step, range(stop, 10))
    assert_same(resumed.state_dict(), ema.state_dict())


def test_its_own_state_loads_before_the_step_is_built_and_must_fit():
    model, optimizer, ema, step = run("fp32")
    train(model, step, range(3))
    (other := EMA(0.75)).load_state_dict(ema.state_dict())
    with pytest.raises(ValueError, match="no such parameter"):
        make_step(SGD([parameter([0.0])]), mode="fp32", hooks=[other])
    make_step(optimizer, model, mode="fp32", hooks=[other])
    assert_same(other.state_dict(), ema.state_dict())


def test_refusals():
    for decay in (1, -0.1, math.nan):
        with pytest.raises(ValueError, match="decay"):
            EMA(decay)
    with pytest.raises(AmpStepError, match="belongs to no step"), EMA(0.5).applied():
        pass
    model, _, ema, step = run("fp32")
    with ema.applied(), pytest.raises(AmpStepError, match=r"inside ema.applied\(\)"):
        train(model, step, [0])
    make_step(SGD([parameter([0.0])]), mode="fp32", hooks=[ema])
    with pytest.raises(AmpStepError, match="Give each step its own"):
        train(model, step, [0])


def falling(ema, updates, mode="fp32"):
    """A weight that is -n after update n."""
    p = parameter([0.0], mode)
    step = make_step(SGD([p], lr=1), mode=mode, hooks=[ema])
    for _ in range(updates):
        step(gradient(p, 1))
    return p, step


def test_decay_is_writable_and_a_written_one_is_saved():
    p, step = falling(ema := EMA(0.75), 1)
    ema.decay = 0.5
    step(gradient(p, 1))
    assert (ema.decay, averages(ema)[0].item()) == (0.5, -1.5)
    with pytest.raises(ValueError, match="below 1"):
        ema.decay = 1
    for built_with, expected in [(0.75, 0.5), (0.9, 0.9)]:
        falling(other := EMA(built_with), 0)[1].load_state_dict(through_a_file(step.state_dict()))
        assert other.decay == expected


def test_decay_as_a_function_of_the_updates_can_give_the_plain_mean(mode):
    falling(ema := EMA(lambda updates: 1 - 1 / updates), 5, mode)
    assert averages(ema)[0].item() == pytest.approx(-3)
    with pytest.raises(ValueError, match="below 1"):
        falling(EMA(lambda updates: 1.5), 1)


def test_every_third_update(mode):
    falling(ema := EMA(0.5, every=3), 10, mode)
    assert averages(ema)[0].item() == ((-3 - 6) / 2 - 9) / 2


def test_averages_on_the_cpu(mode, engine):
    def outcome(device):
        model, ema = mlp(mode), EMA(0.75, device=device)
        step = make_step(AdamW(model.parameters(), lr=0.01), model, mode=mode, engine=engine, hooks=[ema])
        train(model, step, range(2))
        step.load_state_dict(step.state_dict())
        train(model, step, range(2, 4))
        assert device is None or all(each.is_cpu for each in averages(ema))
        with ema.applied():
            return through_a_file(model.state_dict())

    torch.testing.assert_close(outcome("cpu"), outcome(None))


def normed(**options):
    torch.manual_seed(0)
    model, ema = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), EMA(0.75, **options)
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    model.register_buffer("observed", torch.zeros(0))
    model.register_buffer("calls", torch.zeros(()), persistent=False)
    model.register_buffer("positions", torch.arange(3).expand(2, -1))
    return model, ema, make_step(SGD(model.parameters(), lr=0.1), model, mode="fp32", hooks=[ema])


@pytest.mark.parametrize("buffers", [False, True])
def test_buffers_come_back_after_update_bn(buffers):
    model, ema, step = normed(buffers=buffers)
    step(model(torch.randn(4, 2)).square().mean())
    before = through_a_file(model.state_dict())
    with pytest.raises(KeyError), ema.applied():
        update_bn([torch.randn(8, 2) + 5], model)
        model.mask = torch.zeros(5)
        model.observed.resize_(4).fill_(1)
        model.calls += 1
        assert not torch.equal(model[1].running_mean, before["1.running_mean"])
        raise KeyError
    assert_same(model.state_dict(), before)
    assert model.calls.item() == 0


def test_buffers_are_averaged_on_request_and_resumed():
    model, ema, step = normed(buffers=True)
    expected = None
    for index, x in enumerate(torch.randn(4, 8, 2)):
        if index == 2:
            saved, (model, ema, resumed) = through_a_file([model.state_dict(), step.state_dict()]), normed(buffers=True)
            step = resumed
            model[1].load_state_dict({k[2:]: v for k, v in saved[0].items() if k.startswith("1.")})
            step.load_state_dict(saved[1])
        step(model(x).square().mean())
        now = model[1].running_var.double()
        expected = now if expected is None else 0.75 * expected + 0.25 * now
    with ema.applied():
        torch.testing.assert_close(model[1].running_var, expected.float())
        assert (model[1].num_batches_tracked.item(), model.mask.tolist()) == (4, [0, -math.inf])


def test_bad_options():
    for options in ({"every": 0}, {"device": "abacus"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            EMA(0.5, **options)
    with pytest.raises(ValueError, match="needs the model"):
        falling(EMA(0.5, buffers=True), 0)
