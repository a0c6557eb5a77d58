"""Finds the layer that a stray `detach()` has cut off from the loss."""

import torch
from torch import nn

from ampstep import AssertTrained, OptimizerStep, TrainingCheckError


def train(with_bug: bool) -> None:
    torch.manual_seed(0)
    model = nn.ModuleDict({"encoder": nn.Linear(8, 32), "head": nn.Linear(32, 1)})
    check = AssertTrained(min_grad_norm=1e-8, max_grad_norm=1e3, max_idle_updates=10)
    step = OptimizerStep(torch.optim.AdamW(model.parameters()), model, hooks=[check])

    for _ in range(20):
        x = torch.randn(32, 8)
        features = model["encoder"](x).tanh()
        step(nn.functional.mse_loss(model["head"](features.detach() if with_bug else features), x[:, :1]))


if __name__ == "__main__":
    try:
        train(with_bug=True)
    except TrainingCheckError as error:
        print(f"caught: {error}")
