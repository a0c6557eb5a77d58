"""The step's file in a framework's checkpoint folder, and loading from files that are mapped."""

import hashlib
import os
import sys
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from ampstep._log import logger
from ampstep.checkpoint.checkpointer import checked_run
from ampstep.errors import CheckpointError

_SAVED_WITH, _NOTE, _UNFINISHED = "saved_with", "ampstep.txt", ".ampstep-{}.part"


def save_whole(state: object, path: Path) -> None:
    """Writes a file beside `path`, and then renames it. So a failure leaves an earlier file as it was."""
    for leftover in path.parent.glob(_UNFINISHED.format("*")):  # A save that was killed no longer holds its lock.
        with suppress(OSError), leftover.open("r+b") as file:
            _lock(file)
            file.close()
            leftover.unlink()
    unfinished = path.with_name(_UNFINISHED.format(uuid.uuid4().hex))
    try:
        with unfinished.open("wb") as file:
            with suppress(OSError):  # Some file systems have no locks.
                _lock(file)
            torch.save(state, file)
            file.flush()
            if os.name != "nt":
                unfinished.replace(path)
                return
        unfinished.replace(path)
    except (OSError, RuntimeError) as error:
        # torch turns a failed write into an error about a position.
        if not isinstance(cause := error if isinstance(error, OSError) else error.__context__, OSError):
            raise
        raise OSError(cause.errno, f"{cause.strerror}. Nothing was saved", str(path)) from error
    finally:
        unfinished.unlink(missing_ok=True)


def _lock(file: IO[bytes]) -> None:
    """Windows needs no lock, since it deletes no file that is open."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def announce_step_file(folder: str | Path, number: int = 0) -> None:
    """Comes before the optimizer is saved without its masters, so that a save which is killed does not look whole."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    _numbered(folder, _NOTE, number).write_text(
        "The optimizer's file in this folder needs ampstep's, which has its masters.\n"
    )
    _numbered(folder, "ampstep.pt", number).unlink(missing_ok=True)


def write_step_file(state: Mapping[str, Any], folder: str | Path, number: int = 0) -> None:
    """Writes the state of the step whose first optimizer has that number. The optimizer must have been saved."""
    save_whole({**state, _SAVED_WITH: _fingerprint(folder, number)}, _numbered(folder, "ampstep.pt", number))


def read_step_file(folder: str | Path, number: int = 0) -> Any:
    """The step's state, or `None` if a script without that step has saved the folder. Its tensors are mapped."""
    if not (path := _numbered(folder, "ampstep.pt", number)).exists():
        if (note := _numbered(folder, _NOTE, number)).exists():
            raise CheckpointError(
                f"{path} is missing, so that save was cut short or the folder was not copied whole. Resume from "
                f"another checkpoint, or delete {note.name} to go on without the masters and the step's counters."
            )
        return None
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # torch raises another kind for each way in which a file can be wrong.
        raise CheckpointError(
            f"{path} cannot be read ({type(error).__name__}: {str(error)[:200]}). Resume from another checkpoint, "
            f"or delete that file and {_NOTE} to go on without the masters' low bits and the hooks' state."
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
