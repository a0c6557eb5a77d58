"""The code of docs/frameworks.md, a section at a time."""

import pytest
from torch.utils.data import DataLoader

from tests.test_docs import FRAMEWORKS, run_blocks, script_names, text_of

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::UserWarning")]

PACKAGES = {
    "Hugging Face Trainer": "transformers",
    "Lightning": "lightning",
    "Accelerate": "accelerate",
    "Fabric": "lightning",
}


@pytest.mark.parametrize("title", PACKAGES)
def test_a_section_trains(title, tmp_path, monkeypatch):
    pytest.importorskip(PACKAGES[title])
    monkeypatch.chdir(tmp_path)
    names = script_names("cpu")
    names["loader"] = DataLoader(names["loader"], batch_size=None)
    if PACKAGES[title] == "transformers":
        from tests.integrations.trainer_runs import gpt2, rows

        names |= {"language_model": gpt2(), "dataset": rows()}
    section = text_of(FRAMEWORKS).split(f"\n## {title}\n")[1].split("\n## ")[0]
    run_blocks(section, FRAMEWORKS, names)
    step = names["step"]
    assert step.updates > 0 and step.updates + step.skips == 3 and step.engine != "torch"
