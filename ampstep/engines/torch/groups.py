"""Showing an optimizer only some of its parameters, so that several calls of its `step()` make one update."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor
from torch.optim import Optimizer


@contextmanager
def in_parts(optimizer: Optimizer) -> Iterator[Callable[..., None]]:
    """Yields a function that gives each group the parameters and any options for the next `step()`, until the end.

    A group that gets none is hidden, since some `step()`s fail on an empty one. The others also get their entries back,
    so a count that `step()` keeps there rises once in all.
    """
    shown, groups = optimizer.param_groups, list(optimizer.param_groups)
    before = [dict(group) for group in groups]

    changed = {"params"}

    def show(members: Sequence[list[Tensor]], **options: object) -> None:
        shown.clear()
        changed.update(options)
        for group, entries, parameters in zip(groups, before, members, strict=True):
            if parameters:
                group.clear()
                group.update(entries, params=parameters, **options)
                shown.append(group)

    try:
        yield show
    finally:
        shown[:] = groups
        for group, entries in zip(groups, before, strict=True):
            group.update({name: entries[name] for name in changed & entries.keys()})
