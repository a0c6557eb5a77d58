"""Holding signals back while tensors are half updated."""

import ctypes
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident, main_thread
from time import monotonic
from types import FrameType
from typing import Any

# These are the C functions. The wrappers in `signal` convert to enums, which costs as much as a small update.
_signal = getattr(signal, "_signal", signal)

# These are Ctrl-C, and what cluster schedulers send before they pre-empt a job.
_SIGNALS = [int(getattr(signal, name)) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]

# Under a launcher, one Ctrl-C arrives both from the terminal and forwarded. So only a later repeat breaks a block.
_PATIENCE_SECONDS = 2.0

Handler = Callable[[int, FrameType | None], Any]


_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else None
# This is enough room for any platform's `struct sigaction`.
_ACTION_BYTES = 512
# Only the main thread sets handlers, so one buffer for each signal is enough.
_ACTIONS = {number: ctypes.byref(ctypes.create_string_buffer(_ACTION_BYTES)) for number in _SIGNALS}


def _set_handler(number: int, handler: Handler) -> None:
    """Sets the handler that Python calls, and leaves the operating system's handler as it is.

    `signal.signal` also resets the process's own handler and its flags, which are faulthandler's or asyncio's to set.
    """
    action = _ACTIONS[number]
    known = _sigaction is not None and _sigaction(number, None, action) == 0
    try:
        _signal.signal(number, handler)
    finally:
        if _sigaction is not None and known:
            _sigaction(number, action, None)


@contextmanager
def keeping_signal_handlers() -> Iterator[None]:
    """Puts the process's handlers back at the end, for a library that sets its own behind Python's back."""
    if _sigaction is None:
        yield
        return
    actions = {int(number): ctypes.create_string_buffer(_ACTION_BYTES) for number in signal.valid_signals()}
    known = [number for number, action in actions.items() if _sigaction(number, None, action) == 0]
    try:
        yield
    finally:
        for number in known:
            _sigaction(number, actions[number], None)


class Uninterrupted:
    """A block during which Python's signal handlers wait; they run at its end. Blocks may be nested.

    A signal that is repeated after two seconds waits no longer, so that a block that hangs can be broken.
    """

    __slots__ = ("_stand_ins", "held", "holding_in")

    def __enter__(self) -> None:
        self.held: dict[_StandIn, tuple[int, FrameType | None, float]] = {}
        self.holding_in = 0
        self._stand_ins: list[tuple[int, _StandIn]] = []
        if get_ident() != main_thread().ident:
            return
        for number in _SIGNALS:
            handler = _signal.getsignal(number)
            if type(handler) is _StandIn:
                if handler.block.holding_in == os.getpid():
                    continue
                # This stand-in was left behind by a signal that came while the handlers were being swapped.
                handler = handler.handler
            if callable(handler):
                stand_in = _StandIn(self, handler)
                self._stand_ins.append((number, stand_in))
                _set_handler(number, stand_in)
        # This comes last, so that an exception above cannot hold signals for ever. A forked child has another pid.
        self.holding_in = os.getpid()

    def __exit__(self, *_: object) -> None:
        self.holding_in = 0
        try:
            while self._stand_ins:
                number, stand_in = self._stand_ins.pop()
                if _signal.getsignal(number) is stand_in:  # Otherwise user code has set its own handler.
                    _set_handler(number, stand_in.handler)
        finally:
            # The stack calls the handlers in the order of their signals, even if one of them raises.
            with ExitStack() as calls:
                while self.held:
                    stand_in, (number, frame, _since) = self.held.popitem()
                    calls.callback(stand_in.handler, number, frame)


class _StandIn:
    """The handler that holds a signal back during an `Uninterrupted` block. At any other time it passes it on."""

    __slots__ = ("block", "handler")

    def __init__(self, block: Uninterrupted, handler: Handler) -> None:
        self.block, self.handler = block, handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        held = self.block.held
        if self.block.holding_in == os.getpid():
            now = monotonic()
            if now - held.setdefault(self, (number, frame, now))[2] < _PATIENCE_SECONDS:
                return
            del held[self]
        self.handler(number, frame)
