"""Every release loads the committed checkpoints of every format version, and goes on from them."""

import math
import statistics
from functools import partial

import pytest
import torch
from torch.optim import SGD, Adam

from tests.checkpoint import fixture_run as fixture
from tests.compact.support import FORMATS, STEP, Run
from tests.support import assert_same, gradient, weights, without_masters

COMPACT = [*((2, *each) for each in fixture.COMPACT), *((3, *each) for each in fixture.VERSION_3)]


def whole_run_in_float64():
    """The final weights, their average, and each update's gradient norm, by plain torch from the start."""
    parameters = [values.double() for values in fixture.initial_weights()]
    optimizer, averages, norms = torch.optim.AdamW(parameters, weight_decay=0.1), None, []
    for window in range(fixture.WINDOWS):
        if window == fixture.SKIPPED:
            continue
        for index, parameter in enumerate(parameters):
            terms = [w * fixture.gradients(3 * window + i)[index].double() for i, w in enumerate(fixture.WEIGHTS)]
            parameter.grad = sum(terms) / sum(fixture.WEIGHTS)
        limit = math.inf
        if window == fixture.SPIKE:
            levels = list(map(math.log, norms))
            median = statistics.median(levels)
            deviation = 1.4826 * statistics.median(abs(level - median) for level in levels)
            limit = math.exp(median + 3 * max(deviation, 0.1))
        optimizer.param_groups[0]["lr"] = 0.01 / (1 + len(norms))
        norms.append(torch.nn.utils.clip_grad_norm_(parameters, limit).item())
        optimizer.step()
        averages = [0.75 * a + 0.25 * p for a, p in zip(averages or parameters, parameters, strict=True)]
    return parameters, averages, norms


def loaded(version, mode, engine, saved_with, loaded_with):
    saved = torch.load(fixture.path_of(version, mode, saved_with), weights_only=True)
    run = fixture.FixtureRun(mode, engine, loaded_with)
    run.model.load_state_dict(saved["model"])
    run.step.load_state_dict(saved["step"])
    step = run.step
    found = saved["step"]["version"], step.updates, step.skips, step.pending, step.pending_weight
    assert found == (version, 3, 1, 2, 3)
    return run, saved


def assert_ends_near_float64(run, *storages):
    run.train(fixture.SAVED_AFTER, 3 * fixture.WINDOWS)
    # Six updates of at most 0.01, to weights of at most 1.
    errors = [1e-6 + 3 * STEP[bits[0]] + 0.01 * STEP[bits[1]] for bits in storages if bits is not None] or [1e-6]
    with run.step.fp32_weights():
        close = {"rtol": 0, "atol": max(errors), "check_dtype": False}
        torch.testing.assert_close(list(run.model.parameters()), whole_run_in_float64()[0], **close)


@pytest.mark.parametrize(("version", "mode", "bits"), COMPACT, ids=str)
@pytest.mark.parametrize("stays_compact", [True, False])
def test_versions_2_and_3_open_whole_and_continue(version, mode, bits, stays_compact, engine):
    run, saved = loaded(version, mode, engine, bits, bits if stays_compact else None)
    exact = {"rtol": 0, "atol": 0, "check_device": False}
    torch.testing.assert_close(without_masters(run.optimizer.state_dict())["state"], saved["optimizer"], **exact)
    with run.step.fp32_weights():
        torch.testing.assert_close(run.model.state_dict(), saved["masters"], **exact)
    assert_ends_near_float64(run, bits)


@pytest.mark.parametrize("bits", [(24, 4), None], ids=str)
def test_paired_moments_of_version_4_open_whole_and_continue(bits, engine):
    run, saved = loaded(4, "bf16-master", engine, (24, 4), bits)
    exact = {"rtol": 0, "atol": 0, "check_device": False}
    torch.testing.assert_close(without_masters(run.optimizer.state_dict())["state"], saved["optimizer"], **exact)
    with run.step.fp32_weights():
        torch.testing.assert_close(run.model.state_dict(), saved["masters"], **exact)
    run.train(fixture.SAVED_AFTER, 3 * fixture.WINDOWS)
    with run.step.fp32_weights():  # The weights have moved by up to 0.025.
        found, expected = list(run.model.parameters()), whole_run_in_float64()[0]
        torch.testing.assert_close(found, expected, rtol=0, atol=0.005, check_dtype=False)


@pytest.mark.parametrize("bits", FORMATS, ids=str)
def test_version_1_continues_in_any_storage(mode, bits, engine):
    assert_ends_near_float64(loaded(1, mode, engine, None, bits)[0], bits)


