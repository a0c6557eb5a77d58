"""The table of numbers that a fused update reads: a flat list, with a row for each group of the optimizer."""

import math

from torch import Tensor

from ampstep.engines.base import Update, kept_share
from ampstep.engines.rules.base import MAX_OPTIONS, Rule
from ampstep.tensors.transfers import unread

# The columns. A kernel computes `g = clamp(FACTOR · grad, ±LIMIT)`, `p *= KEEP` and `g += L2 · p`, and then runs the
# rule, whose own options begin at OWN.
FACTOR, LIMIT, KEEP, L2, OWN = range(5)
OPTION_COLUMNS = OWN + MAX_OPTIONS

_PADDING = (0.0,) * MAX_OPTIONS


def option_table(update: Update, rule: Rule) -> list[float | Tensor]:
    """The table for one optimizer's update. An entry that depends on an option on a GPU is a tensor there."""
    (optimizer,), parameters = update.optimizers, update.parameters
    rows: list[float | Tensor] = []
    limit = math.inf if update.limit is None else update.limit
    for index in parameters.group_indices[optimizer]:
        group = parameters.groups[index]
        if update.decay is not None:
            keep, l2 = kept_share(group, update.decay[index]), 0.0
        elif rule.decouples_decay(optimizer, group):
            keep, l2 = kept_share(group, float(group["weight_decay"])), 0.0
        else:
            keep, l2 = 1.0, float(group["weight_decay"])
        factor = -update.factors[index] if group["maximize"] else update.factors[index]
        own = rule.options(group)
        rows += (factor, limit, keep, l2, *map(unread, own), *_PADDING[len(own) :])
    return rows
