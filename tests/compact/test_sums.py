"""Steps with `grad_bits`. With SGD at a rate of 1 from weights of 0, the masters show the gradient that was used."""

import copy
import logging
import math
from functools import partial

import pytest
import torch
from torch.optim import SGD, AdamW

from ampstep import ClipNorm, ClipValue, Hook, LossScale
from ampstep.tensors.batches import LARGE
from tests.compact.support import Run
from tests.support import assert_same, gradient, poisoned, through_a_file

SHAPES = [(LARGE + 131,), (8, 32, 8, 8), (5,)]
# The error of one store, as the root of a mean square, over that of normally distributed values.
ERROR = {16: 0.003, 8: 0.012}
both_formats = pytest.mark.parametrize("bits", [16, 8])


def plain_sgd(bits, mode="bf16-master", **options):
    run = Run([torch.zeros(shape) for shape in SHAPES], (32, 32, bits), partial(SGD, lr=1.0), mode, **options)
    run.parameters[1].data = run.parameters[1].data.contiguous(memory_format=torch.channels_last)
    return run


def drawn(seed):
    """Values that are exact in every dtype, also under the tests' weights and scales."""
    torch.manual_seed(seed)
    return [(torch.randn(shape) * 16).round() / 16 for shape in SHAPES]


def loss_of(run, gradients):
    return sum(map(gradient, run.parameters, gradients))


def flat(tensors):
    return torch.cat([each.double().flatten() for each in tensors])


def assert_near(found, expected, bits, stores=1):
    error = flat(found) - expected
    assert error.norm() < ERROR[bits] * math.sqrt(stores) * expected.norm()
    assert abs(error @ expected) < ERROR[bits] / 20 * math.sqrt(stores) * expected.square().sum(), "it is biased"


@pytest.mark.all_engines
@both_formats
@pytest.mark.parametrize("weights", [[1], [1, 1, 1], [1, 4, 0, 2, 8]], ids=str)
def test_the_update_is_the_weighted_mean_clipped_by_its_own_norm(engine, mode, bits, weights):
    scale = LossScale(init_scale=16.0) if mode.startswith("fp16") else 1.0
    run = plain_sgd(bits, mode, engine=engine, accumulation_steps=len(weights), max_grad_norm=3.0, loss_scale=scale)
    for seed, weight in enumerate(weights):
        result = run.step(loss_of(run, drawn(seed)), weight=weight)
    mean = sum(weight * flat(drawn(seed)) for seed, weight in enumerate(weights)) / sum(weights)
    assert result.clipped and result.grad_norm == pytest.approx(float(mean.norm()), rel=1e-3)
    assert float(flat(run.masters()).norm()) == pytest.approx(3.0, rel=1e-5)
    assert_near(run.masters(), mean * (-3 / mean.norm()), bits, stores=len(weights) + 2)
    torch.testing.assert_close(run.masters()[2].double(), mean[-5:] * (-3 / result.grad_norm), rtol=1e-5, atol=1e-8)
    assert all(p.grad is None for p in run.parameters)


@both_formats
def test_gradients_far_below_the_sums_spacing_add_up(engine, bits):
    run = plain_sgd(bits, engine=engine, accumulation_steps=33)
    for value in [1.0] + [2.0**-11] * 32:
        run.feed(value, value, value)
    for master in run.masters():
        assert float(master.double().mean()) * -33 == pytest.approx(1 + 2.0**-6, abs=5e-4)


@pytest.mark.all_engines
@both_formats
@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("at", [0, 2])
def test_one_bad_element_skips_the_window_and_changes_nothing(engine, bits, value, at):
    run = Run(drawn(0), (24, 8, bits), engine=engine, accumulation_steps=3).train(0, 3)
    before = run.everything()
    for index in range(3):
        loss = loss_of(run, drawn(index))
        result = run.step(poisoned(loss, run.parameters[1], value) if index == at else loss)
    assert result.skipped and result.nonfinite_parameters == ("1",)
    assert_same(run.everything(), before)


@pytest.mark.all_engines
@both_formats
@pytest.mark.parametrize("size", [1e20, 1e34])
def test_huge_gradients_are_clipped(engine, bits, size):
    run = plain_sgd(bits, engine=engine, max_grad_norm=1.0)
    result = run.feed(*(each * size for each in drawn(0)))
    expected = flat((each * size).bfloat16() for each in drawn(0))
    assert result.grad_norm == pytest.approx(float(expected.norm()), rel=1e-3)
    assert_near(run.masters(), -expected / expected.norm(), bits)


@pytest.mark.all_engines
@pytest.mark.parametrize("order", [1, 3, math.inf, "value"])
def test_other_ways_to_clip_go_by_the_stored_sums(engine, order):
    clip = ClipValue(0.5) if order == "value" else ClipNorm(0.5, norm_type=order)
    run = plain_sgd(8, engine=engine, clip=clip)
    run.feed(*drawn(0))
    assert float(flat(run.masters()).norm(math.inf if order == "value" else order)) == pytest.approx(0.5, rel=1e-5)


