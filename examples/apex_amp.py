"""Training under NVIDIA's `apex.amp`, which needs CUDA and apex 25.05 or older. See docs/migrating.md."""

import sys

import torch
from torch import nn

from ampstep import OptimizerStep

MISSING = (
    "This example needs a CUDA GPU and apex.amp, from NVIDIA's apex 25.05 or older (not the 'apex' on PyPI). "
    "Without it, use precision='fp16' in place of O1 and precision='fp16-master' in place of O2."
)


def train(opt_level: str = "O2", device: str = "cuda") -> float:
    try:
        from apex import amp
    except ImportError:
        sys.exit(MISSING)
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(MISSING)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    model, optimizer = amp.initialize(model, optimizer, opt_level=opt_level, verbosity=0)
    step = OptimizerStep(optimizer, model, accumulation_steps=2, max_grad_norm=1.0)

    for _ in range(200):
        x = torch.randn(32, 8, device=device)
        loss = (model(x).float() - x[:, :1].sin()).square().mean()
        step(loss)  # In place of amp.scale_loss, clipping amp.master_params, optimizer.step and zero_grad.
    print(f"loss {loss.item():.4f} after {step.updates} updates and {step.skips} skips")
    return float(loss.item())


if __name__ == "__main__":
    train()
