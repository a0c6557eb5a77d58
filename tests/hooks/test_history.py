import math

import pytest
import torch
from torch.optim import SGD

from ampstep import History, OptimizerStep
from tests.support import assert_same, gradient, make_step, parameter, poisoned, through_a_file


def test_it_records_each_window_with_the_rate_that_it_used(engine):
    p, history = parameter([1.0]), History()
    optimizer = SGD([p], lr=1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = make_step(optimizer, mode="fp16", engine=engine, scheduler=schedule, hooks=[history])
    step(gradient(p, 3))
    step(poisoned(gradient(p, 1), p))
    step(gradient(p, 4))
    rows = [[1, 1, 0, 3, 3, 16, 1], [2, 0, 1, math.nan, math.nan, 16, 0.5], [3, 1, 0, -8, 4, 8, 0.5]]
    assert_same(history.state_dict()["points"], rows)


def run(windows, max_points, resume_at=None):
    p, history = parameter([1.0]), History(max_points)
    step = OptimizerStep(SGD([p], lr=0), hooks=[history])
    for index in range(windows):
        if index == resume_at:
            state, history = through_a_file(step.state_dict()), History(max_points)
            step = OptimizerStep(SGD([p], lr=0), hooks=[history])
            step.load_state_dict(state)
        step(gradient(p, math.nan if index % 10 == 9 else 1000 if index == 123 else 1))
        assert len(history.points) <= max_points
    return history


@pytest.mark.parametrize("max_points", [2, 7, 16])
def test_a_long_run_fits_and_keeps_its_totals_and_its_spike(max_points):
    points = run(500, max_points).points
    assert (sum(p.updates for p in points), sum(p.skips for p in points), points[-1].window) == (450, 50, 500)
    assert sum(p.loss * p.updates for p in points if p.updates) == pytest.approx(449 + 1000)
    assert max(p.grad_norm for p in points if p.updates) == 1000 and len(points) >= max_points // 2


def test_it_resumes():
    assert_same(run(50, 8, resume_at=21).state_dict(), run(50, 8).state_dict())


@pytest.mark.parametrize("windows", [0, 30])
def test_plot(tmp_path, windows):
    pytest.importorskip("matplotlib")
    figure = run(windows, 100).plot(tmp_path / "run.png")
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    assert list(figure.axes[0].lines[0].get_ydata()) == [1] * (windows - windows // 10)
