"""The code of docs/distributed.md, which needs several ranks."""

import contextlib
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ampstep
from tests.distributed.support import as_lists, batch, net, whole_weights

PAGE = Path(__file__).parents[2] / "docs" / "distributed.md"


@pytest.mark.ranks(2)
def test_every_block_runs_and_trains(tmp_path):
    loader = [(x := batch(index, dist.get_rank()), x[:, :1]) for index in range(10)]
    names = {"torch": torch, "ampstep": ampstep, "make_model": net, "loader": loader}
    names["loss_fn"] = lambda output, y: (output.float() - y).square().mean() / 16
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    assert len(blocks) == 4
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(dist, "init_process_group"))  # The pool has done that.
        stack.callback(os.chdir, os.getcwd())
        os.chdir(tmp_path)
        for block in blocks:
            exec(block, names)
            assert names["step"].updates == 3
    assert names["step"].precision == "fp16"
    return as_lists(whole_weights(names["step"]))
