"""Every release loads the committed checkpoints of every format version, and goes on from them."""

import math
import statistics

import pytest
import torch

from tests.checkpoint import fixture_run as fixture
from tests.compact.support import FORMATS, STEP
from tests.support import weights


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


def loaded(mode, engine, saved_with, loaded_with):
    saved = torch.load(fixture.path_of(mode, saved_with), weights_only=True)
    run = fixture.FixtureRun(mode, engine, loaded_with)
    run.model.load_state_dict(saved["model"])
    run.step.load_state_dict(saved["step"])
    step, version = run.step, 1 if saved_with is None else 2
    found = saved["step"]["version"], step.updates, step.skips, step.pending, step.pending_weight
    assert found == (version, 3, 1, 2, 3)
    return run, saved


def assert_ends_near_float64(run, *storages):
    run.train(fixture.SAVED_AFTER, 3 * fixture.WINDOWS)
    # Six updates of at most 0.01, to weights of at most 1.
    errors = [1e-6 + 3 * STEP[bits[0]] + 0.01 * STEP[bits[1]] for bits in storages if bits is not None]
    with run.step.fp32_weights():
        close = {"rtol": 0, "atol": max(errors), "check_dtype": False}
        torch.testing.assert_close(list(run.model.parameters()), whole_run_in_float64()[0], **close)


@pytest.mark.parametrize(("mode", "bits"), fixture.COMPACT, ids=str)
@pytest.mark.parametrize("stays_compact", [True, False])
def test_version_2_opens_whole_and_continues(mode, bits, stays_compact, engine):
    run, saved = loaded(mode, engine, bits, bits if stays_compact else None)
    exact = {"rtol": 0, "atol": 0, "check_device": False}
    torch.testing.assert_close(run.optimizer.state_dict()["state"], saved["optimizer"], **exact)
    with run.step.fp32_weights():
        torch.testing.assert_close(run.model.state_dict(), saved["masters"], **exact)
    assert_ends_near_float64(run, bits)


@pytest.mark.parametrize("bits", FORMATS, ids=str)
def test_version_1_continues_in_any_storage(mode, bits, engine):
    assert_ends_near_float64(loaded(mode, engine, None, bits)[0], bits)


def test_version_1_continues(mode, engine):
    run, _ = loaded(mode, engine, None, None)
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
