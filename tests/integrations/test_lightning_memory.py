"""Under `Compact`, a run that fits can save and resume: neither takes more than 2 bytes per parameter on top."""

import gc
import tracemalloc

import pytest
import torch

lightning = pytest.importorskip("lightning")

from ampstep.engines.torch import batched
from ampstep.engines.torch_fused import blocks
from ampstep.integrations.lightning import AmpStepPrecision, StreamingCheckpointIO
from ampstep.storage import packs
from tests.integrations.lightning_jobs import Slope, trainer_for
from tests.memory import Alive

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore::UserWarning")]

TENSORS, SIZE = 32, 2**14


class Wide(Slope):
    def __init__(self):
        super().__init__(optimizer=torch.optim.AdamW)
        self.wide = torch.nn.ParameterList(torch.full((SIZE,), 1.003) for _ in range(TENSORS))


def test_the_peaks(device, tmp_path, monkeypatch):
    monkeypatch.setattr(packs, "CAPACITY", {"cpu": 4096, "other": 4096})
    monkeypatch.setattr(batched, "STRETCH", {"cpu": 4096, "other": 4096})
    monkeypatch.setattr(blocks, "CAPACITY", {"cpu": 4096, "cuda": 4096})
    kind, path, peaks = torch.device(device).type, tmp_path / "run.ckpt", {}

    class Measuring(lightning.Callback):
        def on_train_start(self, trainer, module):
            peaks["resume" if trainer.ckpt_path else "start"] = alive.per_parameter()

        def on_train_end(self, trainer, module):
            if not trainer.ckpt_path:
                peaks["train"] = alive.per_parameter()
                trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
                peaks["weights only"] = alive.per_parameter()
                tracemalloc.start()  # It sees a buffer of the file's bytes, which is no tensor.
                trainer.save_checkpoint(path)
                buffered = tracemalloc.get_traced_memory()[1] / alive.parameters
                tracemalloc.stop()
                peaks["save"] = alive.per_parameter() + buffered * (kind == "cpu")

    for ckpt_path in (None, path):
        # Only on a CPU does the file that is being read compete with the run for memory.
        io = [StreamingCheckpointIO()] if ckpt_path and kind == "cpu" else []
        options = {
            "accelerator": kind,
            "callbacks": Measuring(),
            "max_epochs": 2 if ckpt_path else 1,
            "limit_val_batches": 0,
        }
        gc.collect()
        with Alive(TENSORS * SIZE, kind, counts_files=False) as alive, torch.device("cpu"):
            plugin = AmpStepPrecision("bf16-master", storage="24/8", engine="torch")
            trainer_for([plugin, *io], **options).fit(Wide(), ckpt_path=ckpt_path)
    assert 7 <= peaks["train"] < 8
    assert len(peaks) == 5 and max(peaks.values()) <= peaks["train"] + 2, peaks
    assert path.stat().st_size / alive.parameters == pytest.approx(7, abs=0.15)