def test_version_1_continues(mode, engine):
    run, _ = loaded(1, mode, engine, None, None)
    step, scaled = run.step, mode.startswith("fp16")
    results = [result for result in run.train(fixture.SAVED_AFTER, 3 * fixture.WINDOWS) if result]
    parameters, averages, norms = whole_run_in_float64()
    assert [result.clipped for result in results] == [True, False, False]
    assert [result.loss_scale for result in results] == ([32, 64, 64] if scaled else [1, 1, 1])
    assert [result.grad_norm for result in results] == pytest.approx(norms[3:], rel=1e-5)
    # Masters that were rebuilt from fp16 would be off by about 1e-4.
    close = {"rtol": 0, "atol": 1e-6, "check_dtype": False}
    torch.testing.assert_close(weights(step), parameters, **close)
    torch.testing.assert_close(list(run.ema.state_dict()["parameters"].values()), averages, **close)


@pytest.mark.parametrize(("mode", "bits"), fixture.VERSION_3[1:], ids=str)
@pytest.mark.parametrize("loads_model", [False, True])
def test_version_3_recognises_its_weights(mode, bits, loads_model, caplog):
    saved, run = torch.load(fixture.path_of(3, mode, bits), weights_only=True), fixture.FixtureRun(mode, "auto", bits)
    run.step.load_state_dict(saved["step"])
    run.model.load_state_dict(saved["model"] if loads_model else {}, strict=False)
    assert run.train(fixture.SAVED_AFTER, fixture.SAVED_AFTER + 1)[0].updated
    assert ("checkpoint: 0.weight, 0.bias." in caplog.text) is not loads_model


def test_version_3_keeps_its_salt(engine):
    run, saved = loaded(3, "bf16-master", engine, (24, 8), (24, 8))
    run.train(fixture.SAVED_AFTER, 3 * fixture.WINDOWS)
    assert run.step.state_dict()["run"][1]["salt"] == saved["step"]["run"][1]["salt"] > 0


@pytest.mark.parametrize("saved_again", [False, True])
def test_version_2_goes_on_with_the_noise_that_it_had(saved_again, engine):
    """The fixture also has the weights that the run which saved it went on to."""
    saved = torch.load(fixture.FOLDER / "v2/sgd-16-16.pt", weights_only=True)
    run, state = None, saved["step"]
    for _ in range(1 + saved_again):
        run = Run([torch.zeros(150)], (16, 16), SGD, engine=engine)
        run.model.load_state_dict(saved["model"])
        run.step.load_state_dict(state)
        state = run.step.state_dict()
    for _ in range(3):
        run.feed(1.0)
    assert_same(run.parameters[0].detach().cpu(), saved["three updates later"]["0"])


def assert_amsgrad_goes_on_in_fp32(p, optimizer, step, bits):
    """From the fixture's state, which had both second moments in `bits`."""
    state = torch.load(fixture.FOLDER / f"v2/amsgrad-32-{bits}.pt", weights_only=True)["optimizer"][0]
    assert step(gradient(p, 0.125)).updated
    average = 0.999 * state["exp_avg_sq"].double() + 0.001 * 0.125**2
    expected = {"exp_avg_sq": average, "max_exp_avg_sq": average.maximum(state["max_exp_avg_sq"].double())}
    found = {key: value.cpu() for key, value in optimizer.state[p].items() if "exp_avg_sq" in key}
    torch.testing.assert_close(found, {key: value.float() for key, value in expected.items()}, rtol=1e-6, atol=0)


@pytest.mark.parametrize("bits", [16, 8])
def test_version_2_opens_with_amsgrads_second_moments_in_few_bits(bits, engine):
    saved = torch.load(fixture.FOLDER / f"v2/amsgrad-32-{bits}.pt", weights_only=True)
    run = Run([torch.zeros(150)], (32, bits), partial(Adam, amsgrad=True), engine=engine)
    run.model.load_state_dict(saved["model"])
    run.step.load_state_dict(saved["step"])
    assert_same(run.everything()[2], [saved["optimizer"][0]])
    assert_amsgrad_goes_on_in_fp32(run.parameters[0], run.optimizer, run.step, bits)


@pytest.mark.cpu_only
def test_a_step_that_was_pickled_without_a_salt_trains_and_saves_one():
    """It is the step that saved v2/amsgrad-32-8.pt, so its optimizer holds all moments as codes."""
    model, optimizer, step = torch.load(fixture.FOLDER / "step-amsgrad-32-8.pt", weights_only=False)
    assert "max_exp_avg_sq_codes" in optimizer.state[model[0]]
    assert_amsgrad_goes_on_in_fp32(model[0], optimizer, step, 8)
    state = step.state_dict()
    assert state["version"] == 3 and state["run"][1]["salt"] > 0
