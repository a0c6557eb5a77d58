"""Walking the autograd graph behind a loss. That takes a microsecond a node, so it is not for every micro-batch."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def nodes_of(loss: Tensor) -> Iterator[Any]:
    waiting: list[Any] = [loss.grad_fn]
    seen = set(waiting)
    while waiting:
        if (node := waiting.pop()) is not None:
            yield node
            fresh = {earlier for earlier, _ in node.next_functions} - seen
            seen |= fresh
            waiting.extend(fresh)
