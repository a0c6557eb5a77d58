"""Hooks on the user's models and optimizers that do not tie their life to the step's."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.hooks import RemovableHandle


class WeakHook:
    """Calls a method while its object lives. A copy, as made by `deepcopy(model)` or pickle, does nothing."""

    def __init__(self) -> None:
        self.reference: Callable[[], Callable[..., Any] | None] = lambda: None

    def __call__(self, *args: Any) -> Any:
        return None if (method := self.reference()) is None else method(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WeakHook, ()


class Registration:
    """Keeps a method registered as a hook for as long as it lives. It survives being copied along with the model."""

    def __init__(self, register: Callable[..., RemovableHandle], method: Callable[..., Any], **options: Any) -> None:
        hook = WeakHook()
        self.__setstate__((hook, register(hook, **options), method))

    def __getstate__(self) -> tuple[WeakHook, RemovableHandle, Any]:
        return self._hook, self._handle, self._hook.reference()

    def __setstate__(self, state: tuple[WeakHook, RemovableHandle, Any]) -> None:
        self._hook, self._handle, method = state
        self._hook.reference = weakref.WeakMethod(method)
        weakref.finalize(self, self._handle.remove)
