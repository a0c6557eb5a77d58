"""Mending what Trainer does as it loads a checkpoint's weights into the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from ampstep.compat import torch_internals, trainer_internals
from ampstep.integrations.patching import intercepted
from ampstep.tensors.precision import HALF_DTYPES
from ampstep.weights import low_bits


@contextmanager
def loading_model(trainer: Any, folder: str) -> Iterator[None]:
    """Around a load, after which the trained weights are to have none of the last run's low bits.

    PEFT would also replace a 16-bit adapter by a new fp32 one that no optimizer has.
    """
    model = trainer.model
    for parameter in model.parameters():
        if parameter.requires_grad:
            low_bits.drop_low_bits(parameter)
    before = [
        (module, name, parameter, parameter.dtype)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.dtype in HALF_DTYPES and not torch_internals.is_dtensor(parameter)
    ]
    with intercepted(trainer, trainer_internals.AFTER_LOAD, partial(_load_converted, model, folder)):
        yield
    for module, name, parameter, dtype in before:
        if (loaded := getattr(module, name)).dtype != dtype:
            parameter.data = loaded.data.to(dtype)
            setattr(module, name, parameter)


def _load_converted(model: Any, folder: str, warn: Callable[[Any], None], result: Any) -> None:
    """Loads the weights that the file has under other keys, as it has one for each expert where the model has one.

    Only `from_pretrained` knows how to convert those, so it loads a second model on the host.
    """
    model = getattr(model, "_orig_mod", model)
    if issubclass(type(model), PreTrainedModel) and result.missing_keys and result.unexpected_keys:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            saved, report = type(model).from_pretrained(
                folder, config=model.config, dtype="auto", output_loading_info=True
            )
        wanted = set(result.missing_keys).difference(report["missing_keys"])
        model.load_state_dict({key: each for key, each in saved.state_dict().items() if key in wanted}, strict=False)
        result = type(result)(list(report["missing_keys"]), list(report["unexpected_keys"]))
    warn(result)
