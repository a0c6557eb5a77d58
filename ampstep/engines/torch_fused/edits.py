"""Finding the elements of 16-bit weights that are not their masters' rounding, and so were edited.

Each function takes a block, and its part of the masters and of the weights.
"""

import torch
from torch import Tensor

from ampstep.engines.torch_fused.blocks import Block
from ampstep.tensors import multi_tensor
from ampstep.tensors.layout import flattened


def any_edited(block: Block, masters: list[Tensor], weights: list[Tensor]) -> Tensor:
    """A flag on the device that tells whether a weight was edited. A weight that is not finite sets it too."""
    flat, rounded = block.staged(weights[0].dtype)
    multi_tensor.copy_(rounded, masters)
    multi_tensor.sub_(rounded, weights)
    return flat.any()


def adopt(block: Block, masters: list[Tensor], weights: list[Tensor]) -> None:
    """Copies the edited elements of the weights into the masters, without waiting for a GPU."""
    if masters[0].is_cpu and _are_roundings(block, masters, weights):
        return
    if len(masters) == 1:
        _adopt_one(masters[0], weights[0])
        return
    (exact, exact_views), (seen, seen_views) = block.staged(torch.float32), block.staged(weights[0].dtype)
    multi_tensor.copy_(exact_views, masters)
    multi_tensor.copy_(seen_views, weights)
    _adopt_one(exact, seen)
    multi_tensor.copy_(masters, exact_views)


def _adopt_one(master: Tensor, weight: Tensor) -> None:
    torch.where(master.to(weight.dtype) == weight, master, weight, out=master)


def _are_roundings(block: Block, masters: list[Tensor], weights: list[Tensor]) -> bool:
    """Whether no weight was edited. Asking first pays on a CPU, where `where` is slow and reading costs no wait."""
    rounded, views = block.staged(weights[0].dtype)
    multi_tensor.copy_(views, masters)
    if len(weights) == 1:
        seen = flattened(weights[0])
    else:
        seen, views = block.staged(weights[0].dtype, width=4)
        multi_tensor.copy_(views, weights)
    # This is faster than `torch.equal`, which has no vector instructions.
    return not rounded.view(torch.uint8).bitwise_xor_(seen.view(torch.uint8)).amax()
