"""Adagrad (Duchi, Hazan and Singer, JMLR 12, 2011)."""

from torch.optim import Adagrad

from ampstep.engines.rules.base import Rule, divide, sqrt
from ampstep.tensors.elementwise import Number


def coefficients(step: Number, lr: Number, lr_decay: Number, eps: Number) -> tuple[Number, ...]:
    return lr / (1 + (step - 1) * lr_decay), eps


def update(weight: Number, grad: Number, squares: Number, lr: Number, eps: Number) -> tuple[Number, ...]:
    squares = squares + grad * grad
    return weight - lr * divide(grad, sqrt(squares) + eps), squares


RULE = Rule(
    name="adagrad",
    optimizers=(Adagrad,),
    state=("sum",),
    squares=("sum",),
    options=lambda group: (group["lr"], group["lr_decay"], group["eps"]),
    coefficients=coefficients,
    update=update,
    initial_state=lambda optimizer: {"sum": optimizer.defaults["initial_accumulator_value"]},
)
