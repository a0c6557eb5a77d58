"""Lets Lightning's weight-averaging callbacks work at full precision.

Left alone they would average the 16-bit weights, and round the average whenever they put it into the model.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import Tensor, nn

from ampstep.compat import lightning_internals
from ampstep.compat.lightning_internals import WeightAveraging, average_of, callbacks_of
from ampstep.tensors.precision import HALF_DTYPES
from ampstep.weights.casting import cast_model
from ampstep.weights.low_bits import exact_values, set_exact_values


def average_exactly(trainer: Trainer) -> None:
    """Replaces methods of these callback objects. That lasts, and is harmless with a model that has no masters."""
    for callback in callbacks_of(trainer):
        if (average := average_of(callback)) is None:
            continue
        if any(each.dtype in HALF_DTYPES for each in average.parameters()):
            cast_model(average, torch.float32)
        if isinstance(callback, WeightAveraging):
            averager = lightning_internals.averager_of(callback)
            vars(averager)["update_parameters"] = partial(_update, partial(type(averager).update_parameters, averager))
            vars(callback)[lightning_internals.SWAP_MODELS] = _Swap(callback)
            vars(callback)[lightning_internals.COPY_AVERAGE] = partial(_copy_average, callback)
        elif "update_parameters" not in vars(callback):
            assert isinstance(callback, StochasticWeightAveraging)
            vars(callback)["update_parameters"] = partial(_update_swa, callback.update_parameters)
            if callback.transfer_weights is StochasticWeightAveraging.transfer_weights:
                vars(callback)["transfer_weights"] = _copy_parameters


def load_averages(trainer: Trainer, checkpoint: Mapping[str, Any]) -> None:
    """Loads the averages again. Lightning did so before they were widened, which rounds those of a 16-bit model."""
    for callback in callbacks_of(trainer):
        if (average := average_of(callback)) is None:
            continue
        if isinstance(callback, WeightAveraging):
            state = checkpoint.get("state_dict")
        else:
            state = checkpoint.get("callbacks", {}).get(callback.state_key, {}).get("average_model_state")
        if state is not None:
            average.load_state_dict(state, strict=False)


def loaded_weights(trainer: Trainer, checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of a checkpoint that the model has been given. With `WeightAveraging` there are two to choose from."""
    averages = any(isinstance(each, WeightAveraging) and average_of(each) is not None for each in callbacks_of(trainer))
    key = "current_model_state" if averages and "current_model_state" in checkpoint else "state_dict"
    weights: Mapping[str, Any] = checkpoint.get(key, {})
    return weights


class _ExactModel:
    """What an average reads of a model. It widens one weight at a time, so the device holds no fp32 copy of all."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def parameters(self) -> Iterator[Tensor]:
        return (_wide(each) for each in self._model.parameters())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _wide(weight: Tensor) -> Tensor:
    values = exact_values(weight)
    return values.float() if values.dtype in HALF_DTYPES else values


def _update(update: Callable[..., None], model: nn.Module) -> None:
    update(_ExactModel(model))


def _update_swa(update: Callable[..., None], average: nn.Module, model: nn.Module, *args: Any) -> None:
    update(average, _ExactModel(model), *args)


def _copy_parameters(source: nn.Module, model: nn.Module) -> None:
    for values, weight in zip(source.parameters(), model.parameters(), strict=False):
        set_exact_values(weight, values)


def _pairs(callback: WeightAveraging, model: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor of the average, with the model's."""
    average = average_of(callback)
    assert average is not None
    return zip(*(chain(each.parameters(), each.buffers()) for each in (average, model)), strict=False)


def _copy_average(callback: WeightAveraging, model: nn.Module) -> None:
    for values, weight in _pairs(callback, model):
        set_exact_values(weight, values)


class _Swap:
    """One call gives the model the average, and the next gives it its own weights back. The average is only read."""

    def __init__(self, callback: WeightAveraging) -> None:
        self._callback = callback
        self._own: list[Tensor] | None = None

    def __call__(self, model: nn.Module) -> None:
        pairs = list(_pairs(self._callback, model))
        if self._own is None:
            self._own = [_wide(weight).to(values.device, copy=True) for values, weight in pairs]
            _copy_average(self._callback, model)
            return
        own, self._own = self._own, None
        for values, (_, weight) in zip(own, pairs, strict=True):
            set_exact_values(weight, values)
