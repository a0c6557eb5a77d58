"""The private names of Lightning's Trainer that the plugin needs. tests/integrations runs into each of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import lightning
from lightning.pytorch import Callback, Trainer, callbacks
from lightning.pytorch.callbacks import StochasticWeightAveraging

# Lightning's own plugins call hooks through these two, which let a hook use `self.log`.
from lightning.pytorch.trainer.call import _call_callback_hooks as call_callback_hooks
from lightning.pytorch.trainer.call import _call_lightning_module_hook as call_module_hook
from torch import nn
from torch.torch_version import TorchVersion

from ampstep.errors import UnsupportedError

__all__ = ["call_callback_hooks", "call_module_hook"]

WeightAveraging: Any = getattr(callbacks, "WeightAveraging", type("Absent", (), {}))
"""It came with Lightning 2.6."""
SWAP_MODELS, COPY_AVERAGE = "_swap_models", "_copy_average_to_current"
"""The methods with which `WeightAveraging` writes to the model."""


def check_version() -> None:
    if TorchVersion(lightning.__version__) < "2.4":
        raise UnsupportedError(
            f"AmpStepPrecision needs Lightning 2.4 or later, and this is {lightning.__version__}. Upgrade it, or "
            "return an optimizer of ampstep.optim from configure_optimizers."
        )


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return list(trainer.callbacks)  # type: ignore[attr-defined]


@contextmanager
def first_callback(trainer: Any, callback: Callback) -> Iterator[None]:
    trainer.callbacks = [callback, *trainer.callbacks]
    try:
        yield
    finally:
        trainer.callbacks = [each for each in trainer.callbacks if each is not callback]


def advancing_schedulers(trainer: Trainer) -> tuple[object, str]:
    """The object and the name of the method that advances the schedulers of an `interval`."""
    return trainer.fit_loop.epoch_loop, "update_lr_schedulers"


def wrappers_of_optimizers(trainer: Trainer) -> list[Any]:
    """What `self.optimizers()` gives a LightningModule."""
    return list(trainer.strategy._lightning_optimizers)


def averager_of(callback: WeightAveraging) -> Any:
    """The callback's `AveragedModel`, or `None` before its first `fit`."""
    return callback._average_model


def average_of(callback: Callback) -> nn.Module | None:
    """The copy of the model in which a callback keeps an average, if it is one that does."""
    if isinstance(callback, WeightAveraging):
        return None if callback._average_model is None else callback._average_model.module
    return callback._average_model if isinstance(callback, StochasticWeightAveraging) else None


def before_worker_returns(trainer: Trainer, function: Callable[[], None]) -> None:
    """Under `ddp_spawn` and `ddp_fork`, calls `function` just before the weights are sent to the main process."""
    launcher: Any = trainer.strategy.launcher
    if hasattr(launcher, "_collect_rank_zero_results"):
        launcher._collect_rank_zero_results = partial(_after, function, launcher._collect_rank_zero_results)


def _after(first: Callable[[], None], then: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    first()
    return then(*args, **kwargs)
