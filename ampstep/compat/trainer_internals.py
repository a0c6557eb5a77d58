"""Every private name of `transformers.Trainer` and of its Accelerator that the integration relies on.

`AmpStepMixin` overrides the methods in OVERRIDDEN. tests/integrations/test_trainer_internals.py checks each name.
"""

from typing import Any

import transformers

from ampstep.errors import UnsupportedError

SUPPORTED = "transformers 5.3 to 5.27"
OVERRIDDEN = (
    "_load_from_checkpoint",
    "_inner_training_loop",
    "_prepare_for_training",
    "_clip_grad_norm",
    "_get_grad_norm",
    "_save_optimizer_and_scheduler",
    "_load_optimizer_and_scheduler",
    "_load_best_model",
)
AFTER_LOAD = "_issue_warnings_after_load"
"""The method that is given the keys which a load has missed."""


def check_version() -> None:
    """Refuses a Trainer that lacks a method in OVERRIDDEN, since its own clipping or saving would silently stay on."""
    if missing := [name for name in (*OVERRIDDEN, AFTER_LOAD) if not hasattr(transformers.Trainer, name)]:
        raise UnsupportedError(
            f"The Trainer of transformers {transformers.__version__} has no {missing[0]}. ampstep supports "
            f"{SUPPORTED}. With any other, give the stock Trainer optimizer_cls_and_kwargs=(ampstep.optim.AdamW, {{}})."
        )


def is_trainers_own(method: Any) -> bool:
    """Whether no subclass has overridden this bound method."""
    return getattr(method, "__func__", None) is getattr(transformers.Trainer, getattr(method, "__name__", ""), ())


def tell_of_skip(optimizer: Any, skipped: bool) -> None:
    """Sets `accelerator.optimizer_step_was_skipped`, by which Trainer holds its scheduler back."""
    optimizer._is_overflow = skipped
