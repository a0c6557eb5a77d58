"""Schedulers, advanced once per applied update."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

Scheduler = LRScheduler | Callable[[int], object]


def checked_schedulers(scheduler: object) -> list[Scheduler]:
    if scheduler is None:
        return []
    schedulers: list[Any] = list(scheduler) if isinstance(scheduler, Sequence) else [scheduler]
    for each in schedulers:
        if isinstance(each, ReduceLROnPlateau):
            raise ValueError(
                "scheduler is a ReduceLROnPlateau, which needs a metric. Leave it out, and call its step(metric) "
                "after each validation."
            )
        if isinstance(each, type) or not (isinstance(each, LRScheduler) or callable(each)):
            raise TypeError(
                "scheduler must be an LRScheduler, a function of the number of updates, or a sequence of these, got "
                f"{each!r}. Wrap any other kind: lambda updates: other.step()."
            )
    return schedulers


def advance(schedulers: Sequence[Scheduler], updates: int) -> None:
    for scheduler in schedulers:
        if isinstance(scheduler, LRScheduler):
            scheduler.step()
        else:
            scheduler(updates)
