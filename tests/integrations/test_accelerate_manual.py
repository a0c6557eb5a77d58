"""The code of docs/accelerate.md."""

import pytest

pytest.importorskip("accelerate")

from tests.integrations.manual import run_section

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.mark.parametrize("title", ["Accelerate", "Fabric"])
def test_the_first_example_trains(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step = run_section("accelerate.md", title)["step"]
    assert step.updates > 0 and step.updates + step.skips == 3 and step.engine != "torch"
