"""SGD with momentum, in torch's form of it (after Sutskever, Martens, Dahl and Hinton, 2013)."""

from torch.optim import SGD

from ampstep.engines.rules.base import Rule
from ampstep.tensors.elementwise import Number, where


def coefficients(step: Number, lr: Number, momentum: Number, dampening: Number, nesterov: Number) -> tuple[Number, ...]:
    # The first gradient enters the zeroed buffer undamped.
    return lr, momentum, where(step > 1, 1 - dampening, 1), nesterov


def update(
    weight: Number,
    grad: Number,
    buffer: Number,
    lr: Number,
    momentum: Number,
    gain: Number,
    nesterov: Number,
    has_momentum: bool,
) -> tuple[Number, ...]:
    if has_momentum:
        buffer = buffer * momentum + gain * grad
        grad = where(nesterov != 0, grad + momentum * buffer, buffer)
    return weight - lr * grad, buffer


RULE = Rule(
    name="sgd",
    optimizers=(SGD,),
    state=("momentum_buffer",),
    switches={"momentum": "momentum_buffer"},
    options=lambda group: (group["lr"], group["momentum"], group["dampening"], group["nesterov"]),
    coefficients=coefficients,
    update=update,
    counts_steps=False,
)
