"""`transformers.Trainer` with the step inside. docs/trainer.md tells what changes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from ampstep._log import logger
from ampstep.compat import frameworks, trainer_internals
from ampstep.errors import CheckpointError
from ampstep.integrations.driven_step import checked_options
from ampstep.integrations.files import announce_step_file, read_step_file, unmap, write_step_file
from ampstep.integrations.patching import intercepted
from ampstep.integrations.trainer.fresh_hooks import FreshHooks
from ampstep.integrations.trainer.loading import keeping_16_bits, loading_model
from ampstep.integrations.trainer.run import Run
from ampstep.step import OptimizerStep
from ampstep.weights.optimizer_files import has_had_a_step, without_masters

__all__ = ["AmpStepMixin", "AmpStepTrainer"]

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
        self._ampstep_run: Run | None = None
        self._ampstep_fresh_hooks: FreshHooks | None = None
        self._ampstep_has_loaded_model = False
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

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        """A new model, as in each trial of a hyperparameter search, inherits nothing from the last one."""
        self._ampstep_run = None
        if self._ampstep_fresh_hooks is not None:
            self._ampstep_fresh_hooks.restore()
        return super().call_model_init(*args, **kwargs)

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

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        with loading_model(self, resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)
        self._ampstep_has_loaded_model = True

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        """One attempt at training, which gets a step of its own."""
        if self._ampstep_run is not None and self.args.auto_find_batch_size:
            self._ampstep_run.step.let_go_of_ddp()  # Trainer is about to wrap the model again.
        self._ampstep_resumes_from = kwargs.get("resume_from_checkpoint")
        with ExitStack() as self._ampstep_exit:
            return super()._inner_training_loop(batch_size, *args, **kwargs)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if getattr(self.optimizer, "state", None) and has_had_a_step(frameworks.bare_optimizer(self.optimizer)):
                # To place an earlier trainer's optimizer, Accelerate would save and load it, which rounds its state.
                stack.enter_context(intercepted(self.accelerator, "prepare_optimizer", _without_placing))
            stack.enter_context(keeping_16_bits(self, self._ampstep_resumes_from))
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
        if (run := self._ampstep_run) is None:
            super()._save_optimizer_and_scheduler(output_dir)
            return
        with run.step.saving_in(output_dir):
            is_sharded = run.step.saves_collectively
            state = run.step.state_beside_optimizer() if self.args.should_save or is_sharded else {}
            if writes := self.args.should_save and (self.args.process_index == 0 or not is_sharded):
                announce_step_file(output_dir)
            with _bare_optimizer_under_fsdp(self):
                super()._save_optimizer_and_scheduler(output_dir)
            if writes:
                write_step_file(state, output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        last = None if self.step is None else (self.step.updates, self.step.skips)
        step = self._ampstep_begin().step  # The step must exist first, or torch would round the state to 16 bits.
        load = super()._load_optimizer_and_scheduler
        is_stock = trainer_internals.is_trainers_own(load)  # A subclass may have its own way to load.
        paths = [Path(checkpoint, name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if step.is_compact and is_stock and not self.is_fsdp_enabled and all(map(Path.is_file, paths)):
            _load_mapped(self.optimizer, self.lr_scheduler, *paths)
        else:
            with _bare_optimizer_under_fsdp(self), without_masters(step.optimizers):
                load(checkpoint)
        if last is not None and not self._ampstep_has_loaded_model:
            # `auto_find_batch_size` tries again with the weights that the last attempt has left, so their masters stay.
            step.set_counts(*last)
        elif (state := read_step_file(checkpoint)) is not None:
            step.load_beside_optimizer(state)
        elif last is not None and self._ampstep_fresh_hooks is not None:
            self._ampstep_fresh_hooks.restore()
        self._ampstep_has_loaded_model = False

    def _load_best_model(self) -> None:
        """Gives the model the best checkpoint's masters too. The optimizer and the hooks stay as training left them."""
        with loading_model(self, str(self.state.best_model_checkpoint)):
            super()._load_best_model()
        if self._ampstep_run is None or not (step := self._ampstep_run.step).has_masters:
            return
        folder, why = str(self.state.best_model_checkpoint), "It was saved by save_only_model=True or another Trainer."
        try:
            if not self.args.save_only_model and (state := read_step_file(folder)) is not None:
                step.load_masters(state)
                return
        except CheckpointError as error:  # The run is complete, and must not be lost over this.
            why = str(error)
        logger.warning(f"The best model has only the 16 bits of its weights, since {folder} gave no masters. {why}")

    def _ampstep_begin(self) -> Run:
        """Builds this attempt's step, unless it exists. The model must be wrapped, and the optimizer made."""
        last = self._ampstep_run
        if last is not None and last.is_active:
            return last
        if self._ampstep_fresh_hooks is None:
            self._ampstep_fresh_hooks = FreshHooks(self._ampstep_options, copies_states=self.model_init is not None)
        run = self._ampstep_run = Run(self, self._ampstep_options, self._ampstep_exit)
        if last is not None:
            run.step.take_scale_from(last.step)
        return run


class AmpStepTrainer(AmpStepMixin, Trainer):
    """`transformers.Trainer` with the step inside. It takes Trainer's arguments, and `step_options` for the step."""


@contextmanager
def _bare_optimizer_under_fsdp(trainer: Any) -> Iterator[None]:
    """Gives Trainer the bare optimizer while it saves or loads under FSDP.

    torch calls `step()` on an optimizer that has no state, to have some to save or to load into.
    Accelerate 1.15 would give it the wrapper, whose `step()` is switched off.
    """
    if not trainer.is_fsdp_enabled:
        yield
        return
    wrapper, trainer.optimizer = trainer.optimizer, frameworks.bare_optimizer(trainer.optimizer)
    try:
        yield
    finally:
        trainer.optimizer = wrapper


def _without_placing(prepare: Callable[..., Any], optimizer: Any, device_placement: object = None) -> Any:
    return prepare(optimizer, device_placement=False)


def _load_mapped(optimizer: Any, scheduler: Any, optimizer_file: Path, scheduler_file: Path) -> None:
    """Maps the optimizer's file. Trainer would read all of it at once, and on several GPUs onto the device."""
    optimizer.load_state_dict(torch.load(optimizer_file, map_location="cpu", weights_only=True, mmap=True))
    unmap([optimizer.state, optimizer.param_groups])
    scheduler.load_state_dict(torch.load(scheduler_file, weights_only=True))
