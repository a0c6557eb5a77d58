"""`ampstep.pt` in Trainer's checkpoint folders, and reading the optimizer's file without a second copy in memory."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from ampstep._log import logger
from ampstep.integrations.step_file import STEP_FILE, read_step_file

MARK = "ampstep_save"
"""The key under which `ampstep.pt` and `trainer_state.json` name the save that wrote them.

Any Trainer that saves into a folder rewrites the second file, but may leave the first. Files of earlier releases have
no mark.
"""


def marks_in(trainer_state: Any) -> Any:
    """The only dict in Trainer's state that takes further keys, so that the stock Trainer can still load it."""
    return trainer_state.stateful_callbacks


def read_step_state(folder: str) -> Any:
    """The contents of `ampstep.pt`, or `None` if it is missing or was not saved with the folder's other files."""
    if not (path := Path(folder, STEP_FILE)).exists():
        return None
    state = read_step_file(path)
    if isinstance(state, Mapping) and MARK in state and (record := Path(folder, TRAINER_STATE_NAME)).exists():
        marks = json.loads(record.read_text(encoding="utf-8")).get("stateful_callbacks") or {}
        if marks.get(MARK) != state[MARK]:
            logger.warning(
                f"{path} is ignored, because it is from another run than the {TRAINER_STATE_NAME} beside it. The "
                "masters start from the saved weights, without low bits. Give each run an output_dir of its own."
            )
            return None
    return state


def has_optimizer_files(folder: str) -> bool:
    return all(Path(folder, name).is_file() for name in (OPTIMIZER_NAME, SCHEDULER_NAME))


def load_compact_optimizer(optimizer: Any, scheduler: Any, folder: str) -> None:
    """Maps the optimizer's file. Trainer would read all of it at once, and on several GPUs onto the device."""
    saved = torch.load(Path(folder, OPTIMIZER_NAME), map_location="cpu", weights_only=True, mmap=True)
    mapped = {each.untyped_storage().data_ptr() for _, _, each in _tensors_in(saved)}
    optimizer.load_state_dict(saved)
    # torch keeps the tensors that need no conversion, and a later save may overwrite their file.
    for holder, key, each in _tensors_in([optimizer.state, optimizer.param_groups]):
        if each.numel() and each.untyped_storage().data_ptr() in mapped:
            holder[key] = each.clone()
    scheduler.load_state_dict(torch.load(Path(folder, SCHEDULER_NAME), weights_only=True))


def _tensors_in(holder: Any) -> list[tuple[Any, Any, Tensor]]:
    """Each plain tensor in nested dicts and lists, with the dict or list that has it and its key there."""
    found = []
    for key, each in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(each, dict | list):
            found += _tensors_in(each)
        elif type(each) is Tensor and each.layout is torch.strided:
            found.append((holder, key, each))
    return found
