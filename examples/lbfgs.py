"""LBFGS with a line search under fp16. The closure only computes the loss: no `backward`, no `zero_grad`."""

import torch
from torch import Tensor, nn

from ampstep import OptimizerStep


def train(precision: str = "fp16") -> list[float]:
    torch.manual_seed(0)
    x = torch.randn(256, 3)
    y = x @ torch.tensor([[1.0], [-2.0], [0.5]])
    model = nn.Linear(3, 1, bias=False)
    optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")
    step = OptimizerStep(optimizer, model, precision=precision)

    def closure() -> Tensor:
        return nn.functional.mse_loss(model(x), y)

    while step.updates < 3:  # The first calls are skipped, until the loss scale fits.
        step(closure)
    found: list[float] = model.weight[0].tolist()
    print(f"found {[round(value, 2) for value in found]} after {step.skips} skips")
    return found


if __name__ == "__main__":
    train()
