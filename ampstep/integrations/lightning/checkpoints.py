"""What the plugin adds to Lightning's saving and loading, so that neither loses the weights' low bits."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from torch import Tensor

from ampstep.checkpoint.export import fp32_state_dict
from ampstep.compat.lightning_internals import callbacks_of
from ampstep.compat.torch_internals import is_dtensor, local
from ampstep.errors import CheckpointError
from ampstep.integrations.lightning import averaging
from ampstep.integrations.lightning.checkpoint_io import local_path
from ampstep.integrations.lightning.exact_weights import exact, track
from ampstep.integrations.patching import intercepted
from ampstep.tensors.layout import place_of
from ampstep.tensors.precision import HALF_DTYPES
from ampstep.tensors.spill import spilled
from ampstep.weights.saved_master import is_rounding

_FROZEN = "ampstep_frozen_weights"


def wrap_saving(trainer: Trainer) -> None:
    """The wrapper lasts, since a Trainer also saves after `fit`. No plugin is told of a save's path or kind."""
    if getattr(trainer.save_checkpoint, "func", None) is not _save:
        vars(trainer)["save_checkpoint"] = partial(_save, trainer, trainer.save_checkpoint)


def _save(
    trainer: Trainer, save: Callable[..., None], filepath: Any, weights_only: Any = None, *args: Any, **kwargs: Any
) -> None:
    step, path = getattr(trainer.precision_plugin, "step", None), local_path(filepath)
    # The file's own folder may not exist yet, and making that is rank 0's job.
    folder = path and next(each for each in path.parents if each.is_dir())
    with ExitStack() as stack:
        if weights_only:
            is_tight = step is not None and step.is_compact and trainer.lightning_module.device.type == "cpu"
            widened = partial(_widened, trainer, folder if is_tight else None)
            stack.enter_context(intercepted(trainer.strategy, "lightning_module_state_dict", widened))
        elif step is not None:
            stack.enter_context(step.saving_in(folder))
        save(filepath, weights_only, *args, **kwargs)


def _widened(trainer: Trainer, folder: Path | None, state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The model's state with trained weights in fp32, for a checkpoint that has no other place for their masters.

    With a `folder`, the fp32 copies lie in a temporary file there.
    """
    state = state_dict()
    trained = {
        name: weight
        for name, weight in _half_weights(trainer).items()
        if trainer.is_global_zero and exact(weight).master is not None and _is_same(state.get(name), weight)
    }
    if weights := list(dict.fromkeys(trained.values())):
        copies = (exact(each).read().cpu() for each in weights)
        wide = dict(zip(weights, copies if folder is None else spilled(copies, folder), strict=True))
        state.update({name: wide[weight] for name, weight in trained.items()})
    return state


def _is_same(saved: object, weight: Tensor) -> bool:
    """Whether the state has the weight itself, and not a gathered one or one that the model has worked out."""
    return (
        type(saved) is Tensor and not is_dtensor(weight) and saved.numel() > 0 and place_of(saved) == place_of(weight)
    )


def _half_weights(trainer: Trainer) -> dict[str, Tensor]:
    named = trainer.lightning_module.named_parameters(remove_duplicate=False)
    return {name: each for name, each in named if each.dtype in HALF_DTYPES and not each.is_meta}


def save_frozen(trainer: Trainer, waiting: list[Tensor], checkpoint: dict[str, Any]) -> None:
    """Adds the fp32 values of weights that a callback may unfreeze. Other frozen ones are saved in 16 bits."""
    if any(isinstance(each, BaseFinetuning) for each in callbacks_of(trainer)):
        names = {weight: name for name, weight in _half_weights(trainer).items() if not is_dtensor(weight)}
        known = [each for each in waiting if each in names and (exact(each).values is not None or exact(each).master)]
        checkpoint[_FROZEN] = {names[each]: exact(each).read().cpu() for each in known}


def load_low_bits(trainer: Trainer, checkpoint: Mapping[str, Any], step_state: Any, step_loads: bool) -> None:
    """Gives the weights that Lightning has just loaded the checkpoint's low bits, in place of those that they had.

    If `step_loads`, the step is about to load `step_state`, so its masters are left to it.
    """
    track(trainer.lightning_module)
    if not (weights := _half_weights(trainer)):
        return
    state = averaging.loaded_weights(trainer, checkpoint)
    if step_loads:
        state = {}
    elif step_state is not None and not (state is checkpoint.get("state_dict") and "current_model_state" in checkpoint):
        with suppress(CheckpointError):  # A callback may have saved other weights than the step had, as pruning does.
            state = fp32_state_dict(state, step_state)
    state = {**state, **checkpoint.get(_FROZEN, {})}
    for name, weight in weights.items():
        values = state.get(name)
        if is_dtensor(weight) and not step_loads:
            exact(weight).write(local(weight).float())  # The strategy has loaded the shard, and in 16 bits.
        elif isinstance(values, Tensor) and values.shape == weight.shape and not is_dtensor(weight):
            values, loaded = values.to("cpu", torch.float32), weight.detach().cpu()
            exact(weight).write_low_bits(torch.where(is_rounding(loaded, values, weight.dtype), values, loaded))
