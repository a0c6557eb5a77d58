"""A short run whose every stored bit can be compared between engines."""

import torch
from torch.optim import AdamW

from tests.support import gradient, make_step, parameter

SIZES = (1300, 5)


class Run:
    """Its weights and gradients are the same on every device."""

    def __init__(self, mode="bf16-master", make_optimizer=AdamW, sizes=SIZES, **options):
        self._generator = torch.Generator().manual_seed(0)
        self.parameters = [parameter(self._draw(size), mode) for size in sizes]
        self.optimizer = make_optimizer(self.parameters)
        self.step = make_step(self.optimizer, mode=mode, **options)

    def _draw(self, size):
        return torch.randn(size, generator=self._generator, device="cpu").to(torch.get_default_device())

    def loss(self):
        return sum(gradient(each, self._draw(each.shape)) for each in self.parameters)

    def train(self, updates):
        goal = self.step.updates + updates
        while self.step.updates < goal:
            assert not self.step(self.loss()).skipped
        return self

    def bits(self):
        saved = self.step.state_dict()
        return [each.detach().cpu() for each in self.parameters], saved.get("masters"), saved["optimizer_state"]
