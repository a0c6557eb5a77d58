"""Steps that commits 28efe75 and 25cd89e pickled whole, with their models, go on training in every later release."""

import io
import pickle
import zipfile

import pytest
import torch

from ampstep import BackwardError, NonFiniteError, cast_model
from tests.checkpoint import fixture_run as fixture
from tests.checkpoint.test_fixtures import assert_ends_near_float64
from tests.support import assert_same, gradient, poisoned, through_a_file, weights

pytestmark = [pytest.mark.cpu_only, pytest.mark.every_case]
each_commit = pytest.mark.parametrize("commit", ["28efe75", "25cd89e"])


def unpickled(part, case=(), commit="25cd89e"):
    if commit == "28efe75":
        found = torch.load(fixture.FOLDER / "steps-28efe75.pt", weights_only=False)[part]
        return found[case] if case else found
    with zipfile.ZipFile(fixture.FOLDER / "steps-25cd89e.zip") as files:
        data = files.read(", ".join(map(str, (part, *case))))
    return pickle.loads(data) if part == "plain pickle" else torch.load(io.BytesIO(data), weights_only=False)


@each_commit
@pytest.mark.parametrize(
    ("mode", "bits"),
    [
        *((mode, None) for mode in ("fp32", "fp16", "bf16-master", "fp16-master")),
        *(("bf16-master", bits) for bits in ((32, 32), (24, 8))),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_pickled_again", [False, True])
def test_one_that_was_pickled_in_mid_window(commit, mode, bits, is_pickled_again):
    run = unpickled("in mid-window", (mode, bits), commit)
    run = through_a_file(run, weights_only=False) if is_pickled_again else run
    assert (run.step.precision, run.step.updates, run.step.skips, run.step.pending) == (mode, 3, 1, 2)
    run.step.load_state_dict(run.step.state_dict())
    assert_ends_near_float64(run, bits or (32, 32))


WAITING = [
    (1, None, "bf16-master", None),
    (1, None, "fp32", None),
    (1, None, "bf16-master", (32, 32)),
    (2, (32, 32), "bf16-master", None),
    (2, (32, 32), "bf16-master", (32, 32)),
]


@pytest.mark.parametrize(
    ("commit", "case"),
    [
        *((commit, case) for commit in ("28efe75", "25cd89e") for case in WAITING),
        *(("25cd89e", (3, None, "bf16-master", bits)) for bits in (None, (32, 32))),
    ],
    ids=str,
)
def test_one_that_had_loaded_a_checkpoint_and_was_waiting_for_its_model(commit, case):
    run, (version, saved_with, _, _) = unpickled("before the model is loaded", case, commit), case
    saved = torch.load(fixture.path_of(version, "bf16-master", saved_with), weights_only=True)
    weights(run.step)
    run.model.load_state_dict(saved["model"])
    with run.step.fp32_weights():
        assert_same(run.model[0].weight.detach(), saved.get("masters", saved["step"]["masters"])["0.weight"])
    assert_ends_near_float64(run, (32, 32))


@each_commit
def test_two_on_one_piece_of_memory_still_share_its_master(commit):
    """Each of three gradients of 1 has moved the weight by 2**-14."""
    (a, b), steps = unpickled("shared", commit=commit)
    steps[1](gradient(a, 1))
    steps[0](gradient(a, 1) + gradient(b, 2))
    assert [master.item() for master in weights(steps[0])] == [1 - 7 * 2**-14] * 2


def test_one_that_sums_a_large_gradient_during_the_backward_pass():
    weight, step = unpickled("large", commit="28efe75")
    for value in (1, 2, 3):
        step(gradient(weight, value))
    assert weight.unique().tolist() == [-2]


def test_one_with_an_open_8_bit_window():
    """Its first gradient was 127² / 2¹⁴ in bf16, which is 0.984375. The rate is 1."""
    weight, step = unpickled("8-bit window")
    assert step(gradient(weight, 3)).updated
    assert weight.float().mean().item() == pytest.approx(-(0.984375 + 3) / 2, rel=2e-3)


@pytest.mark.parametrize("part", ["model with its step", "EMA first"])
def test_a_model_that_refers_to_its_step(part):
    """Three updates have each taken 2**-14 from 1, and the EMA's decay is 0.5."""
    saved = unpickled(part)
    model, ema = saved["model"], saved["ema"]
    assert ema.state_dict()["parameters"]["0"].item() == 1 - 2.25 * 2**-14
    model.step(gradient(model[0], 1))
    assert weights(model.step)[0].item() == 1 - 4 * 2**-14
    assert ema.state_dict()["parameters"]["0"].item() == 1 - 3.125 * 2**-14


@pytest.mark.parametrize("part", ["EMA without its step", "EMA of a deleted step"])
def test_an_ema_without_a_step_still_gives_the_model_its_average(part):
    """Two updates have taken the weight from 1 to 0 and to -1."""
    saved = unpickled(part)
    with saved["ema"].applied():
        assert saved["model"][0].item() == -0.5
    assert saved["model"][0].item() == -1


def test_one_with_every_ready_made_hook_and_most_options():
    """Every micro-batch has the gradients [1, 4] and [1], and adds 1 to the buffer. Three have run, in windows of 2.

    The clip is at 2, and the decay of 0.5 spares both parameters. The first optimizer's rate halves from 0.25.
    """
    saved = unpickled("options")
    model, step, (_, history, *_) = saved["model"], saved["step"], saved["hooks"]

    def loss():
        model.statistic += 1
        return gradient(model[0], [1, 4]) + gradient(model[1], 1)

    assert (step.engine, step.loss_scale, step.accumulation_steps, step.pending) == ("torch", 8, 2, 1)
    with pytest.raises(BackwardError):
        gradient(model[1], 1).backward()
        step(gradient(model[1], 1))
    twin = through_a_file(saved, weights_only=False)
    assert step(loss()).updated
    assert [each.tolist() for each in weights(step)] == [[0.625, 0.25], [0.5]]
    assert [point.lr for point in history.points] == [0.25, 0.125]

    model, step = twin["model"], twin["step"]
    assert step(poisoned(loss(), model[0])).reason == "overflow"
    assert (model.statistic.item(), twin["scaler"].get_scale()) == (2, 4)
    step(loss())
    with pytest.raises(NonFiniteError):
        step(loss() * torch.nan)


@pytest.mark.parametrize(("name", "scale"), [("max_grad_norm", 4), ("per group", 8), ("function", 1)])
def test_the_clippers_and_loss_scales(name, scale):
    weight, step = unpickled("clip", (name,))
    step(gradient(weight, 3))
    assert (weight.item(), step.loss_scale) == (pytest.approx(-0.5), scale)


def test_one_that_re_evaluates():
    weight, step = unpickled("re-evaluating")
    with pytest.raises(TypeError, match="closure"):
        step((weight - 3).square().sum())
    step(lambda: (weight - 3).square().sum())
    assert weight.item() == pytest.approx(3)


def test_a_hogwild_worker():
    shared, own, step = unpickled("Hogwild")
    step(gradient(own[0], 2))
    assert shared[0].item() == own[0].item() == -3


def test_one_that_has_not_begun_still_follows_a_cast():
    model, step = unpickled("not begun")
    assert step.precision == "fp32"
    step(gradient(cast_model(model, torch.bfloat16)[0], 1))
    assert (step.precision, weights(step)[0].item()) == ("bf16-master", 1 - 2**-14)


@pytest.mark.parametrize("part", ["plain pickle", "Accelerate", "Trainer", "Lightning"])
def test_those_of_plain_pickle_and_of_the_integrations(part):
    """One update has taken 2**-14 from 1."""
    if part in ("Accelerate", "Lightning"):
        pytest.importorskip(part.lower())
    model, step = unpickled(part)
    step(gradient(weight := model if part == "plain pickle" else model[0], 1))
    with step.fp32_weights():
        assert weight.item() == 1 - 2 * 2**-14
