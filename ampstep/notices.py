"""Warnings on the `ampstep` logger."""

import logging

logger = logging.getLogger("ampstep")


class Notices:
    """Says each kind of thing once per step, so that a week's log stays readable."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            logger.warning(message)


def annotate(error: BaseException, message: str) -> None:
    """Logs `message` and attaches it to `error`, whose type is left for the user's handlers to match."""
    logger.error(message)
    error.__notes__ = [*getattr(error, "__notes__", ()), message]
