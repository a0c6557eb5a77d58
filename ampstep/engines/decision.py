"""The clip factor and the skip, worked out on the device in a few launches."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ampstep.gradients.norms import ANY_NUMBER, NORM_EPSILON, Forecast, NormLimit
from ampstep.tensors.transfers import Download, joined, upload

# Within these bounds, no true gradient comes near HUGE_NORM, and no factor is below TINY_FACTOR.
_SQUARES, _GRAD_SCALES = (0.0, 2.0**90), (2.0**-14, 2.0**99)


class DeviceDecision:
    """Queues the decision and its download. The device applies the update if every number is within its bounds.

    The host reads those very numbers, so it knows what the device has done. Whatever is out of the ordinary is left to
    it: a skip, a sum of squares that overflowed, another rank's flag, or one of the flags in `objections`.
    """

    def __init__(self, forecast: Forecast, limit: NormLimit, objections: Sequence[Tensor]) -> None:
        count, device = len(forecast.slots), forecast.numbers[0].device
        scales, self._positions = _grad_scales(forecast, limit)
        extras = [scales, *([torch.stack(list(objections))] if objections else [])]
        numbers, self._extras = joined([*forecast.numbers, *extras]), len(scales) + len(objections)
        statistics = [] if limit.order == 2 else [ANY_NUMBER] * count
        bounds = [*[_SQUARES] * count, *statistics, *forecast.bounds, *[_GRAD_SCALES] * len(scales)]
        self._bounds = np.array(bounds + [(0.0, 0.0)] * len(objections), dtype=np.float64).T.copy()
        self._objections = len(objections)
        self._download = Download(numbers)

        outside = torch.empty(len(numbers), dtype=torch.float32, device=device)
        torch.ne(numbers.clamp(*upload(self._bounds, torch.float64, device)), numbers, out=outside)
        self.found_inf = outside.max()
        self.scales = scales
        """What the gradients are divided by, in fp64."""

    @staticmethod
    def serves(forecast: Forecast, limit: NormLimit) -> bool:
        # With a `max_norm` below NORM_EPSILON, the host's formula has a special case for a norm of 0.
        devices = set(map(Tensor.get_device, forecast.gradients.tensors))
        return limit.max_norm >= NORM_EPSILON and devices == {forecast.numbers[0].get_device()}

    def scale_of(self, group: int) -> int:
        """Which of the `scales` a parameter group takes."""
        return self._positions.get(group, 0)

    def wait(self) -> tuple[list[float], bool, bool]:
        """The forecast's numbers, whether the device applies the update, and whether there was an objection."""
        values = self._download.wait()
        numbers = np.array(values)
        applies = bool(((self._bounds[0] <= numbers) & (numbers <= self._bounds[1])).all())
        return values[: -self._extras], applies, any(values[len(values) - self._objections :])


def _grad_scales(forecast: Forecast, limit: NormLimit) -> tuple[Tensor, dict[int, int]]:
    """What the gradients are divided by, and with `per_group` which of those each group takes.

    That is `divisor / min(1, max_norm / (norm / divisor + eps))`, where `norm` is still scaled.
    """
    count, measured = len(forecast.slots), forecast.numbers[0]
    divisor = 1 / forecast.gradients.unscale if forecast.divisor is None else forecast.divisor
    if math.isinf(limit.max_norm):
        return divisor.reshape(1) if isinstance(divisor, Tensor) else measured.new_full((1,), divisor), {}
    powers = measured[:count] if limit.order == 2 else measured[count : 2 * count]
    # The slots are ordered by group, so each group's norms are next to each other.
    sizes = Counter(slot.group for slot in forecast.slots) if limit.per_group else {}
    parts = powers.split_with_sizes(list(sizes.values())) if sizes else [powers]
    if math.isinf(limit.order):
        norms = joined([part.amax(0, keepdim=True) for part in parts])
    else:
        norms = joined([part.sum(0, keepdim=True) for part in parts]).pow_(1 / limit.order)
    scales = norms.add_(divisor, alpha=NORM_EPSILON).div_(limit.max_norm).clamp_(min=divisor)
    return scales, {group: position for position, group in enumerate(sizes)}
