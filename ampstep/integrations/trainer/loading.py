"""Mending what Trainer does to the model's weights as it shards them, or loads a checkpoint's into them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import accelerate
import torch
from transformers import PreTrainedModel

from ampstep.checkpoint.checkpointer import checked_run
from ampstep.compat import torch_internals, trainer_internals
from ampstep.integrations.files import read_step_file
from ampstep.integrations.patching import intercepted
from ampstep.tensors.precision import HALF_DTYPES
from ampstep.weights import low_bits


def keeping_16_bits(trainer: Any, checkpoint: str | None) -> AbstractContextManager[None]:
    """Around FSDP2's wrapping, where Accelerate would make bf16 weights fp32 under `bf16=True`, as TRL has it.

    A run whose checkpoint has no masters is left to that, since its weights may have been fp32.
    """
    trained = {each.dtype for each in trainer.model.parameters() if each.requires_grad}
    if not trainer.is_fsdp_enabled or trained != {torch.bfloat16} or trainer.accelerator.mixed_precision != "bf16":
        return nullcontext()
    if checkpoint and not any(each["master_for"] for each in _saved_parameters(checkpoint)):
        return nullcontext()
    return intercepted(accelerate.accelerator, "fsdp2_prepare_model", _without_widening)


def _saved_parameters(checkpoint: str) -> Any:
    return () if (state := read_step_file(checkpoint)) is None else checked_run(state)["parameters"]


def _without_widening(prepare: Callable[..., Any], accelerator: Any, model: Any) -> Any:
    return prepare(_WithoutMixedPrecision(accelerator), model)


class _WithoutMixedPrecision:
    mixed_precision = "no"

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)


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
