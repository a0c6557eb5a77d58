"""The code of docs/lightning.md."""

import pytest

pytest.importorskip("lightning")

from tests.integrations.manual import run_section

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::UserWarning")]


def test_the_first_example_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step = run_section("lightning.md")["step"]
    assert step.updates > 0 and step.updates + step.skips == 3 and step.engine != "torch"
