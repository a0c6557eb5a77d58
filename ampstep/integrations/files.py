"""The step's file in a framework's checkpoint folder, and loading from files that are mapped."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ampstep._log import logger
from ampstep.checkpoint.checkpointer import checked_run
from ampstep.errors import CheckpointError

_SAVED_WITH = "saved_with"


def write_step_file(state: Mapping[str, Any], folder: str | Path, number: int = 0) -> None:
    """Writes the state of the step whose first optimizer has that number. The optimizer must have been saved."""
    path = _numbered(folder, "ampstep.pt", number)
    path.unlink(missing_ok=True)  # A run that has loaded the old file may still have it mapped.
    torch.save({**state, _SAVED_WITH: _fingerprint(folder, number)}, path)


def read_step_file(folder: str | Path, number: int = 0) -> Any:
    """The step's state, or `None` if a script without that step has saved the folder. Its tensors are mapped."""
    if not (path := _numbered(folder, "ampstep.pt", number)).exists():
        return None
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # torch raises another kind for each way in which a file can be wrong.
        raise CheckpointError(
            f"{path} cannot be read ({type(error).__name__}: {str(error)[:200]}). Resume from another checkpoint, "
            "or delete that file to go on without the masters' low bits and the hooks' state."
        ) from error
    checked_run(state)
    if state.get(_SAVED_WITH) in (None, _fingerprint(folder, number)):
        return state
    logger.warning(
        f"{path} was not saved with the optimizer's file beside it, so it is ignored. A script without the step "
        "has saved into that folder since, and the run goes on from that script's files."
    )
    return None


def _numbered(folder: str | Path, name: str, number: int) -> Path:
    return Path(folder, name.replace(".", f"_{number}.") if number else name)


def _fingerprint(folder: str | Path, number: int) -> str:
    """Tells one save of an optimizer from another. Its file ends with checksums, and a sharded one's with an id."""
    digest = hashlib.sha256()
    files = [_numbered(folder, name, number) for name in ("optimizer.bin", "optimizer.pt")]
    for path in filter(Path.exists, (*files, Path(folder, f"optimizer_{number}", ".metadata"))):
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 2**16))
            digest.update(file.read())
    return digest.hexdigest()


def unmap(holder: Any) -> None:
    """Copies the tensors in nested dicts and lists that still lie in a file. Saving over it would crash the run."""
    for key, each in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(each, dict | list):
            unmap(each)
        elif isinstance(each, Tensor) and _may_be_mapped(each):
            holder[key] = each.clone()


def _may_be_mapped(tensor: Tensor) -> bool:
    if not tensor.is_cpu or isinstance(tensor, torch.nn.Parameter):
        return False
    return type(tensor) is not Tensor or tensor.is_sparse or not tensor.untyped_storage().resizable()
