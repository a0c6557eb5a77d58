"""How steps find each other, so that two on one model train the same masters. Nothing here keeps one alive."""

import weakref
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_living: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def register(owner: object) -> None:
    _living[id(owner)] = owner


def unregister(owner: object) -> None:
    _living.pop(id(owner), None)


def others(owner: T) -> list[T]:
    """A snapshot, since another thread may build a step meanwhile."""
    return [each for reference in _living.valuerefs() if (each := reference()) is not None and each is not owner]


class Peers(Generic[T]):
    """Those among the others that train some of the same memory. A copy has none, until it finds its own."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[T]] = []

    def add(self, peer: T) -> None:
        self._references = [weakref.ref(each) for each in {*self.living(), peer}]

    def living(self) -> list[T]:
        return [peer for reference in self._references if (peer := reference()) is not None] if self._references else []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Peers, ()
