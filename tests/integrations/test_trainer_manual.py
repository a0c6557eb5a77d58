"""The code of docs/trainer.md."""

import pytest

pytest.importorskip("transformers")

from tests.integrations.manual import run_section
from tests.integrations.trainer_runs import gpt2, rows

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::UserWarning")]


def test_the_first_example_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step = run_section("trainer.md", language_model=gpt2(), dataset=rows())["step"]
    assert step.updates > 0 and step.updates + step.skips == 3 and step.engine != "torch"
