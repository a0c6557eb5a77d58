"""A hook for the user's models and optimizers that does not tie their life to the step's."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.hooks import RemovableHandle


class WeakHook:
    """Calls a method while its object lives. A copy, as made by `deepcopy(model)` or pickle, does nothing."""

    def __init__(self, method: Callable[..., Any] | None = None) -> None:
        self._method = None if method is None else weakref.WeakMethod(method)

    def __call__(self, *args: Any) -> Any:
        method = None if self._method is None else self._method()
        return None if method is None else method(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WeakHook, ()


def remove_with(owner: object, handle: RemovableHandle) -> None:
    weakref.finalize(owner, handle.remove)
