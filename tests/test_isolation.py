"""A test must not see what an earlier one has left for the cycle collector, which runs when it likes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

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
    (tmp_path / "test_two.py").write_text(TWO_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "conftest", "-p", "tests.conftest", "test_two.py"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
    assert "2 passed" in done.stdout, done.stdout + done.stderr
