"""The short run's sample of the tests on real ranks must find each planted bug."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.distributed.planted_bugs import BUGS

pytestmark = [pytest.mark.long, pytest.mark.cpu_only]


@pytest.mark.parametrize("name", BUGS)
def test_the_short_run_finds(name):
    here = Path(__file__).parent
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", str(here / BUGS[name][1])]
    environment = os.environ | {"PLANTED_BUG": name}
    done = subprocess.run(command, cwd=here.parents[1], env=environment, capture_output=True, text=True, timeout=900)
    # A comparison must have failed, not the planted code or an assertion inside the package.
    before, found, _ = done.stdout.partition("AssertionError")
    assert done.returncode == 1 and found, done.stdout
    assert not any("/ampstep/" in file for file in re.findall(r'File "([^"]+)"', before)[-1:]), done.stdout
