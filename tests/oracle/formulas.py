"""The optimizers of `torch.optim`, from the algorithms in their documentation.

Each takes a weight and its gradient as intervals, updates `state` under torch's own keys, and returns the new weight.
"""

import torch

from tests.oracle.intervals import around, interval


def sgd(p, g, state, options):
    g = _direction(p, g, options)
    if momentum := options["momentum"]:
        if "momentum_buffer" in state:
            state["momentum_buffer"] = momentum * _old(state, "momentum_buffer") + (1 - options["dampening"]) * g
        else:
            state["momentum_buffer"] = g
        g = g + momentum * state["momentum_buffer"] if options["nesterov"] else state["momentum_buffer"]
    return p - options["lr"] * g


def adam(p, g, state, options):
    g = _direction(p, g, options)
    beta1, beta2 = options["betas"]
    count = _count(state)
    if torch.get_default_device().type == "cuda":  # There, torch's fused kernel has the betas and their powers in fp32.
        beta1, beta2 = around(beta1, 2.0**-24), around(beta2, 2.0**-24)
    mean = _average(state, "exp_avg", g, beta1)
    square = _average(state, "exp_avg_sq", abs(g) ** 2, beta2)
    if options["amsgrad"]:
        square = state["max_exp_avg_sq"] = square.at_least(_old(state, "max_exp_avg_sq"))
    return p - options["lr"] * (mean / (1 - beta1**count)) / ((square / (1 - beta2**count)) ** 0.5 + options["eps"])


def adamw(p, g, state, options):
    return adam(p * (1 - options["lr"] * options["weight_decay"]), g, state, {**options, "weight_decay": 0.0})


def rmsprop(p, g, state, options):
    g = _direction(p, g, options)
    _count(state)
    variance = _average(state, "square_avg", abs(g) ** 2, options["alpha"])
    if options["centered"]:
        variance = variance - abs(_average(state, "grad_avg", g, options["alpha"])) ** 2
    change = g / (variance**0.5 + options["eps"])
    if options["momentum"]:
        change = state["momentum_buffer"] = options["momentum"] * _old(state, "momentum_buffer") + change
    return p - options["lr"] * change


def adagrad(p, g, state, options):
    g = _direction(p, g, options)
    lr = options["lr"] / (1 + (_count(state) - 1) * options["lr_decay"])
    state["sum"] = _old(state, "sum") + abs(g) ** 2
    return p - lr * g / (state["sum"] ** 0.5 + options["eps"])


def adamax(p, g, state, options):
    g = _direction(p, g, options)
    beta1, beta2 = options["betas"]
    lr = options["lr"] / (1 - beta1 ** _count(state))
    state["exp_inf"] = (beta2 * _old(state, "exp_inf")).at_least(abs(g) + options["eps"])
    return p - lr * _average(state, "exp_avg", g, beta1) / state["exp_inf"]


FORMULAS = {"SGD": sgd, "Adam": adam, "AdamW": adamw, "RMSprop": rmsprop, "Adagrad": adagrad, "Adamax": adamax}


def _direction(p, g, options):
    g = -g if options["maximize"] else g
    return g + options["weight_decay"] * p if options["weight_decay"] else g


def _old(state, key):
    return interval(state.get(key, 0.0))


def _count(state):
    state["step"] = state.get("step", 0.0) + 1
    return state["step"]


def _average(state, key, value, beta):
    state[key] = beta * _old(state, key) + (1 - beta) * value
    return state[key]
