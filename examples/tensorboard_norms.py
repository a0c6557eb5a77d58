"""Logs the gradient norm of every parameter to TensorBoard. Look at them with `tensorboard --logdir runs`."""

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from ampstep import GradNormLogger, OptimizerStep


def train(directory: str = "runs/norms") -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    with SummaryWriter(directory) as writer:

        def log(norms: dict[str, float], update: int) -> None:
            for name, norm in norms.items():
                writer.add_scalar(name, norm, update)

        step = OptimizerStep(optimizer, model, precision="fp16", hooks=[GradNormLogger(log, every=10)])
        while step.updates < 100:
            x = torch.randn(32, 8)
            with step.autocast():
                loss = nn.functional.mse_loss(model(x), x[:, :1].sin())
            step(loss)
    print(f"wrote the norms of every 10th update to {directory}")


if __name__ == "__main__":
    train()
