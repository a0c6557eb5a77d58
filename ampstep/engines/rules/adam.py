"""Adam (Kingma and Ba, arXiv:1412.6980), with AdamW's decay (arXiv:1711.05101) and AMSGrad."""

import torch
from torch.optim import Adam, AdamW

from ampstep.engines.rules.base import Rule, divide, power, relu, sqrt
from ampstep.storage.paired_moments import Step
from ampstep.tensors.elementwise import Number, where
from ampstep.tensors.transfers import unread
from ampstep.weights.parameters import Group


def coefficients(step: Number, lr: Number, beta1: Number, beta2: Number, eps: Number) -> tuple[Number, ...]:
    step_size = lr / (1 - power(beta1, step))
    unbias = 1 / sqrt(1 - power(beta2, step))
    # How far a first moment moves a weight in all later updates, for `pairs.settled`. Their bias corrections are about
    # that of five updates from now.
    later_steps = lr * beta1 / (1 - beta1) / (1 - power(beta1, step + 5))
    # It moves no weight more than twice as far as Adam can, which the inequality of Cauchy and Schwarz bounds.
    longest = 2 * lr * (1 - beta1) * sqrt(beta2 / ((1 - beta2) * (relu(beta2 - beta1 * beta1) + 1e-12)))
    return 1 - beta1, beta2, 1 - beta2, step_size, unbias, eps, later_steps, longest


def update(
    weight: Number,
    grad: Number,
    exp_avg: Number,
    exp_avg_sq: Number,
    max_exp_avg_sq: Number,
    gain1: Number,
    beta2: Number,
    gain2: Number,
    step_size: Number,
    unbias: Number,
    eps: Number,
    later_steps: Number,
    longest: Number,
    amsgrad: bool,
) -> tuple[Number, ...]:
    exp_avg = exp_avg + (grad - exp_avg) * gain1
    exp_avg_sq = exp_avg_sq * beta2 + gain2 * grad * grad
    mean_square = exp_avg_sq
    if amsgrad:
        max_exp_avg_sq = where(max_exp_avg_sq > exp_avg_sq, max_exp_avg_sq, exp_avg_sq)
        mean_square = max_exp_avg_sq
    direction = divide(exp_avg, sqrt(mean_square) * unbias + eps)
    return weight - step_size * direction, exp_avg, exp_avg_sq, max_exp_avg_sq


def may_pair(group: Group) -> bool:
    """With a longer momentum, paying its error at once would shake the weights more than the update moves them."""
    beta1, beta2 = map(unread, group["betas"])
    are_known = isinstance(beta1, float) and isinstance(beta2, float)
    return are_known and not group["amsgrad"] and bool(beta1 <= 0.9 + 1e-6 and beta1 * beta1 < beta2)


def step_for_pairs(step: float, group: Group) -> Step:
    numbers = (torch.tensor(float(each), dtype=torch.float64, device="cpu") for each in (step, *RULE.options(group)))
    return Step(*map(float, coefficients(*numbers)[3:]))


RULE = Rule(
    name="adam",
    optimizers=(AdamW, Adam),
    state=("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
    squares=("exp_avg_sq", "max_exp_avg_sq"),
    # A running maximum would keep the highest of all rounding errors, both its own and those of the average.
    needs_fp32={"amsgrad": ("exp_avg_sq", "max_exp_avg_sq")},
    needs_16_bits={"amsgrad": ("exp_avg",)},
    may_pair=may_pair,
    switches={"amsgrad": "max_exp_avg_sq"},
    options=lambda group: (group["lr"], *group["betas"], group["eps"]),
    coefficients=coefficients,
    update=update,
    decouples_decay=lambda optimizer, group: group.get("decoupled_weight_decay", type(optimizer) is AdamW),
)
