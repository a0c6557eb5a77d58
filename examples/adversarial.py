"""Adversarial training on embeddings: each batch is learned from twice, the second time with its embeddings moved
along the gradient."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ampstep import Hook, OptimizerStep


class Adversary(Hook):
    """Set `compute_loss` to the current batch's before each `step(loss)`."""

    compute_loss: Callable[[], Tensor]

    def __init__(self, embeddings: Tensor, distance: float) -> None:
        self.embeddings, self.distance = embeddings, distance

    def on_backward(self, step: OptimizerStep, loss: Tensor, backward_called: bool) -> bool:
        step.backward(loss)
        uphill = step.gradient(self.embeddings)  # Unscaled and in fp32, in every mode.
        if uphill is None:
            return True
        original = self.embeddings.detach().clone()
        try:
            self.embeddings.data.add_(self.distance * uphill / (uphill.norm() + 1e-12))
            with step.autocast():
                harder = self.compute_loss()
            step.backward(harder)
        finally:
            self.embeddings.data.copy_(original)
        return True


def train(precision: str = "fp16") -> float:
    torch.manual_seed(0)
    embedding = nn.Embedding(20, 16)
    model = nn.Sequential(embedding, nn.Flatten(), nn.Linear(4 * 16, 2))
    adversary = Adversary(embedding.weight, distance=0.5)
    step = OptimizerStep(torch.optim.AdamW(model.parameters(), lr=0.01), model, precision=precision, hooks=[adversary])

    def loss_on(tokens: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model(tokens), tokens[:, 0] % 2)

    for _ in range(100):
        adversary.compute_loss = partial(loss_on, torch.randint(20, (32, 4)))
        with step.autocast():
            loss = adversary.compute_loss()
        step(loss)
    print(f"loss {loss.item():.4f} after {step.updates} updates")
    return loss.item()


if __name__ == "__main__":
    train()
