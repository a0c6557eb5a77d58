"""The code of docs/accelerate.md."""

import pytest
import torch

pytest.importorskip("accelerate")

from safetensors.torch import load_file

from tests.integrations.manual import run_section
from tests.support import assert_same

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.mark.parametrize("title", ["Accelerate", "Fabric"])
def test_it_trains_saves_and_exports(title, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    names = run_section("accelerate.md", title)
    step = names["step"]
    assert step.updates == 3 and step.engine != "torch" and caplog.messages == []
    masters = dict(step.named_parameters())
    assert not torch.equal(masters["0.weight"], masters["0.weight"].bfloat16().float())
    if title == "Accelerate":
        assert_same([load_file("export/model.safetensors"), names["weights"]], [masters, masters])
    else:
        assert_same(torch.load("fp32.pt"), masters)
