"""Jobs of several stages under Lightning, at a learning rate so small that plain bf16 would not move."""

from functools import partial

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ampstep.integrations.lightning import AmpStepPrecision
from tests.integrations.lightning_runs import make_trainer

RATE = 2e-4
STORAGES = [None, "24/8"]


class Slope(lightning.LightningModule):
    """Every weight has a gradient of 1, which is the same in any precision. bf16 can hold none of the weights."""

    def __init__(self, start=1.003, rate=RATE, optimizer=torch.optim.SGD):
        super().__init__()
        self.backbone, self.head = nn.Linear(4, 4), nn.Linear(4, 2)
        self.lr, self.batch_size, self.make_optimizer, self.seen = rate, 1, optimizer, []
        with torch.no_grad():
            for each in self.parameters():
                each.copy_(start + 0.0107 * torch.arange(each.numel()).view_as(each))

    def training_step(self, batch, batch_idx):
        return sum(each.float().sum() for each in self.parameters())

    def validation_step(self, batch):
        self.seen.append(self.head.weight.detach().to("cpu", torch.float32, copy=True))
        self.log("error", abs(self.global_step - 2.0), batch_size=1)  # The best model is the one after two updates.

    test_step = validation_step

    def configure_optimizers(self):
        return self.make_optimizer([each for each in self.parameters() if each.requires_grad], lr=self.lr)

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.zeros(2 * self.batch_size, device="cpu")), self.batch_size)

    def val_dataloader(self):
        return DataLoader(TensorDataset(torch.zeros(1, device="cpu")))

    test_dataloader = val_dataloader


def trainer_for(plugin, **options):
    """Three epochs of two updates."""
    defaults = {"max_epochs": 3, "accumulate_grad_batches": 1, "num_sanity_val_steps": 0}
    return make_trainer(plugin, **(defaults | options))


def plugins(storage):
    """Makes a new plugin at each call. The torch engine needs no compiler."""
    return partial(AmpStepPrecision, "bf16-master", storage=storage, engine="torch")


def stock():
    return None


def exact_state(module):
    """The weights after a `fit`, as a user reads them."""
    step = getattr(module.trainer.precision_plugin, "step", None)
    with torch.no_grad() if step is None else step.fp32_weights():
        return {name: each.to("cpu", torch.float32, copy=True) for name, each in module.state_dict().items()}


def assert_close(found, expected, storage, updates=6):
    """24 bits round each update by up to 3e-5, at random. A loss of the low bits is worth up to 4e-3."""
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-6 if storage is None else 4e-5 * (1 + updates**0.5))


def assert_follows(job, storage, updates=6):
    """`job(make_plugin)` returns tensors, which must be those of the stock fp32 run."""
    assert_close(job(plugins(storage)), job(stock), storage, updates)
