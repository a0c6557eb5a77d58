"""A step that is part of Accelerate's `save_state` and `load_state`. docs/accelerate.md has the recipes."""

import inspect
from typing import Any

from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer

from ampstep.compat import frameworks
from ampstep.errors import UnsupportedError
from ampstep.integrations.accelerate.checkpoints import Checkpoints
from ampstep.integrations.driven_step import DrivenStep
from ampstep.step import OptimizerStep

__all__ = ["prepare_step"]


def prepare_step(
    accelerator: Accelerator,
    optimizer: Optimizer | list[Optimizer] | tuple[Optimizer, ...],
    model: nn.Module | None = None,
    **step_options: Any,
) -> OptimizerStep:
    """Builds an `OptimizerStep` that `accelerator.save_state` and `load_state` save and load with the rest.

    The accelerator keeps the step, and so its masters, until `free_memory()` or the next step on that optimizer.

    Args:
        accelerator: The `Accelerator` that has prepared the optimizer and the model.
        optimizer: What `accelerator.prepare` has returned for the optimizer, or a list of such.
        model: What it has returned for the model.
        step_options: `OptimizerStep`'s other arguments. `accumulation_steps` is by default the accelerator's
            `gradient_accumulation_steps`.
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"prepare_step's first argument must be the Accelerator, got {type(accelerator).__name__}.")
    if "load_kwargs" not in inspect.signature(type(accelerator).load_state).parameters:
        raise UnsupportedError(
            "prepare_step needs Accelerate 1.8 or later. Upgrade it, or use ampstep.optim or a plain OptimizerStep, "
            "whose masters are saved with the optimizer."
        )
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    frameworks.refuse_unsupported(optimizers, model)
    if not all(each in frameworks.prepared_optimizers(accelerator) for each in optimizers):
        raise ValueError(
            "prepare_step needs an optimizer that this accelerator has prepared, since save_state saves no other. Pass "
            "what accelerator.prepare(model, optimizer) returns, and prepare them again after free_memory()."
        )
    step_options.setdefault("accumulation_steps", accelerator.gradient_accumulation_steps)
    step = DrivenStep(optimizers, model, **step_options)
    Checkpoints.of(accelerator).add(step, optimizers[0])
    return step
