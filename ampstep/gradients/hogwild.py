"""Hogwild and A3C: gradients come from a worker's own model, and the optimizer updates one that all workers share."""

import torch
from torch import Tensor, nn

from ampstep.gradients.accumulator import Accumulator
from ampstep.gradients.native import NativeBackend
from ampstep.gradients.window import Window
from ampstep.tensors import multi_tensor
from ampstep.weights.names import model_names
from ampstep.weights.parameters import ParameterSet


def pair_up(shared_model: nn.Module, model: nn.Module | None) -> dict[Tensor, Tensor]:
    """Maps each parameter of the shared model to the worker's parameter of the same name."""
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
    """Pushes a worker's gradients to the shared model, and pulls its weights after each update."""

    def __init__(self, parameters: ParameterSet, accumulator: Accumulator, pairs: dict[Tensor, Tensor]) -> None:
        super().__init__(parameters, accumulator)
        self._pairs = pairs
        self.after_update()

    def check(self) -> None:
        check_pairs(self._parameters, self._pairs)

    def deliver(self, window: Window) -> None:
        window.sums = {slot: total.to(slot.parameter.device) for slot, total in window.sums.items()}

    def after_update(self) -> None:
        with torch.no_grad():
            multi_tensor.copy_(list(self._pairs.values()), list(self._pairs))
