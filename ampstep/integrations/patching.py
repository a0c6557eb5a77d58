"""Standing in for a method of a framework's object, for as long as training lasts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any


@contextmanager
def intercepted(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Makes `owner.name(...)` call `replacement(original, ...)` inside the block, for this one object only."""
    own, original = vars(owner).get(name), getattr(owner, name)
    vars(owner)[name] = update_wrapper(partial(replacement, original), original)
    try:
        yield
    finally:
        if own is None:
            del vars(owner)[name]
        else:
            vars(owner)[name] = own
