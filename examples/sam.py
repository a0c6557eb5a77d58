"""Sharpness-aware minimization under fp16. The optimizer knows nothing of loss scales or masters."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ampstep import OptimizerStep


class SAM(torch.optim.SGD):
    """SGD on the gradient that is found `rho` uphill of the weights."""

    def __init__(self, parameters: Iterable[Tensor], rho: float, **options: Any) -> None:
        super().__init__(parameters, **options)
        self.rho = rho

    # `closure` has no default, which tells the step that this optimizer calls it. Else pass reevaluate=True.
    @torch.no_grad()
    def step(self, closure: Callable[[], Tensor]) -> Tensor:  # type: ignore[override]
        loss = torch.enable_grad()(closure)()
        uphill = {p: p.grad for group in self.param_groups for p in group["params"] if p.grad is not None}
        length = torch.stack([grad.norm() for grad in uphill.values()]).norm() + 1e-12
        start = {p: p.clone() for p in uphill}
        for p, grad in uphill.items():
            p.add_(grad * (self.rho / length))
        torch.enable_grad()(closure)()
        for p, weights in start.items():
            p.copy_(weights)
        super().step()
        return loss


def train(precision: str = "fp16") -> float:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    step = OptimizerStep(SAM(model.parameters(), rho=0.05, lr=0.05, momentum=0.9), model, precision=precision)

    def loss_on(x: Tensor) -> Tensor:
        return nn.functional.mse_loss(model(x), x[:, :1].sin())

    while step.updates < 100:
        step(partial(loss_on, torch.randn(32, 8)))
    held_out = loss_on(torch.randn(1000, 8)).item()
    print(f"held-out loss {held_out:.4f}")
    return held_out


if __name__ == "__main__":
    train()
