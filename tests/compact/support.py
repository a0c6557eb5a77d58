"""Compact steps on bare parameters, and ways to look at what they store."""

import torch
from torch.optim import AdamW

from ampstep import Compact, OptimizerStep
from tests.support import gradient, parameter, without_masters

FORMATS = [(32, 32), (32, 16), (16, 16), (24, 8)]
# The distance between neighbouring values, at most, relative to their size.
STEP = {32: 0.0, 24: 2.0**-15, 16: 2.0**-7, 8: 2.0**-3}


def name_of(bits):
    return "default" if bits is None else "-".join(map(str, bits))


class Run:
    """`bits`: the arguments of `Compact`, or `None`."""

    def __init__(self, values, bits, make_optimizer=AdamW, mode="bf16-master", **options):
        self.model = torch.nn.ParameterList(parameter(each, mode) for each in values)
        self.parameters, self.optimizer = list(self.model), make_optimizer(self.model.parameters())
        options.setdefault("loss_scale", 1.0)
        self.step = OptimizerStep(
            self.optimizer, self.model, precision=mode, storage=bits and Compact(*bits), **options
        )

    def feed(self, *gradients):
        return self.step(sum(map(gradient, self.parameters, gradients)))

    def train(self, start, stop):
        """With gradients that bf16 holds, and that depend on nothing but the number of the micro-batch."""
        for index in range(start, stop):
            generator = torch.Generator().manual_seed(index)
            drawn = [torch.randn(p.shape, generator=generator, device="cpu") for p in self.parameters]
            self.feed(*(each.bfloat16().to(self.parameters[0].device) for each in drawn))
        return self

    def masters(self):
        with self.step.fp32_weights():
            return [p.detach().clone() for p in self.parameters]

    def set_masters(self, *values):
        with self.step.fp32_weights(), torch.no_grad():
            for p, each in zip(self.parameters, values, strict=True):
                p.copy_(each)

    def moments(self, key):
        states = self.optimizer.state_dict()["state"]
        return [states[index][key].to(self.parameters[0].device) for index in sorted(states)]

    def everything(self):
        weights = [p.detach().clone() for p in self.parameters]
        states = [each for _, each in sorted(without_masters(self.optimizer.state_dict())["state"].items())]
        return weights, self.masters(), [{key: value.cpu().clone() for key, value in each.items()} for each in states]


def random_values(shapes=((20, 13), (5,), (), (0, 3)), seed=0):
    torch.manual_seed(seed)
    return [torch.randn(shape) for shape in shapes]
