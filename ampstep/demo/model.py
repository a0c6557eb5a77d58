"""A transformer that predicts the next byte. It is small because 16-bit matrix products are slow on most CPUs."""

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 32


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.expand, self.shrink = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        out: Tensor = x + self.shrink(functional.gelu(self.expand(self.mlp_norm(x))))
        return out


class ByteTransformer(nn.Module):
    def __init__(self, width: int = 48, layers: int = 2, heads: int = 4, context: int = CONTEXT) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)
        for table in (self.bytes, self.positions):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, batch: Tensor) -> Tensor:
        """The mean loss, in nats per byte, of predicting each byte of the rows of `batch` from those before it."""
        inputs, targets = batch[:, :-1], batch[:, 1:]
        x = self.bytes(inputs) + self.positions(torch.arange(inputs.shape[1], device=batch.device))
        logits = self.head(self.norm(self.blocks(x)))
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
