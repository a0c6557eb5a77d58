"""An Accelerate script with the step and one without, at a learning rate at which plain bf16 would not move."""

import torch
from accelerate import Accelerator
from torch import nn

from ampstep import cast_model
from ampstep.integrations.accelerate import prepare_step
from tests.integrations.support import forget_accelerator
from tests.support import whole

LR = 2e-4
STORAGES = [None, "32/16", "24/8"]


class Weights(nn.Module):
    """They lie between 1 and 2, where bf16 has steps of 0.008. The gradients are the same in every dtype."""

    def __init__(self, dtype=torch.float32, seed=0):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.first, self.second = (
            nn.Parameter((1.1 + 0.8 * torch.rand(shape, generator=generator)).bfloat16().float())
            for shape in ((6, 50), (7,))
        )
        cast_model(self, dtype)

    def forward(self, index):
        generator = torch.Generator().manual_seed(index)
        gradients = [torch.randint(1, 9, p.shape, generator=generator).to(p.device) / 8 for p in self.parameters()]
        return sum((p * g).sum() for p, g in zip(self.parameters(), gradients, strict=True))


def flat(model):
    return torch.cat([whole(p).flatten().float().cpu() for p in model.parameters()])


def masters(step, model):
    with step.fp32_weights():
        return flat(model)


def assert_follows(found, expected, storage=None):
    """The error is relative to how far fp32 has moved. Plain bf16 would be off by all of that."""
    error, moved = (found - expected).norm(), (expected - flat(Weights())).norm()
    assert error <= {None: 1e-3, "32/16": 1e-2, "24/8": 0.1}[storage] * moved, error / moved


class Stock:
    """A script without ampstep."""

    def __init__(self, dtype=torch.float32, seed=0, kind=torch.optim.AdamW, **arguments):
        forget_accelerator()
        self.accelerator = Accelerator(**{"cpu": "fsdp_plugin" not in arguments, **arguments})
        model = Weights(dtype, seed)
        optimizer = kind(model.parameters(), lr=LR)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.9)
        self.model, self.optimizer, self.scheduler = self.accelerator.prepare(model, optimizer, scheduler)

    def batch(self, index):
        return index * self.accelerator.num_processes + self.accelerator.process_index

    def train(self, first, end):
        for index in range(first, end):
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.model(self.batch(index)))
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
        return self

    def weights(self):
        return flat(self.model)

    def save(self, folder):
        self.accelerator.save_state(folder)
        self.accelerator.wait_for_everyone()
        return self

    def load(self, folder):
        self.accelerator.load_state(folder)
        return self


class Ours(Stock):
    def __init__(self, storage=None, dtype=torch.bfloat16, seed=0, step_options=None, **arguments):
        super().__init__(dtype, seed, **arguments)
        options = {"scheduler": self.scheduler, "storage": storage, **(step_options or {})}
        self.step = prepare_step(self.accelerator, self.optimizer, self.model, **options)

    def train(self, first, end):
        for index in range(first, end):
            self.step(self.model(self.batch(index)))
        return self

    def weights(self):
        return masters(self.step, self.model)
