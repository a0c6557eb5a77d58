"""Ordinary optimizers with fp32 masters, for loops that call `backward()` and `optimizer.step()` themselves.

Each class is torch's, with its arguments and these keywords:

    storage: Smaller masters and state, such as `"24/8"`. It is `OptimizerStep`'s argument, without bits for gradients.
    max_grad_norm: Clips the global norm inside the update, and leaves `.grad` as it is.
    offload: `"state"` keeps the masters and the optimizer's state in the host's memory.
    engine: As for `OptimizerStep`.
"""

import torch
from torch.optim import Optimizer

from ampstep.optim.drop_in import DropIn, Wrapped
from ampstep.storage.compact import Compact, StorageFunction

__all__ = ["SGD", "Adafactor", "Adagrad", "Adam", "AdamW", "RMSprop", "wrap"]


class AdamW(DropIn, torch.optim.AdamW):
    """`torch.optim.AdamW`, which trains 16-bit weights as it would fp32 ones."""


class Adam(DropIn, torch.optim.Adam):
    """`torch.optim.Adam`, which trains 16-bit weights as it would fp32 ones."""


class SGD(DropIn, torch.optim.SGD):
    """`torch.optim.SGD`, which trains 16-bit weights as it would fp32 ones."""


class RMSprop(DropIn, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, which trains 16-bit weights as it would fp32 ones."""


class Adagrad(DropIn, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, which trains 16-bit weights as it would fp32 ones."""


class Adafactor(DropIn, torch.optim.Adafactor):
    """`torch.optim.Adafactor`, which trains 16-bit weights as it would fp32 ones."""


if hasattr(torch.optim, "Muon"):  # It came with torch 2.9.
    __all__ += ["Muon"]

    class Muon(DropIn, torch.optim.Muon):
        """`torch.optim.Muon`, which trains 16-bit weights as it would fp32 ones."""

else:

    def __getattr__(name: str) -> object:
        cause = ": it needs torch 2.9 or later" if name == "Muon" else ""
        raise AttributeError(f"module 'ampstep.optim' has no attribute {name!r}{cause}")


def wrap(
    optimizer: Optimizer,
    *,
    storage: Compact | str | StorageFunction | None = None,
    max_grad_norm: float | None = None,
    offload: str | None = None,
    engine: str = "auto",
) -> Wrapped:
    """Gives the same to an optimizer that exists. Use the result in its place; the two share their groups and state."""
    return Wrapped(optimizer, storage=storage, max_grad_norm=max_grad_norm, offload=offload, engine=engine)
