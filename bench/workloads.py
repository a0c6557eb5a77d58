"""Sets of parameters, and losses that give them known gradients at the least cost."""

import math

import torch
from torch import nn


def _transformer(width, layers, vocabulary):
    block = [(width,)] * 4 + [(3 * width, width), (3 * width,), (width, width), (width,)]
    block += [(4 * width, width), (4 * width,), (width, 4 * width), (width,)]
    return [(vocabulary, width), (1024, width), *(block * layers)]


SETS = {
    "huge": _transformer(2048, 12, 50257),  # 709M parameters, 146 tensors. Only a GPU runs it.
    "gpt2": [*_transformer(768, 12, 50257), (768,), (768,)],  # 124M, 148
    "large": _transformer(512, 6, 32000),  # 35.8M, 74
    "many": [(64, 64)] * 400,  # 1.6M, 400
    "tiny": [(64, 32), (64,), (32, 64), (32,), (24, 32), (24,)],  # 5k, 6
}
# 49.6M. As in a large model, no tensor is much of it: the largest is 13%.
MEMORY_SET = _transformer(768, 6, 8192)


def shapes_of(name, small):
    return [tuple(min(size, 16) for size in shape) for shape in SETS[name][:6]] if small else SETS[name]


def count(shapes):
    return sum(map(math.prod, shapes))


def pattern(shape, offset, device, dtype=torch.float32):
    """Values of up to 1/32 that fp16 and bf16 hold exactly, so that every contender has the same problem."""
    period = ((torch.arange(127, device=device) * 37 + offset) % 127 - 63.0) / 2048
    return period.to(dtype).repeat(-(-math.prod(shape) // 127))[: math.prod(shape)].view(shape).clone()


class Weights(nn.Module):
    """Parameters, and the gradient that `forward` gives each."""

    def __init__(self, shapes, device, dtype=torch.float32):
        super().__init__()
        self.tensors = nn.ParameterList(pattern(shape, 5, device, dtype) for shape in shapes)
        # Tensors of one shape share their gradient's values, to spare memory.
        self.slopes = {shape: pattern(shape, 11, device, dtype) for shape in set(shapes)}

    def forward(self):
        """Its backward pass allocates and fills one gradient after another, as a model's does, and nothing else."""
        return torch.stack([(p * self.slopes[tuple(p.shape)]).sum().float() for p in self.tensors]).sum()