@both_formats
def test_hooks_and_gradient_see_the_true_gradient_in_fp32(engine, bits):
    seen = []

    class Doubling(Hook):
        def before_update(self, step):
            seen.extend(p.grad.clone() for p in run.parameters)
            for p in run.parameters:
                p.grad.mul_(2)

    run = plain_sgd(bits, engine=engine, accumulation_steps=2, hooks=[Doubling()], loss_scale=4.0)
    run.feed(*drawn(0))
    assert_near(map(run.step.gradient, run.parameters), flat(drawn(0)), bits)
    assert run.step.diagnose().parameters[0].grad_norm == pytest.approx(float(drawn(0)[0].norm()), rel=1e-3)
    run.feed(*drawn(1))
    assert_near(seen, (flat(drawn(0)) + flat(drawn(1))) / 2, bits, stores=2)
    assert_same(run.masters(), [-2 * each for each in seen])


@both_formats
def test_passes_of_your_own_and_reentrant_ones_all_count(engine, bits, mode):
    run = plain_sgd(bits, mode, engine=engine, accumulation_steps=2)

    def in_pieces(scale):
        for seed in range(3):
            (loss_of(run, drawn(seed)) * scale).backward()
        return torch.zeros(())

    run.step.custom_backward(in_pieces)
    start = torch.ones((), requires_grad=True)
    third = drawn(3)
    inner = torch.utils.checkpoint.checkpoint(lambda x: x * loss_of(run, third), start, use_reentrant=True)
    run.step(inner + loss_of(run, drawn(4)))
    assert_near(run.masters(), sum(flat(drawn(seed)) for seed in range(5)) / -2, bits, stores=5)


@both_formats
def test_an_unused_parameter_is_untouched_and_a_sparse_gradient_is_added(engine, bits):
    run = Run(
        [torch.zeros(LARGE // 4, 4)] * 2, (32, 32, bits), partial(SGD, lr=1.0, weight_decay=0), accumulation_steps=3
    )
    used, _ = run.parameters
    lookup = partial(torch.nn.functional.embedding, torch.tensor([1, 1]), used, sparse=True)
    for loss in (gradient(used, 3.0), lookup().float().sum() * 3, gradient(used, 3.0)):
        run.step(loss)
    expected = torch.full(used.shape, -2.0)
    expected[1] = -4
    torch.testing.assert_close(run.masters(), [expected, torch.zeros(used.shape)], rtol=0.02, atol=0)


def test_a_gradient_that_someone_has_kept_is_not_overwritten(engine):
    run, kept = plain_sgd(16, engine=engine, accumulation_steps=2), []
    for p in run.parameters[:2]:
        p.register_post_accumulate_grad_hook(lambda p: kept.append(p.grad))
    run.feed(1.0, 1.0, 1.0)
    run.feed(2.0, 2.0, 2.0)
    assert [each.unique().tolist() for each in (*kept, *run.masters())] == [[1]] * 2 + [[2]] * 2 + [[-1.5]] * 3


@both_formats
@pytest.mark.parametrize("stop", [1, 2, 5])
@pytest.mark.parametrize("way", ["file", "deepcopy", "pickle"])
def test_a_run_resumes_exactly_in_mid_window(engine, bits, stop, way):
    def start(seed):
        return Run(drawn(seed), (24, 8, bits), AdamW, engine=engine, accumulation_steps=3, max_grad_norm=1.0)

    run = start(0).train(0, stop)
    if way == "file":
        resumed, (model, step) = start(1), through_a_file([run.model.state_dict(), run.step.state_dict()])
        resumed.step.load_state_dict(step)
        resumed.model.load_state_dict(model)
    else:
        resumed = copy.deepcopy(run) if way == "deepcopy" else through_a_file(run, weights_only=False)
    assert_same(resumed.train(stop, 9).everything(), run.train(stop, 9).everything())


@pytest.mark.parametrize("source", [32, 16, 8])
@pytest.mark.parametrize("target", [32, 16, 8])
@pytest.mark.parametrize("mode", ["bf16-master", "fp16"])
def test_an_open_window_loads_into_any_storage_and_mode(source, target, mode):
    run = plain_sgd(source, accumulation_steps=2)
    run.feed(*drawn(0))
    resumed = plain_sgd(target, mode, accumulation_steps=2, loss_scale=4.0)
    resumed.step.load_state_dict(through_a_file(run.step.state_dict()))
    # A sum that stays compact is rounded once more, as it takes the other loss scale.
    expected = flat(map(run.step.gradient, run.parameters))
    assert_near(map(resumed.step.gradient, resumed.parameters), expected, 8 if source == target == 8 else 16)
    resumed.feed(*drawn(1))
    assert_near(resumed.masters(), (flat(drawn(0)) + flat(drawn(1))) / -2, min(source, target, 16), stores=2)


@pytest.mark.parametrize(("bits", "length", "warnings"), [(8, 64, 0), (8, 66, 1), (16, 66, 0)])
@pytest.mark.every_case
def test_a_window_that_is_too_long_for_8_bits_is_told_of_once(bits, length, warnings, caplog):
    run = Run([torch.zeros(LARGE)], (32, 32, bits), accumulation_steps=None)
    with caplog.at_level(logging.WARNING, "ampstep"):
        for _ in range(length):
            run.feed(1.0)
    assert sum("grad_bits=16" in each for each in caplog.messages) == warnings


def test_each_window_and_each_addition_has_noise_of_its_own():
    run, errors = plain_sgd(8, accumulation_steps=None), []
    values = drawn(0)[0]
    for _ in range(3):
        run.feed(values, 0, 0)
        errors.append(run.step.gradient(run.parameters[0]) - values)
        run.step.flush()
    assert (torch.corrcoef(torch.stack(errors)) - torch.eye(3)).abs().max() < 0.05
