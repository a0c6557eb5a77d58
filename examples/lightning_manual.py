"""The step inside Lightning's manual optimization. Lightning stays at its default precision; the step does the rest."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from ampstep import LossScale, OptimizerStep


class Regression(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
        self.saved_step: dict[str, Any] | None = None

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.02)

    def on_train_start(self) -> None:
        # Lightning's wrapper of the optimizer counts trainer.global_step, which its checkpoints go by.
        optimizer: Any = self.optimizers()
        self.step = OptimizerStep(
            optimizer,
            self.trainer.model,
            precision="fp16",
            loss_scale=LossScale(1024),
            accumulation_steps=3,
            max_grad_norm=1.0,
        )
        if self.saved_step is not None:
            self.step.load_state_dict(self.saved_step)
            self.saved_step = None

    def training_step(self, batch: tuple[Tensor, Tensor]) -> None:
        x, y = batch
        with self.step.autocast():
            loss = nn.functional.mse_loss(self.net(x), y)
        result = self.step(loss, weight=len(x))
        if self.trainer.is_last_batch and self.step.pending:
            result = self.step.flush()
        if result.updated and result.loss is not None:
            self.log("loss", result.loss)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["ampstep"] = self.step.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.saved_step = checkpoint["ampstep"]


def fit(epochs: int, checkpoint: str | None = None, **options: Any) -> tuple[Regression, Trainer]:
    torch.manual_seed(0)
    x = torch.randn(250, 8)
    module = Regression()
    options = {"devices": 1, "logger": False, "enable_checkpointing": False, "enable_progress_bar": False, **options}
    trainer = Trainer(max_epochs=epochs, **options)
    trainer.fit(module, DataLoader(TensorDataset(x, x[:, :2].sum(1, keepdim=True)), 16), ckpt_path=checkpoint)
    return module, trainer


if __name__ == "__main__":
    module, trainer = fit(epochs=10)
    print(f"loss {trainer.callback_metrics['loss']:.4f} after {module.step.updates} updates")
