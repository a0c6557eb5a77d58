"""Holding signals back while tensors are half updated."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

# The C functions: the wrappers in `signal` convert to enums, which costs as much as a small update.
_signal = getattr(signal, "_signal", signal)

# Ctrl-C, and what cluster schedulers send before they pre-empt a job.
_SIGNALS = [int(getattr(signal, name)) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Uninterrupted:
    """A block during which Python's signal handlers wait; they run at its end. A repeated signal does not wait."""

    def __enter__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._held: dict[int, FrameType | None] = {}
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _signal.signal(number, self._hold)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if number in self._held:
            del self._held[number]
            self._handlers[number](number, frame)
        else:
            self._held[number] = frame

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        for number, frame in self._held.items():
            self._handlers[number](number, frame)
