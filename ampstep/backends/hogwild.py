"""Hogwild and A3C: gradients come from a worker's own model, and the optimizer updates one that all workers share."""

import torch
from torch import Tensor, nn

from ampstep.backends.masters import Masters
from ampstep.backends.native import NativeBackend
from ampstep.core import torch_internals
from ampstep.core.gradients import Gradients
from ampstep.core.parameters import ParameterSet, model_names
from ampstep.core.window import Window
from ampstep.engines.selection import Engines


def pair_up(shared_model: nn.Module, model: nn.Module | None) -> dict[Tensor, Tensor]:
    """The worker's parameter for each shared one."""
    if model is None or model is shared_model:
        raise ValueError("shared_model needs model, this worker's own copy of it, which the loss is computed with.")
    own = {name: parameter for parameter, name in model_names(model).items()}
    shared = {name: parameter for parameter, name in model_names(shared_model).items()}
    for name in sorted(own.keys() | shared.keys()):
        if name not in own or name not in shared or own[name].shape != shared[name].shape:
            raise ValueError(f"model and shared_model differ in parameter {name}. Build both the same way.")
    return {parameter: own[name] for name, parameter in shared.items()}


def check_pairs(parameters: ParameterSet, pairs: dict[Tensor, Tensor]) -> None:
    for slot in parameters.slots:
        if slot.parameter not in pairs:
            raise ValueError(
                f"With shared_model, the optimizer must be built on shared_model.parameters(), and {slot.name} is not "
                "among them."
            )


class HogwildBackend(NativeBackend):
    def __init__(
        self, parameters: ParameterSet, engines: Engines, masters: Masters, pairs: dict[Tensor, Tensor]
    ) -> None:
        super().__init__(parameters, engines, masters)
        self._pairs = pairs
        self._pull()

    def check(self) -> None:
        check_pairs(self._parameters, self._pairs)

    def take(self, window: Window) -> Gradients:
        gradients = super().take(window)
        moved = zip(gradients.slots, gradients.tensors, strict=True)
        gradients.tensors = [tensor.to(slot.parameter.device) for slot, tensor in moved]
        return gradients

    def after_update(self) -> None:
        super().after_update()
        self._pull()

    def _pull(self) -> None:
        with torch.no_grad():
            torch_internals.foreach_copy_(list(self._pairs.values()), list(self._pairs))
