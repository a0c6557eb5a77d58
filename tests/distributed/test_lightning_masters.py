"""Under DDP every rank's masters start at rank 0's fp32 values, although DDP sends only the 16-bit weights."""

import importlib.util

import pytest
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from tests.integrations.support import fresh_frameworks
from tests.support import whole

pytestmark = [
    pytest.mark.full,
    pytest.mark.ranks(2),
    pytest.mark.cpu_only,
    pytest.mark.skipif(importlib.util.find_spec("lightning") is None, reason="lightning is not installed"),
]


@pytest.mark.parametrize("storage", [None, "24/8"])
@pytest.mark.parametrize("first", [1.003, 1.0])
def test_two_phases_under_ddp(first, storage):
    from tests.integrations.lightning_jobs import Slope, assert_follows, exact_state, trainer_for

    def job(make):
        module = Slope(first if dist.get_rank() == 0 else 1.002)  # In bf16 the first weight is 1 on both.
        for trains in (False, True):
            module.backbone.requires_grad_(trains)
            with fresh_frameworks():
                trainer_for(make(), strategy="ddp", devices=2).fit(module)
        states.append(exact_state(module))
        return states[-1]

    states = []
    assert_follows(job, storage)
    return {name: each.tolist() for name, each in states[0].items()}


@pytest.mark.parametrize("storage", [None, "24/8"])
def test_two_phases_under_fsdp(storage):
    from lightning.pytorch.strategies import ModelParallelStrategy

    from tests.integrations.lightning_jobs import Slope, assert_close, plugins, trainer_for

    class Sharded(Slope):
        def configure_model(self):
            if not hasattr(self.head, "unshard"):
                fully_shard(self.head.bfloat16(), mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch, batch_idx):
            return self.head(batch[0].new_zeros(4).bfloat16()).float().sum()

        def configure_optimizers(self):
            return self.make_optimizer(self.head.parameters(), lr=self.lr)

    module = Sharded(1.0)
    start = module.head.bias.detach().bfloat16().float()
    for _ in range(2):
        with fresh_frameworks():
            options = {"strategy": ModelParallelStrategy(2, 1), "devices": 2, "limit_val_batches": 0}
            trainer_for(plugin := plugins(storage)(), **options).fit(module)
    with plugin.step.fp32_weights():
        assert_close(whole(module.head.bias), start - 6 * 2e-4, storage)
