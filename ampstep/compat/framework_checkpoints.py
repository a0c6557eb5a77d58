"""Noticing that Accelerate or Fabric saves or loads a run in a way that loses the step's masters."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ampstep._log import logger
from ampstep.compat import torch_internals

ACCELERATE_FIX = (
    "Build the step with ampstep.integrations.accelerate.prepare_step, and accelerator.save_state and load_state will "
    "include it. Or save and load step.state_dict() yourself."
)
FABRIC_FIX = "Give fabric.save and fabric.load the step in place of the optimizer: {'model': model, 'step': step}."

_ATTRIBUTE = "_ampstep_checkpoint_watch"


class CheckpointWatch:
    """Warns once if an optimizer of 16-bit weights is saved or loaded between two updates, and its step is not.

    The two may come in either order, so the verdict waits for the next update or for the end of the step.
    """

    def __init__(self, fix: str) -> None:
        self._fix = fix
        self._saw_optimizer = self._saw_step = self._has_warned = False

    @staticmethod
    def of(optimizer: Optimizer, fix: str) -> "CheckpointWatch":
        """All steps on an optimizer share one watch, since any of them may be the one that is saved."""
        watch: CheckpointWatch | None = vars(optimizer).get(_ATTRIBUTE)
        if watch is None:
            watch = vars(optimizer)[_ATTRIBUTE] = CheckpointWatch(fix)
            if torch_internals.takes_hooks(optimizer):
                optimizer.register_state_dict_pre_hook(watch._note_optimizer)
                optimizer.register_load_state_dict_post_hook(watch._note_optimizer)
        watch._saw_optimizer = False  # `prepare` itself saves and loads the optimizer, to move its state.
        return watch

    def _note_optimizer(self, optimizer: Optimizer) -> None:
        if dist.is_available() and dist.is_initialized() and dist.get_rank() != 0:
            return  # Every rank takes the optimizer's state, but the first alone may save the step.
        # Inside `step.fp32_weights()` the weights are fp32, so the model's own state has all their bits.
        trained = (each for group in optimizer.param_groups for each in group["params"] if each.requires_grad)
        self._saw_optimizer |= any(each.dtype in (torch.float16, torch.bfloat16) for each in trained)

    def note_step(self) -> None:
        self._saw_step = True

    def check(self) -> None:
        if self._saw_optimizer and not self._saw_step and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The optimizer was saved or loaded without its step. Such a checkpoint lacks the masters of the 16-bit "
                f"weights, the loss scale and the hooks' state, so a run does not resume exactly from it. {self._fix}"
            )
        self._saw_optimizer = self._saw_step = False


def watch_model_parallel(strategy: object) -> None:
    """Fabric's `ModelParallelStrategy` saves only rank 0's part of a step, and may skip it in silence on loading."""
    if any(kind.__name__ == "ModelParallelStrategy" for kind in type(strategy).__mro__):
        for name in ("save_checkpoint", "load_checkpoint"):
            if name not in vars(strategy):
                vars(strategy)[name] = partial(_warn_of_steps, getattr(strategy, name))


def _warn_of_steps(method: Callable[..., Any], path: Any, state: Any = None, *args: Any, **kwargs: Any) -> Any:
    step_class = torch_internals.loaded("ampstep.step", "OptimizerStep")
    if isinstance(state, Mapping) and any(isinstance(each, step_class) for each in state.values()):
        logger.warning(
            "Under ModelParallelStrategy, fabric.save keeps only rank 0's shards of the step, and fabric.load does not "
            "restore it. Use torch.distributed.checkpoint's save and load on {'model': model, 'step': step}."
        )
    return method(path, state, *args, **kwargs)
