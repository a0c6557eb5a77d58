"""The step's file in a framework's checkpoint folder."""

from pathlib import Path
from typing import Any

import torch

from ampstep.errors import CheckpointError

STEP_FILE = "ampstep.pt"


def read_step_file(path: Path) -> Any:
    """Maps the file, so that its tensors take no memory until they are used."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # torch raises another kind for each way in which a file can be wrong.
        raise CheckpointError(
            f"{path} cannot be read ({type(error).__name__}: {str(error)[:200]}). Resume from another checkpoint, "
            "or delete that file to go on without the masters' low bits and the hooks' state."
        ) from error
