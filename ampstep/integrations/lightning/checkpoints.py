"""What the plugin adds to Lightning's saving and loading, so that neither loses the weights' low bits."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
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
from ampstep.tensors.precision import HALF_DTYPES
from ampstep.weights.saved_master import is_rounding

_FROZEN = "ampstep_frozen_weights"


def wrap_saving(trainer: Trainer) -> None:
    """The wrapper lasts, since a Trainer also saves after `fit`. No plugin is told of a save's path or kind."""
    if getattr(trainer.save_checkpoint, "func", None) is not _save:
        vars(trainer)["save_checkpoint"] = partial(_save, trainer, trainer.save_checkpoint)


def _save(
    trainer: Trainer, save: Callable[..., None], filepath: Any, weights_only: Any = None, *args: Any, **kwargs: Any
) -> None:
    step = getattr(trainer.precision_plugin, "step", None)
    with ExitStack() as stack:
        if weights_only:
            widened = partial(_widened, trainer)
            stack.enter_context(intercepted(trainer.strategy, "lightning_module_state_dict", widened))
        elif step is not None:
            path = local_path(filepath)  # Its folder may not exist yet, and making that is rank 0's job.
            stack.enter_context(step.saving_in(path and next(each for each in path.parents if each.is_dir())))
        save(filepath, weights_only, *args, **kwargs)


def _widened(trainer: Trainer, state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The model's state with trained weights in fp32, for a checkpoint that has no other place for their masters."""
    state, wide = state_dict(), dict[Tensor, Tensor]()
    for name, weight in _half_weights(trainer).items() if trainer.is_global_zero else ():
        if name in state and exact(weight).master is not None and not is_dtensor(weight):
            if weight not in wide:
                wide[weight] = exact(weight).read().cpu()
            state[name] = wide[weight]
    return state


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
