"""Adam (Kingma and Ba, arXiv:1412.6980), with AdamW's decay (arXiv:1711.05101) and AMSGrad."""

from torch.optim import Adam, AdamW

from ampstep.engines.rules.base import Rule, divide, power, sqrt
from ampstep.tensors.elementwise import Number, where


def coefficients(step: Number, lr: Number, beta1: Number, beta2: Number, eps: Number) -> tuple[Number, ...]:
    step_size = lr / (1 - power(beta1, step))
    unbias = 1 / sqrt(1 - power(beta2, step))
    return step_size, 1 - beta1, beta2, 1 - beta2, unbias, eps


def update(
    weight: Number,
    grad: Number,
    exp_avg: Number,
    exp_avg_sq: Number,
    max_exp_avg_sq: Number,
    step_size: Number,
    gain1: Number,
    beta2: Number,
    gain2: Number,
    unbias: Number,
    eps: Number,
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


RULE = Rule(
    name="adam",
    optimizers=(AdamW, Adam),
    state=("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
    squares=("exp_avg_sq", "max_exp_avg_sq"),
    # A running maximum would keep the highest of all rounding errors, both its own and those of the average.
    needs_fp32={"amsgrad": ("exp_avg_sq", "max_exp_avg_sq")},
    needs_16_bits={"amsgrad": ("exp_avg",)},
    switches={"amsgrad": "max_exp_avg_sq"},
    options=lambda group: (group["lr"], *group["betas"], group["eps"]),
    coefficients=coefficients,
    update=update,
    decouples_decay=lambda optimizer, group: group.get("decoupled_weight_decay", type(optimizer) is AdamW),
)
