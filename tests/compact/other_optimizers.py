"""The optimizers without a rule that can be compact, and the state that each may narrow."""

from functools import partial

import pytest
import torch

from tests.other_optimizers import load

# For each: its package, its class, its options, and the state that is expected to get 8-bit codes.
SERVED = {
    "Muon": ("torch.optim", "Muon", {"lr": 0.01}, set()),
    "Adafactor": ("torch.optim", "Adafactor", {}, set()),
    "NAdam": ("torch.optim", "NAdam", {}, {"exp_avg", "exp_avg_sq"}),
    "RAdam": ("torch.optim", "RAdam", {"lr": 0.01}, {"exp_avg", "exp_avg_sq"}),
    "Adamax": ("torch.optim", "Adamax", {}, set()),
    "Adadelta": ("torch.optim", "Adadelta", {}, {"square_avg", "acc_delta"}),
    "ASGD": ("torch.optim", "ASGD", {"t0": 2}, set()),
    "Rprop": ("torch.optim", "Rprop", {}, set()),
    "lion_pytorch.Lion": ("lion_pytorch", "Lion", {"lr": 1e-3}, {"exp_avg"}),
    "pytorch_optimizer.Lion": ("pytorch_optimizer", "Lion", {"lr": 1e-3}, {"exp_avg"}),
    "timm.Lion": ("timm.optim", "Lion", {"lr": 1e-3}, {"exp_avg"}),
    "timm.Adafactor": ("timm.optim", "Adafactor", {"lr": 0.01, "betas": (0.9, 0.99)}, {"exp_avg"}),
    "timm.Muon": ("timm.optim", "Muon", {"lr": 0.01}, set()),
    "transformers.Adafactor": ("transformers.optimization", "Adafactor", {"beta1": 0.9}, {"exp_avg"}),
}
# Importing another package takes seconds.
NAMES = [pytest.param(name, marks=[pytest.mark.full] * ("." in name)) for name in SERVED]


def found(package, name):
    if (kind := getattr(load(package), name, None)) is None:
        pytest.skip(f"{package}.{name} is not installed")
    return kind


def maker(name, **more):
    package, kind, options, _ = SERVED[name]
    return partial(found(package, kind), **options | more)


def values(name, seed=0):
    """Weights that bf16 holds. torch's Muon takes only matrices."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(20, 13), (4, 6), (3, 5), (17, 16)] + [(5,)] * (name != "Muon")
    drawn = [torch.randn(shape, generator=generator, device="cpu") for shape in shapes]
    return [each.bfloat16().float().to(torch.get_default_device()) for each in drawn]
