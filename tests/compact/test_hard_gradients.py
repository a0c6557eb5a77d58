"""Gradients that 8 bits would not serve, and for which the state keeps 16."""

import pytest
import torch
from torch import nn

from ampstep import OptimizerStep
from tests.support import gradient


def movement(model, kind, storage, gradients, knows_model=True):
    step = OptimizerStep(kind(model.parameters(), weight_decay=0), model if knows_model else None, storage=storage)
    for each in gradients:
        step(gradient(model.weight, each))
    return model.weight.detach()


def zeros(layer):
    nn.init.zeros_(layer.weight)
    return layer


def test_Muon_does_not_blow_up_the_noise_in_directions_that_have_no_gradient():
    basis = torch.linalg.qr(torch.randn(128, 8)).Q
    gradients = torch.randn(10, 128, 8) @ basis.T
    moved = [
        movement(zeros(nn.Linear(128, 128, False)), torch.optim.Muon, each, gradients) for each in ("32/8", "32/16")
    ]
    assert (moved[0] - moved[0] @ basis @ basis.T).norm() <= (moved[1] - moved[1] @ basis @ basis.T).norm()


@pytest.mark.parametrize("storage", ["32/8", "32/4"])
@pytest.mark.parametrize(("rows", "knows_model"), [(8, True), (70, False)])
def test_a_rare_row_of_a_narrow_embedding_keeps_its_pace(storage, rows, knows_model):
    gradients = torch.randn(60, rows, 16) + 1
    gradients[:, 3] *= 1e-5 * (torch.arange(60) % 20 == 0).view(-1, 1)
    found, expected = (
        movement(zeros(nn.Embedding(rows, 16)), torch.optim.AdamW, each, gradients, knows_model)[3]
        for each in (storage, None)
    )
    assert (found @ expected / (expected @ expected)).item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("rows", "knows_model"), [(8, True), (2000, False)])
def test_so_does_one_that_shares_only_its_ends_with_other_rows(rows, knows_model):
    gradients = torch.randn(40, rows, 192) + 1
    gradients[:, 3] *= 2e-3 * (torch.arange(40) % 20 == 0).view(-1, 1)
    found, expected = (
        movement(zeros(nn.Embedding(rows, 192)), torch.optim.AdamW, each, gradients, knows_model)[3, :64]
        for each in ("32/4", None)
    )
    assert (found @ expected / (expected @ expected)).item() == pytest.approx(1, abs=0.05)
