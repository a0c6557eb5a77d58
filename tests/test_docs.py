"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import ampstep

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def text_of(page):
    return page.read_text(encoding="utf-8")


FRAMEWORKS = ("trainer", "lightning", "accelerate")  # tests/integrations runs their code.
PAGES_WITH_CODE = [page for page in PAGES if BLOCK.search(text_of(page)) and page.stem not in FRAMEWORKS]


def make_model():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))


def script_names(device):
    """Those that a training script has."""
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters())
    names = {"torch": torch, "nn": nn, "device": device, "make_model": make_model, "loss_fn": nn.functional.mse_loss}
    names |= {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 100)}
    return names | {"loader": [(x, x[:, :1]) for x in torch.randn(12, 16, 8)]}


def run_blocks(text, page, names):
    for block in BLOCK.finditer(text):
        # Blank lines in front make tracebacks point at the page's own lines.
        line = text_of(page).count("\n", 0, text_of(page).index(text) + block.start(1))
        exec(compile("\n" * line + block[1], str(page), "exec"), names)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch, device):
    """A page's blocks run from top to bottom."""
    for extra in ("matplotlib", "tensorboard"):
        if extra in text_of(page).lower() or (extra == "matplotlib" and ".plot(" in text_of(page)):
            pytest.importorskip(extra)
    if "optim.Muon(" in text_of(page) and not hasattr(torch.optim, "Muon"):
        pytest.skip("needs torch 2.9")
    monkeypatch.chdir(tmp_path)
    names = script_names(device)
    run_blocks(text_of(page), page, names)
    assert any(isinstance(value, ampstep.OptimizerStep | ampstep.optim.AdamW) for value in names.values())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page_and_the_reference_every_name():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text_of(PAGES[0])] == []
    assert [name for name in ampstep.__all__ if f"`{name}" not in text_of(ROOT / "docs" / "api.md")] == []
