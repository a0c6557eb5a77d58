"""Trainer's loop with the step in it."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from ampstep.compat import frameworks, torch_internals, trainer_internals
from ampstep.errors import UnsupportedError
from ampstep.integrations.driven_step import BeforeUpdate, has_own_clipping, overrides
from ampstep.integrations.patching import intercepted
from ampstep.integrations.trainer import averaging
from ampstep.integrations.trainer.step import TrainerStep
from ampstep.result import StepResult


class Run:
    """One attempt at training. Trainer's loop runs as ever, but its backward passes go to the step.

    The update happens in a window's last backward pass, so the loop's own `optimizer.step()` has nothing to do.
    """

    def __init__(self, trainer: Any, options: Mapping[str, Any], stack: ExitStack) -> None:
        self._trainer, optimizer = trainer, frameworks.bare_optimizer(trainer.optimizer)
        self._result: StepResult | None = None
        self._has_told_callbacks = False
        _check_optimizer(trainer, optimizer)
        chosen = self._with_arguments(dict(options))
        self.step = TrainerStep(optimizer, trainer.model_wrapped, **chosen)
        if self.step.reevaluates:
            name = type(optimizer).__name__
            raise UnsupportedError(f"{name} re-evaluates the loss, and Trainer has no closure. Use another optimizer.")
        # Otherwise the forward pass is the stock Trainer's: under Accelerate's autocast, or in the weights' dtype.
        self.autocasts = chosen["precision"] not in ("auto", "fp32") and not trainer.accelerator.native_amp
        self.is_active = True
        stack.callback(self._end)
        stack.enter_context(intercepted(trainer.accelerator, "backward", self._backward))
        stack.enter_context(intercepted(trainer.optimizer, "step", _do_nothing))
        stack.enter_context(intercepted(trainer.callback_handler, "on_pre_optimizer_step", self._tell_callbacks_once))
        for each in filter(_saves_just_in_time, trainer.callback_handler.callbacks):
            # The step cannot be saved in the middle of an update. The callback saves in `on_step_end` instead.
            stack.enter_context(intercepted(each, "on_pre_optimizer_step", _do_nothing))
        averaging.follow_masters(trainer.callback_handler.callbacks, stack)

    def _end(self) -> None:
        self.is_active = False
        self.step.discard()
        self.step.follow_model()  # This frees the gradients' sums, which a retry with a smaller batch needs.

    def _with_arguments(self, options: dict[str, Any]) -> dict[str, Any]:
        """Fills in what `TrainingArguments` say."""
        accelerator, args = self._trainer.accelerator, self._trainer.args
        asked = "fp16" if args.fp16 else "bf16" if args.bf16 else accelerator.mixed_precision
        options.setdefault("precision", asked if asked in ("fp16", "bf16") else "auto")
        options.setdefault("loss_scale", accelerator.scaler)
        clips = not has_own_clipping(options) and args.max_grad_norm is not None and args.max_grad_norm > 0
        callbacks = filterfalse(_saves_just_in_time, self._trainer.callback_handler.callbacks)
        # Gradients go on `.grad` only if a callback looks at them, since that takes time and memory.
        if not any(overrides(each, TrainerCallback, "on_pre_optimizer_step") for each in callbacks):
            return options | ({"max_grad_norm": args.max_grad_norm} if clips else {})
        if clips:
            return options | {"clip": self._clip_and_tell_callbacks}
        return options | {"hooks": [*options["hooks"], BeforeUpdate(self._tell_callbacks)]}

    def _backward(self, _: object, loss: Tensor, **options: Any) -> None:
        """Stands in for `accelerator.backward`. Trainer divides its losses to be summed, but the step takes a mean."""
        trainer, step = self._trainer, self.step
        length = trainer.current_gradient_accumulation_steps
        closes = trainer.accelerator.sync_gradients
        if self._result is not None or closes != (step.pending + 1 == length) or options:
            raise _other_backward()
        result = step.feed(loss * length, closes)
        self._result = result if closes else None

    def close_window(self) -> float:
        result, self._result = self._result, None
        if result is None or result.grad_norm is None:
            raise _other_backward()
        trainer_internals.tell_of_skip(self._trainer.optimizer, result.skipped)
        torch_internals.mark_stepped(self._trainer.optimizer)
        return result.grad_norm

    def _clip_and_tell_callbacks(self, parameters: list[Tensor]) -> None:
        torch.nn.utils.clip_grad_norm_(parameters, self._trainer.args.max_grad_norm)
        self._tell_callbacks()

    def _tell_callbacks(self) -> None:
        trainer = self._trainer
        trainer.control = trainer.callback_handler.on_pre_optimizer_step(trainer.args, trainer.state, trainer.control)
        self._has_told_callbacks = True

    def _tell_callbacks_once(self, tell: Callable[..., Any], args: Any, state: Any, control: Any, **more: Any) -> Any:
        """Drops the loop's own `on_pre_optimizer_step`, which comes after the update, unless the step has made none."""
        has_told, self._has_told_callbacks = self._has_told_callbacks, False
        return control if has_told else tell(args, state, control, **more)


def _check_optimizer(trainer: Any, optimizer: object) -> None:
    """Some optimizers update each weight during the backward pass, where the step never sees the gradient."""
    if trainer.args.optim in ("lomo", "adalomo"):
        raise UnsupportedError(
            "LOMO and AdaLomo run the backward pass themselves, so they cannot work with the step. Use another optim, "
            "with step_options={'storage': '24/8'} if memory is short."
        )
    if isinstance(optimizer, LayerWiseDummyOptimizer):
        raise UnsupportedError(
            "A layerwise optimizer updates the weights during the backward pass, so there would be no masters, no "
            "clipping and no skips. Leave '_layerwise' out of optim."
        )


def _saves_just_in_time(callback: object) -> bool:
    return isinstance(callback, torch_internals.loaded("transformers.trainer_jit_checkpoint", "JITCheckpointCallback"))


def _do_nothing(*_: object, **__: object) -> None:
    pass


def _other_backward() -> UnsupportedError:
    return UnsupportedError(
        "training_step must call self.accelerator.backward(loss) exactly once, with no other arguments, for the step "
        "to count the micro-batch. Add up the losses, and make one call."
    )
