"""The trial of `decide`, which works out each tensor's numbers for the update, the clip factor and the skip."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ampstep.engines import plan
from ampstep.engines.options import FACTOR, KEEP, L2, LIMIT, OWN
from ampstep.engines.rules.base import Rule
from ampstep.engines.triton import kernels, launches
from ampstep.engines.triton.trial.scratch import Scratch, compare, doubles, uniform

# This many tensors make the kernel's loop take a second turn.
_TENSORS = 131
_UNSCALE, _MAX_NORM, _EPSILON = 0.25, 1.5, 0.125
# These are the option table's rows for two groups. Any rule can take them as its own options.
_GROUPS = [
    (_UNSCALE, 1.25, 0.9375, 0.0625, 0.25, 0.75, 0.875, 0.125),
    (-_UNSCALE, math.inf, 0.5, 0, 0.5, 0.9, 0.999, 0),
]


def coefficients_for(rule: Rule, steps: Tensor, options: Sequence[float]) -> list[Tensor]:
    """The rule's coefficients in fp64, each with the shape of `steps`."""
    return [each.double().expand_as(steps) for each in rule.coefficients(steps, *doubles(options[: rule.option_count]))]


def try_decide(device: torch.device, rule: Rule) -> None:
    # The first two sums of squares belong to another optimizer.
    squares = uniform(2 + _TENSORS, 1, 2, 0).abs().double()
    overflowed = torch.cat([doubles([math.inf]), squares[1:]])

    def by_kernel(per_group: bool) -> list[float]:
        return [kernels.BY_KERNEL.value, _UNSCALE, _MAX_NORM, _EPSILON, per_group, len(squares), 2]

    def clipped(part: Tensor) -> float:
        return _MAX_NORM / (math.sqrt(part.sum()) * _UNSCALE + _EPSILON)

    by_torch = [kernels.BY_TORCH.value, _UNSCALE, 0, 0, 0, 0, 0, 1, 0]
    _try(device, rule, [kernels.BY_HOST.value], squares, math.nan, [1, 1])
    _try(device, rule, by_kernel(False), squares, 1, [clipped(squares)] * 2)
    _try(device, rule, by_kernel(True), squares, 1, [clipped(squares[2::2]), clipped(squares[3::2])])
    _try(device, rule, by_kernel(False), overflowed, 1, None)
    _try(device, rule, by_kernel(False), squares, math.nan, None)
    _try(device, rule, by_torch, doubles([8, 32]), 0, [1 / (32 * _UNSCALE), 1 / (8 * _UNSCALE)])
    _try(device, rule, by_torch, doubles([8, 32]), 1, None)


def _try(
    device: torch.device, rule: Rule, check: list[float], numbers: Tensor, verdict: float, clips: list[float] | None
) -> None:
    """Launches `decide` once. `clips` has the factor that each group should get, or is `None` for a declined update."""
    scratch, index = Scratch(device), np.arange(_TENSORS)
    # A third of the tensors count their steps on the device, a third on the host, and a third not at all.
    counts, on_device, has_none = index**2, index % 3 == 0, index % 3 == 2
    counters = scratch.add(doubles(counts).float(), is_output=True)
    table = np.zeros((plan.ROWS, _TENSORS), np.int64)
    table[plan.GROUP], table[plan.DECAYS], table[plan.FRESH] = index % 2, index % 5 != 0, index % 7 == 0
    table[plan.STEP] = np.where(on_device, counters.data_ptr() + 4 * index, 0)
    host_counts = np.where(has_none, -1, np.where(on_device, 0, counts))
    reals = [scratch.add_table(each, np.float64) for each in (_GROUPS, host_counts, check, numbers.tolist(), [verdict])]
    rows = scratch.add(doubles(np.full((_TENSORS, kernels.ROW_LENGTH.value), -1)).float(), is_output=True)
    placed_table = scratch.add_table(table)
    scratch.run(launches.decide(rule), len(_GROUPS), placed_table, _TENSORS, *reals, rows)

    found, goes = scratch.read(rows).view(_TENSORS, -1), clips is not None
    compare("the decision", found[:, kernels.GO.value], doubles([goes] * _TENSORS))
    compare("the step counts", scratch.read(counters), doubles(counts + (on_device & goes)))
    steps = doubles(np.where(has_none, 2 - table[plan.FRESH], counts + 1))
    for group, (options, clip) in enumerate(zip(_GROUPS, clips or (), strict=goes)):
        own = found[group::2]
        expected = {FACTOR: options[FACTOR] * clip, kernels.SECOND_FACTOR.value: 1, LIMIT: options[LIMIT]}
        for column, value in (expected | {L2: options[L2]}).items():
            compare("the factors", own[:, column], doubles([value] * len(own)))
        compare("the decay", own[:, KEEP], doubles(np.where(table[plan.DECAYS, group::2], options[KEEP], 1)))
        for column, values in enumerate(coefficients_for(rule, steps[group::2], options[OWN:]), OWN):
            compare("the optimizer's coefficients", own[:, column], values)
