"""Warnings on the `ampstep` logger."""

import logging

logger = logging.getLogger("ampstep")


class Log:
    """Says each kind of thing once per step, so that a week's log stays readable."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self.warn(kind, message)

    def warn(self, kind: str, message: str) -> None:
        """Logs the warning even if its kind was logged before. The caller must avoid repeating itself."""
        self._said.add(kind)
        logger.warning(message)


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note`, which Python 3.10 lacks. The error keeps its type, for the user's handlers to match."""
    error.__notes__ = [*getattr(error, "__notes__", ()), note]


def annotate(error: BaseException, message: str) -> None:
    """Adds a note to an error that leaves damage behind, and logs the note in case a handler swallows the error."""
    logger.error(message)
    add_note(error, message)
