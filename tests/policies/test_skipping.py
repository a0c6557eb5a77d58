"""What a skip tells the user."""

import math
import pickle

import pytest
from torch.optim import SGD

from ampstep import Hook, LossScale, NonFiniteError, OptimizerStep, StalledError
from tests.support import gradient, make_step, mlp, mlp_loss, parameter, poisoned


def two_bad_gradients(step, model):
    return poisoned(poisoned(mlp_loss(step, model, 0), model[0].weight), model[3].bias, math.nan)


def test_result_warning_and_errors_name_the_parameters(mode, engine, caplog):
    model, names = mlp(mode), ("0.weight", "3.bias")
    options = {"mode": mode, "engine": engine, "loss_scale": 4.0}
    step = make_step(SGD(model.parameters()), model, max_consecutive_skips=2, **options)
    assert step(two_bad_gradients(step, model)).nonfinite_parameters == names
    with pytest.raises(StalledError, match="2 windows in a row.*0.weight, 3.bias") as stalled:
        step(two_bad_gradients(step, model))
    assert [(r.name, r.levelname) for r in caplog.records] == [("ampstep", "WARNING")]
    assert "0.weight, 3.bias" in caplog.text

    step = make_step(SGD(model.parameters()), model, on_nonfinite="raise", **options)
    with pytest.raises(NonFiniteError, match="0.weight, 3.bias") as raised:
        step(two_bad_gradients(step, model))
    assert stalled.value.parameters == pickle.loads(pickle.dumps(raised.value)).parameters == names
    assert step(mlp_loss(step, model, 0)).updated


def test_an_overflow_is_routine_until_the_scale_can_go_no_lower(caplog):
    p = parameter([0.0])
    step = OptimizerStep(SGD([p]), precision="fp16", loss_scale=LossScale(4.0), on_nonfinite="raise")
    assert [step(poisoned(gradient(p, 1), p)).reason for _ in range(2)] == ["overflow"] * 2 and not caplog.records
    with pytest.raises(NonFiniteError, match="cannot go lower"):
        step(poisoned(gradient(p, 1), p))


def test_a_nan_loss_raises_under_a_dynamic_scale_after_the_hooks_have_seen_it():
    reasons = []

    class Recorder(Hook):
        def on_skip(self, step, result):
            reasons.append(result.reason)

    p = parameter([0.0])
    step = OptimizerStep(SGD([p]), precision="fp16", on_nonfinite="raise", hooks=[Recorder()])
    assert step(gradient(p, 1), weight=0).skipped
    with pytest.raises(NonFiniteError, match="loss is nan"):
        step(gradient(p, math.nan))
    assert reasons == ["zero_weight", "nonfinite_loss"] and step.loss_scale == 65536


def test_each_kind_of_skip_is_logged_once(caplog):
    p = parameter([0.0])
    step = OptimizerStep(SGD([p]))
    for _ in range(3):
        step(gradient(p, math.nan))
        step(poisoned(gradient(p, 1), p))
    assert (
        len(caplog.records) == 2 and "nonfinite_loss" in caplog.messages[0] and "nonfinite_grad" in caplog.messages[1]
    )


def test_an_update_ends_a_run_of_skips():
    p = parameter([0.0])
    step = OptimizerStep(SGD([p]), max_consecutive_skips=3)
    for g in (math.nan, math.nan, 1, math.nan, math.nan):
        step(gradient(p, g))
    with pytest.raises(StalledError):
        step(gradient(p, math.nan))
    assert (step.updates, step.skips) == (1, 5)
