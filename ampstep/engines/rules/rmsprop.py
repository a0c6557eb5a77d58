"""RMSprop (Tieleman and Hinton, 2012), and its centred form with momentum (Graves, arXiv:1308.0850)."""

from torch.optim import RMSprop

from ampstep.engines.rules.base import Rule, divide, relu, sqrt
from ampstep.tensors.elementwise import Number


def coefficients(step: Number, lr: Number, alpha: Number, eps: Number, momentum: Number) -> tuple[Number, ...]:
    return lr, alpha, 1 - alpha, eps, momentum


def update(
    weight: Number,
    grad: Number,
    square_avg: Number,
    buffer: Number,
    grad_avg: Number,
    lr: Number,
    alpha: Number,
    gain: Number,
    eps: Number,
    momentum: Number,
    has_momentum: bool,
    centered: bool,
) -> tuple[Number, ...]:
    square_avg = square_avg * alpha + gain * grad * grad
    variance = square_avg
    if centered:
        grad_avg = grad_avg + (grad - grad_avg) * gain
        # Under a steady gradient, rounding can take this below 0. torch then makes the weight NaN.
        variance = relu(square_avg - grad_avg * grad_avg)
    direction = divide(grad, sqrt(variance) + eps)
    if has_momentum:
        buffer = buffer * momentum + direction
        direction = buffer
    return weight - lr * direction, square_avg, buffer, grad_avg


RULE = Rule(
    name="rmsprop",
    optimizers=(RMSprop,),
    state=("square_avg", "momentum_buffer", "grad_avg"),
    squares=("square_avg",),
    # The variance is a small difference of these two. Rounded, it would now and then be 0, and the update huge.
    needs_fp32={"centered": ("square_avg", "grad_avg")},
    switches={"momentum": "momentum_buffer", "centered": "grad_avg"},
    options=lambda group: (group["lr"], group["alpha"], group["eps"], group["momentum"]),
    coefficients=coefficients,
    update=update,
)
