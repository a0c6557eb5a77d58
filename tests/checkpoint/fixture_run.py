"""The run that the committed checkpoints come from. Its gradients are exact in every mode.

`python -m tests.checkpoint.fixture_run` writes those of the current format version that are missing. Once a version
is released, neither its files nor the run in this module may change.
"""

from pathlib import Path

import torch
from torch import nn
from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR

from ampstep import EMA, AdaptiveClip, Compact, LossScale, OptimizerStep, cast_model
from tests.support import gradient, poisoned, weight_dtype

FOLDER = Path(__file__).parent / "fixtures"
WEIGHTS = (1, 2, 4)
"""Of the micro-batches of each window."""
SKIPPED, SPIKE, WINDOWS = 1, 4, 7
"""Window 1 overflows, and window 4, the first after the clipper's warm-up, is a spike."""
SAVED_AFTER = 3 * SPIKE + 2
"""Micro-batches."""
SHAPES = [(2, 3), (2,), (2,), (2,)]
COMPACT = [*(("bf16-master", bits) for bits in ((32, 32), (32, 16), (16, 16), (24, 8))), ("fp16-master", (32, 8))]
"""The runs of version 2. Version 1 has each mode in the default storage."""
VERSION_3 = [("bf16-master", (24, 8)), ("bf16-master", (32, 16)), ("bf16-master", None), ("fp16-master", None)]
"""The runs of version 3. The first lacks the checksums, which are optional."""


def eighths(shape, salt):
    """Multiples of 1/8 between -1 and 1."""
    return (((torch.arange(torch.Size(shape).numel()) + 3) * (5 + salt) + salt**2) % 17 - 8).view(shape) / 8


def initial_weights():
    return [eighths(shape, 50 + index) for index, shape in enumerate(SHAPES)]


def gradients(micro_batch):
    size = 16 if micro_batch // 3 == SPIKE else 0.25 if micro_batch // 3 > SPIKE else 1
    return [size * eighths(shape, 4 * micro_batch + index) for index, shape in enumerate(SHAPES)]


def rate_after(updates):
    return 1 / (1 + updates)


class FixtureRun:
    def __init__(self, mode, engine, bits=None):
        self.model = cast_model(nn.Sequential(nn.Linear(3, 2), nn.LayerNorm(2)), weight_dtype(mode))
        self.optimizer = optimizer = AdamW(self.model.parameters(), lr=0.01, weight_decay=0.1)
        self.ema = EMA(0.75)
        self.step = OptimizerStep(
            optimizer,
            self.model,
            precision=mode,
            engine=engine,
            loss_scale=LossScale(init_scale=64.0, growth_interval=3) if mode.startswith("fp16") else None,
            accumulation_steps=3,
            clip=AdaptiveClip(warmup=3, z_threshold=3.0),
            scheduler=LambdaLR(optimizer, rate_after),
            hooks=[self.ema],
            storage=bits and Compact(*bits),
        )

    def train(self, start, stop):
        parameters, results = list(self.model.parameters()), []
        for index in range(start, stop):
            loss = sum(map(gradient, parameters, gradients(index)))
            loss = poisoned(loss, parameters[0]) if index == 3 * SKIPPED else loss
            results.append(self.step(loss, weight=WEIGHTS[index % 3]))
        return results


def path_of(version, mode, bits):
    return FOLDER / f"v{version}" / (f"{mode}.pt" if bits is None else f"{mode}-{bits[0]}-{bits[1]}.pt")


def write_missing():
    for mode, bits in VERSION_3:
        if not (path := path_of(3, mode, bits)).exists():
            run = FixtureRun(mode, "torch", bits)
            for parameter, values in zip(run.model.parameters(), initial_weights(), strict=True):
                parameter.data.copy_(values)
            run.train(0, SAVED_AFTER)
            path.parent.mkdir(parents=True, exist_ok=True)
            saved = {"model": run.model.state_dict(), "step": run.step.state_dict()}
            # What the compact tensors stand for, in torch's own form.
            with run.step.fp32_weights():
                saved |= {"masters": run.model.state_dict(), "optimizer": run.optimizer.state_dict()["state"]}
            torch.save(saved, path)


if __name__ == "__main__":
    write_missing()
