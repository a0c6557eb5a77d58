"""From a decision to changed weights."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ampstep._build import Parts
from ampstep.core.log import annotate
from ampstep.core.norms import Norms, as_tensor, read
from ampstep.engines.base import DeviceCheck, Update
from ampstep.policies.clipping import ClipNorm, Clipper
from ampstep.policies.skipping import Decision

T = TypeVar("T")


def apply_update(parts: Parts, update: Update) -> None:
    _write(parts, parts.updater.prepare(update))


def _write(parts: Parts, action: Callable[[], T]) -> T:
    """If the writes of an update are cut short there is no way back, so the least is to say so."""
    try:
        return action()
    except BaseException as error:
        message = (
            f"{type(error).__name__} interrupted update {parts.tally.updates + 1} as it was being applied. It may be "
            "partial: some weights and optimizer state updated, others not. It is not counted. To be exact, go back to "
            "the last checkpoint."
        )
        annotate(error, message)
        raise


def apply_on_device(parts: Parts) -> Decision | None:
    """Measures and updates without a word from the host in between, and reads the outcome afterwards.

    Returns `None`, with the window as it was, if the host is needed: for hooks, for other ranks, or for anything that
    is not finite.
    """
    window, clipper = parts.access.window, parts.clipper
    by_norm = isinstance(clipper, ClipNorm) and clipper.norm_type == 2
    if not (by_norm or type(clipper) is Clipper) or parts.clip_function is not None:
        return None
    if parts.hooks.before_update or parts.hooks.log_grad_norm or not parts.ranks.is_alone or window.loss_sum is None:
        return None
    gradients = window.take(parts.parameters.slots)
    gradients.unscale = 1 / (window.scale * window.share)
    window.sums = dict(zip(gradients.slots, gradients.tensors, strict=True))
    if (ready := parts.updater.prepare_on_device(gradients)) is None:
        return None
    max_norm, per_group = (clipper.max_norm, clipper.per_group) if isinstance(clipper, ClipNorm) else (math.inf, False)
    squares = as_tensor(parts.meter(gradients), gradients.tensors[0].device)
    check = DeviceCheck(squares, window.loss_sum, gradients.unscale, max_norm, per_group)
    _write(parts, partial(parts.updater.queue, ready, check))
    values = read(squares, window.loss_sum)
    if not all(map(math.isfinite, values)):
        return None
    parts.updater.confirm(ready)
    norms = Norms.of([math.sqrt(square) for square in values[:-1]], (), None, gradients.unscale)
    clipped = clipper._decide(norms, gradients.slots, len(parts.parameters.groups)).clipped
    return Decision(values[-1] / window.share, norms.total, window.weight, clipped=clipped)
