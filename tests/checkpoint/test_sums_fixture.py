"""A committed checkpoint whose open window has a 16-bit and an 8-bit sum. It is never made again."""

import pytest
import torch
from torch import nn

from ampstep import OptimizerStep
from tests.checkpoint.fixture_run import FOLDER, eighths
from tests.support import gradient

PATH = FOLDER / "v3" / "compact-sums.pt"
SHAPE = (129, 128)


def run_with(storage):
    """The second weight is transposed in memory, so that its blocks do not follow its indices."""
    zeros = torch.zeros(SHAPE, dtype=torch.bfloat16)
    model = nn.ParameterList([zeros, zeros.t().contiguous().t()])
    return model, OptimizerStep(
        torch.optim.SGD(model.parameters(), lr=1.0), model, accumulation_steps=3, storage=storage
    )


def as_saved(name, _):
    return {"0": "32/32/16", "1": "32/32/8"}[name]


def gradients(micro_batch):
    """Each block of either layout has another largest value."""
    return eighths(SHAPE, micro_batch) * 2.0 ** -(torch.arange(129)[:, None] % 3 + torch.arange(128) % 4)


def feed(model, step, micro_batch):
    step(sum(gradient(each, gradients(micro_batch)) for each in model))


@pytest.mark.parametrize("storage", [as_saved, None, "32/32/8"], ids=["same", "default", "8"])
def test_it_loads_with_the_saved_gradients_and_goes_on(storage):
    model, step = run_with(storage)
    saved = torch.load(PATH, weights_only=True)
    step.load_state_dict(saved["step"])
    for each, expected in zip(model, saved["gradients"], strict=True):
        torch.testing.assert_close(step.gradient(each).cpu(), expected.float(), rtol=2**-8, atol=0)
    feed(model, step, 2)
    with step.fp32_weights():
        for each in model:
            torch.testing.assert_close(each.detach(), sum(map(gradients, range(3))) / -3, rtol=0, atol=0.02)
