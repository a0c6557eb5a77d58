"""Every release loads the committed checkpoints of every format version, and goes on from them."""

import math
import statistics

import pytest
import torch

from ampstep.checkpoint import VERSION
from tests.checkpoint import fixture_run as fixture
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


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_committed_checkpoint_continues(version, mode, engine):
    saved = torch.load(fixture.FOLDER / f"v{version}" / f"{mode}.pt", weights_only=True)
    run = fixture.FixtureRun(mode, engine)
    run.model.load_state_dict(saved["model"])
    run.step.load_state_dict(saved["step"])
    step, scaled = run.step, mode.startswith("fp16")
    assert (saved["step"]["version"], step.updates, step.skips, step.pending, step.pending_weight) == (
        version,
        3,
        1,
        2,
        3,
    )
    results = [result for result in run.train(fixture.SAVED_AFTER, 3 * fixture.WINDOWS) if result]
    parameters, averages, norms = whole_run_in_float64()
    assert [result.clipped for result in results] == [True, False, False]
    assert [result.loss_scale for result in results] == ([32, 64, 64] if scaled else [1, 1, 1])
    assert [result.grad_norm for result in results] == pytest.approx(norms[3:], rel=1e-5)
    # Masters that were rebuilt from fp16 would be off by about 1e-4.
    close = {"rtol": 0, "atol": 1e-6, "check_dtype": False}
    torch.testing.assert_close(weights(step), parameters, **close)
    torch.testing.assert_close(list(run.ema.state_dict()["parameters"].values()), averages, **close)
