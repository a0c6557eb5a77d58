"""What is left on each rank's GPU after Lightning's `fit`."""

import gc
import importlib.util

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from ampstep import EMA, Compact
from tests.integrations.support import fresh_frameworks
from tests.support import assert_same

pytestmark = [
    pytest.mark.full,
    pytest.mark.ranks(2),
    pytest.mark.cuda_only,
    pytest.mark.skipif(importlib.util.find_spec("lightning") is None, reason="lightning is not installed"),
]


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


def shards(state):
    if isinstance(state, dict):
        return {key: shards(value) for key, value in state.items()}
    return state.to_local().cpu() if hasattr(state, "to_local") else state


@pytest.mark.parametrize("storage", [None, Compact(24, 8)], ids=["whole", "compact"])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_the_step_is_where_the_model_is(wrapper, storage):
    from lightning.pytorch.strategies import ModelParallelStrategy

    from ampstep.integrations.lightning import AmpStepPrecision
    from tests.integrations.lightning_runs import Regression, fit

    class Module(Regression):
        def configure_model(self):
            if wrapper == "fsdp":
                fully_shard(self.net.bfloat16(), mesh=self.device_mesh["data_parallel"])

        def on_train_end(self):
            self.last = shards(plugin.step.state_dict())

    with fresh_frameworks(), torch.device("cpu"):
        plugin = AmpStepPrecision("bf16-master", engine="torch-fused", storage=storage, hooks=[EMA(0.5)])
        module, strategy = Module(), "ddp" if wrapper == "ddp" else ModelParallelStrategy(2, 1)
        trainer = fit(plugin, module, accelerator="cuda", strategy=strategy, devices=2)
        with_the_step = allocated()
        assert_same(shards(plugin.step.state_dict()), module.last)
        assert plugin.step.updates == trainer.global_step == 4
        # The strategy for FSDP leaves the model on the GPU.
        places = {each.device.type for each in (*module.parameters(), *dict(plugin.step.named_parameters()).values())}
        assert places == {"cpu" if wrapper == "ddp" else "cuda"}
        plugin._run = plugin._options = None
        assert allocated() == with_the_step or wrapper == "fsdp"
