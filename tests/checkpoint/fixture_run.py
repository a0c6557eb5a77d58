"""The run that the committed checkpoints come from. Its gradients are exact in every mode.

`python -m tests.checkpoint.fixture_run` writes those of the current format version that are missing. Once a version
is released, neither its files nor the run in this module may change.
"""

from pathlib import Path

import torch
from torch import nn
from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR

from ampstep import EMA, AdaptiveClip, LossScale, OptimizerStep, cast_model
from ampstep.checkpoint import VERSION
from tests.support import MODES, gradient, poisoned, weight_dtype

FOLDER = Path(__file__).parent / "fixtures"
WEIGHTS = (1, 2, 4)
"""Of the micro-batches of each window."""
SKIPPED, SPIKE, WINDOWS = 1, 4, 7
"""Window 1 overflows, and window 4, the first after the clipper's warm-up, is a spike."""
SAVED_AFTER = 3 * SPIKE + 2
"""Micro-batches."""
SHAPES = [(2, 3), (2,), (2,), (2,)]


def eighths(shape, salt):
    """Multiples of 1/8 between -1 and 1."""
    return (((torch.arange(torch.Size(shape).numel()) + 3) * (5 + salt) + salt**2) % 17 - 8).view(shape) / 8


def initial_weights():
    return [eighths(shape, 50 + index) for index, shape in enumerate(SHAPES)]


def gradients(micro_batch):
    size = 16 if micro_batch // 3 == SPIKE else 0.25 if micro_batch // 3 > SPIKE else 1
    return [size * eighths(shape, 4 * micro_batch + index) for index, shape in enumerate(SHAPES)]


class FixtureRun:
    def __init__(self, mode, engine):
        self.model = cast_model(nn.Sequential(nn.Linear(3, 2), nn.LayerNorm(2)), weight_dtype(mode))
        optimizer = AdamW(self.model.parameters(), lr=0.01, weight_decay=0.1)
        self.ema = EMA(0.75)
        self.step = OptimizerStep(
            optimizer,
            self.model,
            precision=mode,
            engine=engine,
            loss_scale=LossScale(init_scale=64.0, growth_interval=3) if mode.startswith("fp16") else None,
            accumulation_steps=3,
            clip=AdaptiveClip(warmup=3, z_threshold=3.0),
            scheduler=LambdaLR(optimizer, lambda updates: 1 / (1 + updates)),
            hooks=[self.ema],
        )

    def train(self, start, stop):
        parameters, results = list(self.model.parameters()), []
        for index in range(start, stop):
            loss = sum(map(gradient, parameters, gradients(index)))
            loss = poisoned(loss, parameters[0]) if index == 3 * SKIPPED else loss
            results.append(self.step(loss, weight=WEIGHTS[index % 3]))
        return results


def write_missing():
    for mode in MODES:
        if not (path := FOLDER / f"v{VERSION}" / f"{mode}.pt").exists():
            run = FixtureRun(mode, "torch")
            for parameter, values in zip(run.model.parameters(), initial_weights(), strict=True):
                parameter.data.copy_(values)
            run.train(0, SAVED_AFTER)
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save({"model": run.model.state_dict(), "step": run.step.state_dict()}, path)


if __name__ == "__main__":
    write_missing()
