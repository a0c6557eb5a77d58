"""A test must not see what an earlier one has left for the cycle collector, which runs when it likes."""

import pytest

from tests.engines.processes import python

TWO_TESTS = """
import gc
import torch
from ampstep import OptimizerStep

def test_leaves_a_step_with_an_open_window_in_a_cycle():
    p = torch.zeros(1, requires_grad=True)
    step = OptimizerStep(torch.optim.SGD([p]), accumulation_steps=2, engine="torch")
    step(p.sum())
    step.itself = step
    assert step.pending == 1

def test_hears_nothing_of_it(caplog):
    gc.collect()
    assert caplog.messages == []
"""


@pytest.mark.cpu_only
@pytest.mark.full
def test_the_warning_of_a_dropped_step_does_not_reach_the_next_test(tmp_path):
    (file := tmp_path / "test_two.py").write_text(TWO_TESTS)
    assert "2 passed" in python("-m", "pytest", "-q", "-p", "conftest", "-p", "tests.conftest", str(file))
