"""A GAN under fp16 with an R1 gradient penalty. Its two steps share one `GradScaler`."""

import torch
from torch import nn
from torch.nn.functional import softplus

from ampstep import OptimizerStep

CENTRE = (2.0, -1.0)


def train() -> list[float]:
    torch.manual_seed(0)
    generator, critic = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
    scaler = torch.GradScaler("cpu")

    def step_for(model: nn.Module) -> OptimizerStep:
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, betas=(0.5, 0.99))
        return OptimizerStep(optimizer, model, precision="fp16", loss_scale=scaler)

    generator_step, critic_step = step_for(generator), step_for(critic)
    for _ in range(500):
        real = (torch.tensor(CENTRE) + 0.5 * torch.randn(64, 2)).requires_grad_()
        with critic_step.autocast():
            fake, score = generator(torch.randn(64, 2)), critic(real)
            (slope,) = critic_step.grad(score, real, create_graph=True)  # Taken under the scale, returned unscaled.
            penalty = slope.square().sum(dim=1).mean()
            loss = softplus(critic(fake.detach()).float()).mean() + softplus(-score.float()).mean() + penalty
        critic_step(loss)

        with generator_step.autocast():
            loss = softplus(-critic(fake).float()).mean()
        generator_step(loss)  # This leaves gradients on the critic too, which its step ignores.

    centre: list[float] = generator(torch.randn(4000, 2)).mean(dim=0).tolist()
    print(f"samples centre on {[round(x, 2) for x in centre]}, the data on {CENTRE}; scale {scaler.get_scale():g}")
    return centre


if __name__ == "__main__":
    train()
