"""A loop that its tool owns, with given gradients, to run with a drop-in optimizer and with torch's class."""

import torch
from torch import nn

import ampstep

SHAPES = [(40, 9), (5, 7), (130, 3)]


def values(shape, seed):
    """bf16 and fp16 both hold them exactly."""
    drawn = torch.randint(-100, 100, shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return (drawn / 128).to(torch.get_default_device())


class Loop:
    def __init__(self, kind="AdamW", dtype=torch.bfloat16, *, module=ampstep.optim, seed=0, **options):
        self.model = nn.ParameterList(values(shape, seed + place).to(dtype) for place, shape in enumerate(SHAPES))
        self.optimizer = getattr(module, kind)(self.model.parameters(), **{"lr": 1e-4} | options)

    def backward(self, index, scale=1.0):
        for place, p in enumerate(self.model):
            (scale * p.float() * values(p.shape, 100 + 10 * index + place)).sum().backward()

    def train(self, *indices, clip=None):
        for index in indices:
            self.optimizer.zero_grad()
            self.backward(index)
            if clip:
                nn.utils.clip_grad_norm_(self.model.parameters(), clip)
            self.optimizer.step()
        return self

    def masters(self):
        if not hasattr(self.optimizer, "fp32_weights"):
            return [p.detach().clone() for p in self.model]
        with self.optimizer.fp32_weights():
            return [p.detach().clone() for p in self.model]

    def saved(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load(self, saved, order=("model", "optimizer")):
        for name in order:
            getattr(self, name).load_state_dict(saved[name])
        return self


def plain(kind="AdamW", **options):
    """torch's own class on fp32 weights."""
    return Loop(kind, torch.float32, module=torch.optim, **options)


def assert_follows(loop, expected, share=0.0):
    """Within fp32's rounding, and `share` of the way that the weights have moved."""
    for place, (found, wanted) in enumerate(zip(loop.masters(), expected.masters(), strict=True)):
        moved = (wanted - values(SHAPES[place], place)).norm()
        assert moved > 0 and (found - wanted).norm() <= share * moved + 3e-7 * wanted.norm()
