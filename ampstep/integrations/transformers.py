"""`transformers.Trainer` with the step inside. docs/trainer.md tells what changes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback

from ampstep.compat import frameworks, torch_internals, trainer_internals
from ampstep.errors import CheckpointError, UnsupportedError
from ampstep.integrations.driven_step import BeforeUpdate, DrivenStep, checked_options, has_own_clipping, overrides
from ampstep.integrations.patching import intercepted
from ampstep.result import StepResult
from ampstep.step import OptimizerStep
from ampstep.tensors.precision import HALF_DTYPES

__all__ = ["AmpStepMixin", "AmpStepTrainer"]

_FILE = "ampstep.pt"
_TRAINERS_OWN = {
    "accumulation_steps": "TrainingArguments(gradient_accumulation_steps=...)",
    "scheduler": "TrainingArguments(lr_scheduler_type=...), or Trainer's optimizers=(optimizer, scheduler)",
}

# The mixin always precedes a Trainer, so the type checker may take it for one.
if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object


class AmpStepMixin(_Base):
    """Puts the step inside any subclass of `Trainer`: `class Mine(AmpStepMixin, Seq2SeqTrainer): pass`.

    It takes that class's arguments, and `step_options`, a dict of `OptimizerStep`'s.
    """

    def __init__(self, *args: Any, step_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        trainer_internals.check_version()
        self._ampstep_options = checked_options({} if step_options is None else step_options, _TRAINERS_OWN)
        self._ampstep_run: _Run | None = None
        super().__init__(*args, **kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__[: cls.__mro__.index(AmpStepMixin)]:
            raise TypeError(f"AmpStepMixin must come before the Trainer among the bases of {cls.__name__}.")

    @property
    def step(self) -> OptimizerStep | None:
        """The step, once training has begun."""
        return None if self._ampstep_run is None else self._ampstep_run.step

    # Trainer's public methods.

    def create_accelerator_and_postprocess(self) -> None:
        """Refuses DeepSpeed, FSDP1 and XLA."""
        if self.args.deepspeed or getattr(self.args, "deepspeed_plugin", None):
            raise frameworks.unsupported("DeepSpeed")
        if self.args.device.type == "xla":
            raise frameworks.unsupported("XLA")
        if (getattr(self.args, "fsdp_plugin_args", None) or {}).get("fsdp_version") == 1:
            raise frameworks.unsupported("FSDP1")
        super().create_accelerator_and_postprocess()
        # `accelerate launch` can ask for DeepSpeed or FSDP1 too.
        if self.is_deepspeed_enabled:
            raise frameworks.unsupported("DeepSpeed")
        if self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.fsdp_version == 1:
            raise frameworks.unsupported("FSDP1")

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Begins a window, and drops an open one that a callback has cut short."""
        if self.step is not None and self.step.pending:
            self.step.discard()
        return super().get_batch_samples(*args, **kwargs)

    def autocast_smart_context_manager(self, *args: Any, **kwargs: Any) -> AbstractContextManager[Any]:
        """The step's autocast, if a precision was asked for that Accelerate does not provide."""
        if self._ampstep_run is not None and self._ampstep_run.autocasts:
            return self._ampstep_run.step.autocast()
        return super().autocast_smart_context_manager(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Adds `skips` and `loss_scale` to the training logs."""
        if "loss" in logs and self.step is not None:
            logs.update(skips=self.step.skips, loss_scale=self.step.loss_scale)
        super().log(logs, *args, **kwargs)

    # Trainer's private methods, which `trainer_internals.OVERRIDDEN` lists.

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Keeps 16-bit parameters through a load. PEFT would replace a 16-bit adapter by a new fp32 one."""
        model: Any = self.model
        before = [
            (module, name, parameter, parameter.dtype)
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.dtype in HALF_DTYPES and not torch_internals.is_dtensor(parameter)
        ]
        super()._load_from_checkpoint(*args, **kwargs)
        for module, name, parameter, dtype in before:
            if (loaded := getattr(module, name)).dtype != dtype:
                parameter.data = loaded.data.to(dtype)
                setattr(module, name, parameter)

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        """One attempt at training, which gets a step of its own."""
        self._ampstep_run = None
        with ExitStack() as self._ampstep_exit:
            return super()._inner_training_loop(batch_size, *args, **kwargs)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._ampstep_begin()
        return prepared

    def _clip_grad_norm(self, model: Any) -> None:
        """Does nothing, since the step has clipped."""

    def _get_grad_norm(self, model: Any, grad_norm: Tensor | None = None) -> float:
        """Trainer calls this after a window's last `training_step`, and logs the result."""
        assert self._ampstep_run is not None
        return self._ampstep_run.close_window()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with _bare_optimizer_under_fsdp(self, saves=True):
            super()._save_optimizer_and_scheduler(output_dir)
        if (run := self._ampstep_run) is not None and (self.args.should_save or run.step.saves_collectively):
            state = run.step.state_beside_optimizer()
            if self.args.should_save and (self.args.process_index == 0 or not run.step.saves_collectively):
                torch.save(state, Path(output_dir, _FILE))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        run = self._ampstep_begin()  # The step must exist first, or torch would round the state to 16 bits.
        with _bare_optimizer_under_fsdp(self, saves=False):
            super()._load_optimizer_and_scheduler(checkpoint)
        if not (path := Path(checkpoint, _FILE)).exists():  # The stock Trainer saved this checkpoint.
            return
        try:
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except Exception as error:  # torch raises another kind for each way in which a file can be wrong.
            raise CheckpointError(
                f"{path} cannot be read ({type(error).__name__}: {str(error)[:200]}). Resume from another checkpoint, "
                "or delete that file to go on without the masters' low bits and the hooks' state."
            ) from error
        run.step.load_beside_optimizer(state)

    def _ampstep_begin(self) -> "_Run":
        """Builds this attempt's step, unless it exists. The model must be wrapped, and the optimizer made."""
        if self._ampstep_run is None:
            self._ampstep_run = _Run(self, self._ampstep_options, self._ampstep_exit)
        return self._ampstep_run


class AmpStepTrainer(AmpStepMixin, Trainer):
    """`transformers.Trainer` with the step inside. It takes Trainer's arguments, and `step_options` for the step."""


class _Run:
    """One call of `train()`. Trainer's loop runs as ever, but its backward passes go to the step.

    The update happens in a window's last backward pass, so the loop's own `optimizer.step()` has nothing to do.
    """

    def __init__(self, trainer: Any, options: Mapping[str, Any], stack: ExitStack) -> None:
        self._trainer, self._optimizer = trainer, frameworks.bare_optimizer(trainer.optimizer)
        self._result: StepResult | None = None
        self._has_told_callbacks = False
        self._mode: str | None = None
        chosen = self._with_arguments(dict(options))
        self.step = DrivenStep(self._optimizer, trainer.model_wrapped, **chosen)
        if self.step.reevaluates:
            name = type(self._optimizer).__name__
            raise UnsupportedError(f"{name} re-evaluates the loss, and Trainer has no closure. Use another optimizer.")
        # Otherwise the forward pass is the stock Trainer's: under Accelerate's autocast, or in the weights' dtype.
        self.autocasts = chosen["precision"] not in ("auto", "fp32") and not trainer.accelerator.native_amp
        stack.callback(self.step.discard)
        stack.enter_context(intercepted(trainer.accelerator, "backward", self._backward))
        stack.enter_context(intercepted(trainer.optimizer, "step", lambda *_, **__: None))
        stack.enter_context(intercepted(trainer.callback_handler, "on_pre_optimizer_step", self._tell_callbacks_once))
        for mode in ("train", "eval") if hasattr(self._optimizer, "eval") else ():
            stack.enter_context(intercepted(trainer.optimizer, mode, partial(self._switch, mode)))

    def _with_arguments(self, options: dict[str, Any]) -> dict[str, Any]:
        """Fills in what `TrainingArguments` say."""
        accelerator, args = self._trainer.accelerator, self._trainer.args
        asked = "fp16" if args.fp16 else "bf16" if args.bf16 else accelerator.mixed_precision
        options.setdefault("precision", asked if asked in ("fp16", "bf16") else "auto")
        options.setdefault("loss_scale", accelerator.scaler)
        clips = not has_own_clipping(options) and args.max_grad_norm is not None and args.max_grad_norm > 0
        callbacks = self._trainer.callback_handler.callbacks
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

    def _switch(self, mode: str, switch: Callable[[], None]) -> None:
        """Calls a schedule-free optimizer's `train()` or `eval()`, which writes weights and so needs the masters."""
        with self.step.fp32_weights() if mode != self._mode else ExitStack():
            switch()
        self._mode = mode


@contextmanager
def _bare_optimizer_under_fsdp(trainer: Any, *, saves: bool) -> Iterator[None]:
    """Gives Trainer the bare optimizer while it saves or loads under FSDP.

    torch calls `step()` on an optimizer that has no state, to have some to save or to load into.
    Accelerate 1.15 would give it the wrapper, whose `step()` is switched off.
    """
    if not trainer.is_fsdp_enabled:
        yield
        return
    wrapper, trainer.optimizer = trainer.optimizer, frameworks.bare_optimizer(trainer.optimizer)
    had_state = bool(trainer.optimizer.state)
    try:
        yield
    finally:
        if saves and not had_state:  # Otherwise Adam would count that call as its first update.
            trainer.optimizer.state.clear()
        trainer.optimizer = wrapper


def _other_backward() -> UnsupportedError:
    return UnsupportedError(
        "training_step must call self.accelerator.backward(loss) exactly once, with no other arguments, for the step "
        "to count the micro-batch. Add up the losses, and make one call."
    )
