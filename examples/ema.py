"""Evaluates on a moving average of bf16 weights, which smooths out the noise of a high learning rate."""

import torch
from torch import nn

from ampstep import EMA, OptimizerStep, cast_model


def train() -> tuple[float, float]:
    torch.manual_seed(0)
    model = cast_model(nn.Linear(8, 1), torch.bfloat16)
    ema = EMA(0.98)
    step = OptimizerStep(torch.optim.AdamW(model.parameters(), lr=0.1), model, hooks=[ema])

    def error(rows: int, noise: float) -> torch.Tensor:
        x = torch.randn(rows, 8)
        with step.autocast():
            return nn.functional.mse_loss(model(x), x[:, :1] + noise * torch.randn(rows, 1))

    for _ in range(400):
        step(error(rows=8, noise=1.0))

    with torch.no_grad():
        last = error(rows=1000, noise=0.0).item()
        with ema.applied():
            averaged = error(rows=1000, noise=0.0).item()
    print(f"held-out error: {last:.4f} with the last weights, {averaged:.4f} with their average")
    return last, averaged


if __name__ == "__main__":
    train()
