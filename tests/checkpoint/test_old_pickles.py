"""Steps that commit 28efe75 pickled whole, with their models, go on training in every later release."""

import pytest
import torch

from tests.checkpoint import fixture_run as fixture
from tests.checkpoint.test_fixtures import assert_ends_near_float64
from tests.support import assert_same, gradient, weights

pytestmark = pytest.mark.cpu_only


def unpickled(part):
    return torch.load(fixture.FOLDER / "steps-28efe75.pt", weights_only=False)[part]


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("mode", "bits"),
    [
        *((mode, None) for mode in ("fp32", "fp16", "bf16-master", "fp16-master")),
        *(("bf16-master", bits) for bits in ((32, 32), (24, 8))),
    ],
    ids=str,
)
def test_one_that_was_pickled_in_mid_window(mode, bits):
    run = unpickled("in mid-window")[mode, bits]
    assert (run.step.precision, run.step.updates, run.step.skips, run.step.pending) == (mode, 3, 1, 2)
    run.step.load_state_dict(run.step.state_dict())
    assert_ends_near_float64(run, bits or (32, 32))


@pytest.mark.every_case
@pytest.mark.parametrize(
    "case",
    [
        (1, None, "bf16-master", None),
        (1, None, "fp32", None),
        (1, None, "bf16-master", (32, 32)),
        (2, (32, 32), "bf16-master", None),
        (2, (32, 32), "bf16-master", (32, 32)),
    ],
    ids=str,
)
def test_one_that_had_loaded_a_checkpoint_and_was_waiting_for_its_model(case):
    run, (version, saved_with, _, _) = unpickled("before the model is loaded")[case], case
    saved = torch.load(fixture.path_of(version, "bf16-master", saved_with), weights_only=True)
    weights(run.step)
    run.model.load_state_dict(saved["model"])
    with run.step.fp32_weights():
        assert_same(run.model[0].weight.detach(), saved.get("masters", saved["step"]["masters"])["0.weight"])
    assert_ends_near_float64(run, (32, 32))


def test_two_on_one_piece_of_memory_still_share_its_master():
    """Each of three gradients of 1 has moved the weight by 2**-14."""
    (a, b), steps = unpickled("shared")
    steps[1](gradient(a, 1))
    steps[0](gradient(a, 1) + gradient(b, 2))
    assert [master.item() for master in weights(steps[0])] == [1 - 7 * 2**-14] * 2


def test_one_that_sums_a_large_gradient_during_the_backward_pass():
    weight, step = unpickled("large")
    for value in (1, 2, 3):
        step(gradient(weight, value))
    assert weight.unique().tolist() == [-2]
