"""Checksums for numba's cache. It loads machine code unchecked, so one damaged block would crash every start."""

import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from numba.core.caching import FunctionCache


class CachedFiles:
    """The index and the code that numba keeps for one kernel, with a checksum of them in a file of its own."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._folder = Path(FunctionCache(function).cache_path)
        self._name, self._python = function.__qualname__, f"py{sys.version_info.major}{sys.version_info.minor}"
        self._checksum = self._folder / f"{self._name}.{self._python}.sha256"

    def are_intact(self) -> bool:
        try:
            return self._checksum.read_bytes() == self._digest()
        except OSError:
            return False

    def delete(self) -> None:
        for file in self._files():
            file.unlink(missing_ok=True)

    def record(self) -> None:
        """Writes the checksum of files that are known to be good. A race only costs another compilation."""
        if not self.are_intact():
            draft = self._checksum.with_suffix(f".{os.getpid()}")
            draft.write_bytes(self._digest())
            draft.replace(self._checksum)

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob(f"*.{self._name}-*.{self._python}*.nb[ic]"))

    def _digest(self) -> bytes:
        return hashlib.sha256(b"".join(file.read_bytes() for file in self._files())).hexdigest().encode()
