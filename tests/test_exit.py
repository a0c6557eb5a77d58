"""A script may end while something still holds its step."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.cpu_only

# Python clears modules in turn, so each holder frees its step with other modules gone.
SCRIPT = """
import logging, os, sys, warnings, torch, ampstep

def open_step():
    weight = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    step = ampstep.OptimizerStep(torch.optim.SGD([weight], lr=1), accumulation_steps=2, engine="torch")
    step(weight.sum())
    return step

step = open_step()
torch.kept, logging.kept, os.kept, warnings.kept = (open_step() for _ in range(4))
"""


def test_it_exits_without_a_traceback_and_still_warns_of_an_open_window():
    done = subprocess.run([sys.executable, "-c", SCRIPT], check=True, capture_output=True, text=True)
    lines = done.stderr.splitlines()
    assert lines and all("window still open" in line for line in lines), done.stderr
