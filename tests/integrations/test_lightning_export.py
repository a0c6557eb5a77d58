"""`fp32_state_dict` on the checkpoint that Lightning writes."""

import pytest
import torch

pytest.importorskip("lightning")

from ampstep import Compact, fp32_state_dict
from ampstep.integrations.lightning import AmpStepPrecision
from tests.integrations.lightning_runs import fit
from tests.support import assert_same

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("storage", [None, Compact(24, 8)], ids=["default", "24-8"])
def test_it_takes_the_plugins_state_or_the_whole_checkpoint(storage, tmp_path):
    plugin = AmpStepPrecision("bf16-master", storage=storage)
    trainer = fit(plugin, max_epochs=1)
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    saved = torch.load(tmp_path / "run.ckpt", weights_only=True)
    with plugin.step.fp32_weights():
        for state in (saved["AmpStepPrecision"], saved):
            assert_same(fp32_state_dict(saved["state_dict"], state), trainer.lightning_module.state_dict())
