"""A small regression under Lightning, with or without the plugin."""

import lightning
import torch
from lightning.pytorch.plugins.precision import Precision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support import whole


class Regression(lightning.LightningModule):
    def __init__(self, make_optimizer=None):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 1)).bfloat16().float()
        self.make_optimizer = make_optimizer or (lambda each: torch.optim.AdamW(each, lr=0.05, eps=1e-2))

    def training_step(self, batch, batch_idx):
        (x,) = batch
        return (self.net(x).float() - x[:, :1]).square().mean()

    def validation_step(self, batch):
        self.log("held_out", self.training_step(batch, 0))

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def data(rows=30):
    return torch.randn(rows, 6, generator=torch.Generator().manual_seed(1), device="cpu")


def loader(rows=30, batch_size=4):
    """By default 8 batches, of which the last is short. In windows of 3, the last has 2."""
    return DataLoader(TensorDataset(data(rows)), batch_size)


def make_trainer(plugin=None, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 2, "accumulate_grad_batches": 3, **quiet}
    return lightning.Trainer(plugins=plugin, **{**defaults, **options})


class MeanOfWindow(Precision):
    """Plain Lightning, but a short window is divided by its own length, and not by that of a full one."""

    count = 0

    def backward(self, *args, **kwargs):
        self.count += 1
        super().backward(*args, **kwargs)

    def _after_closure(self, model, optimizer):
        for each in (each for each in model.parameters() if each.grad is not None):
            each.grad *= (
                model.trainer.accumulate_grad_batches / self.count if model.trainer.accumulate_grad_batches > 1 else 1
            )
        self.count = 0
        super()._after_closure(model, optimizer)


def fit(plugin=None, module=None, *, batches=None, ckpt_path=None, **options):
    trainer = make_trainer(MeanOfWindow() if plugin is None and "precision" not in options else plugin, **options)
    trainer.fit(Regression() if module is None else module, batches or loader(), ckpt_path=ckpt_path)
    return trainer


def model_weights(trainer):
    return [whole(each) for each in trainer.lightning_module.parameters()]


def assert_as_stock(ours, stock, tolerance=2e-6):
    found, expected = ([each.float() for each in model_weights(trainer)] for trainer in (ours, stock))
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
    assert ours.global_step == stock.global_step > 0
    assert ours.optimizers[0].param_groups[0]["lr"] == stock.optimizers[0].param_groups[0]["lr"]
