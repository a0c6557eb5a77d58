"""Writing and reading a checkpoint without holding the whole file in memory."""

import os
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from ampstep.integrations.files import save_whole


class StreamingCheckpointIO(TorchCheckpointIO):
    """Lightning's `TorchCheckpointIO`, but a local file is written piece by piece, and is mapped to be read.

    The files are the same, and a save that fails leaves the previous file as it was.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """Writes a temporary file beside `path`, and then renames it."""
        if storage_options is not None or (target := local_path(path)) is None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        save_whole(checkpoint, target)

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> dict[str, Any]:
        """Returns tensors that are read from the file as they are used."""
        source = local_path(path)
        # Windows cannot replace or delete a file that is mapped.
        if source is None or os.name == "nt" or not zipfile.is_zipfile(source):
            return super().load_checkpoint(path, map_location, weights_only)
        checkpoint: dict[str, Any] = torch.load(source, map_location, weights_only=weights_only, mmap=True)
        return checkpoint


def local_path(path: object) -> Path | None:
    """The path on this machine, or `None` for a URL."""
    text = str(path)
    return None if "://" in text or text.startswith("file:") else Path(text).expanduser().absolute()
