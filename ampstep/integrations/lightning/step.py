"""The step of one `fit`."""

from collections.abc import Collection
from typing import Any

from torch.optim import Optimizer

from ampstep.compat.torch_internals import local
from ampstep.gradients.closed_window import values_of
from ampstep.integrations.driven_step import DrivenStep
from ampstep.weights.parameters import Slot

STRAY_ADVICE = (
    "Do not call backward() in training_step: add that loss to the one that it returns, with detach() where a head's "
    "gradient is to stop. If those gradients are not meant to train, pass AmpStepPrecision(on_stray_grad='drop')."
)


class LightningStep(DrivenStep):
    """A step with further methods, which are for the plugin and are not public."""

    def __init__(self, optimizer: Optimizer, model: Any, **options: Any) -> None:
        super().__init__(optimizer, model, **options)
        self._inner.micro_batches.strays.advice = STRAY_ADVICE

    def strays(self, but: Collection[Slot]) -> list[Slot]:
        """The slots on which a backward pass outside the step has left a gradient."""
        found = [(slot, grad) for slot in self._inner.parameters.slots if (grad := slot.in_model.grad) is not None]
        return [slot for slot, grad in found if slot not in but and values_of(local(grad)).any()]

    def drop_strays(self) -> None:
        self._inner.micro_batches.strays.drop()
