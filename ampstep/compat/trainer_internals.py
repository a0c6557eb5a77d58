"""Every private name of `transformers.Trainer` and of its Accelerator that the integration relies on.

tests/integrations/test_trainer_internals.py checks each one.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

import transformers
from torch import Tensor

from ampstep.errors import UnsupportedError

SUPPORTED = "transformers 5.17 to 5.27"
OVERRIDDEN = (
    "_load_from_checkpoint",
    "_inner_training_loop",
    "_prepare_for_training",
    "_clip_grad_norm",
    "_get_grad_norm",
    "_save_optimizer_and_scheduler",
    "_load_optimizer_and_scheduler",
)


def check_version() -> None:
    """Refuses a Trainer that lacks a method in OVERRIDDEN, since its own clipping or saving would silently stay on."""
    if missing := [name for name in OVERRIDDEN if not hasattr(transformers.Trainer, name)]:
        raise UnsupportedError(
            f"The Trainer of transformers {transformers.__version__} has no {missing[0]}. ampstep supports {SUPPORTED}."
        )


def tell_of_skip(optimizer: Any, skipped: bool) -> None:
    """Sets `accelerator.optimizer_step_was_skipped`, by which Trainer holds its scheduler back."""
    optimizer._is_overflow = skipped


class TrainerEvents(ABC):
    """Turns Trainer's private methods into a few events. It comes before Trainer among a class's bases."""

    @abstractmethod
    def _ampstep_loading_weights(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _ampstep_training(self) -> AbstractContextManager[None]:
        """Wraps one attempt at training."""

    @abstractmethod
    def _ampstep_prepared(self) -> None:
        """Called, perhaps twice, when the model is wrapped and the optimizer made, before its state is loaded."""

    @abstractmethod
    def _ampstep_grad_norm(self) -> float:
        """Called after a window's last `training_step`. Returns the gradient norm for Trainer to log."""

    @abstractmethod
    def _ampstep_optimizer_files(self, saves: bool) -> AbstractContextManager[None]:
        """Wraps Trainer's own saving or loading of the optimizer."""

    @abstractmethod
    def _ampstep_save(self, folder: str) -> None: ...

    @abstractmethod
    def _ampstep_load(self, folder: str) -> None: ...

    def _trainer(self) -> Any:
        return super()

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._ampstep_loading_weights():
            self._trainer()._load_from_checkpoint(*args, **kwargs)

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        with self._ampstep_training():
            return self._trainer()._inner_training_loop(batch_size, *args, **kwargs)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = self._trainer()._prepare_for_training(*args, **kwargs)
        self._ampstep_prepared()
        return prepared

    def _clip_grad_norm(self, model: Any) -> None:
        pass

    def _get_grad_norm(self, model: Any, grad_norm: Tensor | None = None) -> float:
        return self._ampstep_grad_norm()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with self._ampstep_optimizer_files(saves=True):
            self._trainer()._save_optimizer_and_scheduler(output_dir)
        self._ampstep_save(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self._ampstep_prepared()  # The step must exist first, or torch would round the state to 16 bits.
            with self._ampstep_optimizer_files(saves=False):
                self._trainer()._load_optimizer_and_scheduler(checkpoint)
            self._ampstep_load(checkpoint)
