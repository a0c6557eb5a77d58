import math
import re

import pytest
import torch
from torch import nn
from torch.optim import SGD

from ampstep import AmpStepError, OptimizerStep
from tests.support import assert_same, gradient, make_step, mlp, mlp_loss, parameter, poisoned, weights


def diagnosed(gradients, scale):
    model = nn.ParameterDict({name: parameter([0.0] * 4, "fp16-master") for name in ("a", "b")})
    step = OptimizerStep(SGD(model.parameters()), model, loss_scale=scale)
    return step.diagnose([gradient(model[name], g) for name, g in gradients.items()])


def test_shares_count_values_that_vanished_but_not_true_zeros():
    report = diagnosed({"a": [1, 2.0**-20, 2.0**-30, 0], "b": [16384, 3, 0, 0]}, scale=2.0)
    a, b = report.parameters
    assert (a.name, a.underflow, a.near_overflow, a.grad_norm) == ("a", 2 / 3, 0, pytest.approx(1))
    assert (b.underflow, b.near_overflow, b.grad_norm) == (0, 0.5, pytest.approx(math.hypot(16384, 3)))
    assert "66.7%" in str(report) and str(report).endswith(report.advice[-1])


@pytest.mark.parametrize(
    ("gradients", "scale", "advice"),
    [
        ({"a": 1, "b": 1}, 8.0, "Nothing looks wrong"),
        ({"a": 2.0**-30, "b": 1}, 1.0, "underflow in a: raise the scale, to as much as 8192"),
        ({"a": 2.0**-30, "b": 10000}, 1.0, "use bf16"),
        ({"a": 1, "b": 100}, 1024.0, "overflow in b: lower the scale"),
        ({"a": 1, "b": 1e6}, 1.0, "not finite in b.*Use bf16"),
        ({"a": 1, "b": 20}, 1024.0, "near overflow in b"),
        ({"a": 1}, 8.0, "No gradient reaches b"),
        ({"a": 1, "b": 0}, 8.0, "all zeros in b"),
        ({"a": 1, "b": math.nan}, 8.0, "loss is not finite"),
    ],
)
def test_advice(gradients, scale, advice):
    (given,) = diagnosed(gradients, scale).advice
    assert re.search(advice, given)


def test_without_fp16_there_is_no_advice_about_its_range():
    a, b = parameter([0.0]), parameter([0.0])
    step = OptimizerStep(SGD([a, b]))
    assert step.diagnose(gradient(a, 1e-12) + gradient(b, 1e12)).advice == ("Nothing looks wrong.",)
    assert "detect_anomaly" in step.diagnose(poisoned(gradient(a, 1), b)).advice[0]


def test_it_leaves_the_run_and_the_graph_as_they_were(mode, engine):
    outcomes = []
    for looks in (False, True):
        model = mlp(mode)
        step = make_step(SGD(model.parameters(), lr=0.1), model, mode=mode, engine=engine, accumulation_steps=3)
        for index in range(6):
            loss = mlp_loss(step, model, index)
            if looks:
                assert len(step.diagnose(loss).parameters) == 6
            step(loss)
        outcomes.append(weights(step))
    assert_same(*outcomes)


def test_without_a_loss_it_looks_at_the_open_window(mode):
    p = parameter([0.0], mode)
    step = make_step(SGD([p]), mode=mode, accumulation_steps=None)
    with pytest.raises(AmpStepError, match="diagnose\\(loss\\)"):
        step.diagnose()
    step(gradient(p, 4), weight=1)
    step(gradient(p, 0), weight=3)
    assert step.diagnose().parameters[0].grad_norm == pytest.approx(1)
    torch.testing.assert_close(step.gradient(p), torch.ones(1))
    step.discard()
