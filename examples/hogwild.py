"""Hogwild: worker processes push gradients into one model in shared memory, without locks, and pull its weights."""

import torch
from torch import Tensor, nn
from torch.multiprocessing.spawn import spawn

from ampstep import OptimizerStep


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))


def loss_on(model: nn.Module, x: Tensor) -> Tensor:
    return nn.functional.mse_loss(model(x), x[:, :1].sin())


def work(rank: int, shared: nn.Module) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    model = make_model()  # The step gives it the shared weights, now and after each update.
    optimizer = torch.optim.AdamW(shared.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=200)
    step = OptimizerStep(optimizer, model, shared_model=shared, max_grad_norm=1.0, scheduler=scheduler)
    for _ in range(200):
        step(loss_on(model, torch.randn(32, 8)))


def train(workers: int = 2) -> None:
    torch.manual_seed(0)
    shared, held_out = make_model().share_memory(), torch.randn(1000, 8)
    before = loss_on(shared, held_out).item()
    spawn(work, args=(shared,), nprocs=workers)
    print(f"held-out loss {before:.4f} before, {loss_on(shared, held_out).item():.4f} after")


if __name__ == "__main__":
    train()
