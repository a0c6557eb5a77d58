"""What the plugin adds to Lightning's saving and loading, so that neither loses the weights' low bits."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from ampstep.checkpoint.export import fp32_state_dict
from ampstep.compat.torch_internals import is_dtensor
from ampstep.errors import CheckpointError
from ampstep.integrations.lightning import averaging
from ampstep.integrations.lightning.checkpoint_io import local_path
from ampstep.integrations.patching import intercepted
from ampstep.tensors.layout import place_of
from ampstep.tensors.precision import HALF_DTYPES
from ampstep.tensors.spill import spilled
from ampstep.weights import low_bits
from ampstep.weights.kept import kept_with

_FROZEN = "ampstep_frozen_weights"
"""Where release 0.3.0 has saved the fp32 values of frozen weights."""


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
    """The model's state with its weights' low bits, for a checkpoint that has no other place for them."""
    state = state_dict()
    wanted = {
        name: weight
        for name, weight in _half_weights(trainer).items()
        if trainer.is_global_zero and _is_same(state.get(name), weight)
        if (kept := kept_with(weight)) and (kept.unrounded is not None or kept.stored is not None)
    }
    weights = list(dict.fromkeys(wanted.values()))
    copies = (low_bits.exact_values(each).to("cpu", torch.float32) for each in weights)
    wide = dict(zip(weights, copies if folder is None else spilled(copies, folder), strict=True))
    state.update({name: wide[weight] for name, weight in wanted.items()})
    return state


def _is_same(saved: object, weight: Tensor) -> bool:
    """Whether the state has the weight itself, and not a gathered one or one that the model has worked out."""
    return (
        type(saved) is Tensor and not is_dtensor(weight) and saved.numel() > 0 and place_of(saved) == place_of(weight)
    )


def _half_weights(trainer: Trainer) -> dict[str, Tensor]:
    named = trainer.lightning_module.named_parameters(remove_duplicate=False)
    return {name: each for name, each in named if each.dtype in HALF_DTYPES and not each.is_meta}


def load_low_bits(trainer: Trainer, checkpoint: Mapping[str, Any], step_state: Any, step_loads: bool) -> None:
    """Gives the weights that Lightning has just loaded the checkpoint's low bits, in place of those that they had.

    If `step_loads`, the step is about to load `step_state`, so its masters are left to it.
    """
    if not (weights := _half_weights(trainer)):
        return
    state = averaging.loaded_weights(trainer, checkpoint)
    is_average = state is checkpoint.get("state_dict") and "current_model_state" in checkpoint
    if step_state is not None and not step_loads and not is_average:
        with suppress(CheckpointError):  # A callback may have saved other weights than the step had, as pruning does.
            state = fp32_state_dict(state, step_state)
    state = {**state, **checkpoint.get(_FROZEN, {})}
    for name, weight in weights.items():
        values = state.get(name)
        if is_dtensor(weight) or (isinstance(values, Tensor) and values.shape == weight.shape):
            low_bits.drop_low_bits(weight)
        if isinstance(values, Tensor) and not is_dtensor(weight):
            low_bits.note_rounding(weight, values)
            low_bits.settle(weight)
