"""The run behind fixtures/v1/wrapped.pt: a Fabric module and a scheduler that Accelerate has prepared."""

import torch
from torch import nn

from ampstep import EMA, AssertTrained, OptimizerStep

SAVED_AFTER = 5


class Run:
    def __init__(self, wrapped):
        self.model = nn.ParameterDict({"weight": nn.Parameter(torch.linspace(1, 2, 5).bfloat16())})
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        scheduler, self.ema, self.weight = (
            torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
            EMA(0.5),
            self.model["weight"],
        )
        if wrapped:
            from accelerate import Accelerator
            from lightning.fabric import Fabric

            self.model, scheduler = (
                Fabric(accelerator="cpu").setup_module(self.model),
                Accelerator(cpu=True).prepare(scheduler),
            )
        hooks = [self.ema, AssertTrained()]
        self.step = OptimizerStep(optimizer, self.model, accumulation_steps=2, scheduler=scheduler, hooks=hooks)

    def train(self, first, end):
        """Returns the master and its average."""
        for index in range(first, end):
            self.step((self.weight * (torch.arange(5) - index / 2)).sum())
        return [next(self.step.named_parameters())[1], *self.ema.state_dict()["parameters"].values()]
