"""The optimizers that the fused engines run themselves, one file each. docs/architecture.md tells how to add one."""

from torch.optim import Optimizer

from ampstep.engines.rules import adagrad, adam, rmsprop, sgd
from ampstep.engines.rules.base import Rule

RULES = (adam.RULE, sgd.RULE, rmsprop.RULE, adagrad.RULE)

RULE_OF: dict[type[Optimizer], Rule] = {optimizer: rule for rule in RULES for optimizer in rule.optimizers}
