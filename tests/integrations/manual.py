"""Runs the code of a framework's page of the manual."""

from torch.utils.data import DataLoader

from tests.test_docs import ROOT, run_blocks, script_names, text_of


def run_section(page, title=None, **given):
    """Runs the blocks under the heading `title`, or those before the first heading. Returns the names that they set."""
    path = ROOT / "docs" / page
    names = script_names("cpu")
    names |= {"loader": DataLoader(names["loader"], batch_size=None), **given}
    text = text_of(path) if title is None else text_of(path).split(f"\n## {title}\n")[1]
    run_blocks(text.split("\n## ")[0], path, names)
    return names
