"""One call of `fit`: turning Lightning's calls into micro-batches and windows."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from ampstep.compat.lightning_internals import (
    advancing_schedulers,
    call_callback_hooks,
    call_module_hook,
    callbacks_of,
    first_callback,
    wrappers_of_optimizers,
)
from ampstep.errors import BackwardError, UnsupportedError, list_names
from ampstep.integrations.driven_step import BeforeUpdate, has_own_clipping, overrides
from ampstep.integrations.files import unmap
from ampstep.integrations.lightning.step import STRAY_ADVICE, LightningStep
from ampstep.integrations.patching import intercepted
from ampstep.policies.clipping import ClipNorm, ClipValue
from ampstep.weights.optimizer_files import without_masters
from ampstep.weights.outside_calls import has_modes, pass_modes_on
from ampstep.weights.parameters import Slot


class _PassingModesOn(Callback):
    """Lightning wraps the optimizer anew just after the step has been built."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for wrapper in wrappers_of_optimizers(trainer):
            pass_modes_on(wrapper, wrapper.optimizer)


class Run:
    """The step and its state during one call of `fit`."""

    def __init__(self, module: LightningModule, optimizer: Optimizer, options: dict[str, Any]) -> None:
        self._module, self.trainer, self.optimizer = module, module.trainer, optimizer
        self._closes = False
        self._weight: Any = None
        self._scale: float | None = None
        """The factor for the loss while an optimizer that re-evaluates runs Lightning's closure, and else `None`."""
        self._on_stray_grad = options.get("on_stray_grad")
        self._strays: list[Slot] = []
        """The slots that a backward pass inside the latest `training_step` has reached, and no returned loss yet."""
        self._reached: set[Slot] = set()
        self._was_skipped = False
        self.has_loaded = False
        """A checkpoint has been loaded, and no micro-batch has run since."""
        if self._is_hooked("on_before_optimizer_step"):
            options["hooks"] = [*options["hooks"], BeforeUpdate(self._call_before_optimizer_step)]
        if not has_own_clipping(options):
            options["clip"] = self._clip()
        self.step = LightningStep(optimizer, self.trainer.strategy.model, **options)
        if self.step.reevaluates and self.trainer.accumulate_grad_batches > 1:
            raise UnsupportedError(f"{type(optimizer).__name__} re-evaluates the loss. Use accumulate_grad_batches=1.")
        # An update inside the last backward pass overlaps DDP's reduction, but would precede `on_after_backward`.
        self._may_update_early = not self._is_hooked("on_after_backward")
        self._exit, self.is_active = ExitStack(), True
        self._exit.enter_context(intercepted(self.trainer.strategy, "training_step", self._training_step))
        self._exit.enter_context(intercepted(self.trainer.strategy, "load_checkpoint", self._load_checkpoint))
        self._exit.enter_context(intercepted(*advancing_schedulers(self.trainer), self._advance_schedulers))
        if has_modes(optimizer):
            self._exit.enter_context(first_callback(self.trainer, _PassingModesOn()))

    def _load_checkpoint(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A sharded checkpoint is loaded into the optimizer's `state_dict()`, and has the masters elsewhere."""
        with without_masters([self.optimizer]):
            return load(*args, **kwargs)

    def _is_hooked(self, name: str) -> bool:
        callbacks = callbacks_of(self.trainer)
        return overrides(self._module, LightningModule, name) or any(overrides(x, Callback, name) for x in callbacks)

    def _clip(self) -> Any:
        limit, algorithm = self.trainer.gradient_clip_val, self.trainer.gradient_clip_algorithm
        if overrides(self._module, LightningModule, "configure_gradient_clipping"):
            settings: dict[str, Any] = {"gradient_clip_val": limit, "gradient_clip_algorithm": algorithm}
            return lambda _: call_module_hook(self.trainer, "configure_gradient_clipping", self.optimizer, **settings)
        return None if not limit or limit < 0 else ClipValue(limit) if algorithm == "value" else ClipNorm(limit)

    def _call_before_optimizer_step(self) -> None:
        call_callback_hooks(self.trainer, "on_before_optimizer_step", self.optimizer)
        call_module_hook(self.trainer, "on_before_optimizer_step", self.optimizer)

    def _training_step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.has_loaded:
            unmap([self.optimizer.state, self.optimizer.param_groups])
            self.has_loaded = False
        output = training_step(*args, **kwargs)
        # Lightning is about to call `zero_grad()`, which would hide a backward pass of the module's own.
        if self._on_stray_grad is None:
            self._strays = self.step.strays(but=self._reached)
        else:
            self.step.drop_strays()
        self._weight = output.get("weight") if isinstance(output, Mapping) else None
        return output

    def backward(self, loss: Tensor) -> None:
        with self._refusing_untrained():
            self._feed(loss)

    @contextmanager
    def _refusing_untrained(self) -> Iterator[None]:
        """Raises if only `training_step`'s own backward pass reaches some parameters, since they would never train."""
        strays, self._strays = self._strays, []
        with ExitStack() as hooks:
            for slot in strays:
                hooks.enter_context(slot.in_model.register_post_accumulate_grad_hook(partial(self._was_reached, slot)))
            yield
        if names := [slot.name for slot in strays if slot not in self._reached]:
            raise BackwardError(
                f"{list_names(names)} would never train: only a backward pass inside training_step reaches them, and "
                f"its gradients are dropped. {STRAY_ADVICE}"
            )

    def _was_reached(self, slot: Slot, _: Tensor) -> None:
        self._reached.add(slot)

    def _feed(self, loss: Tensor) -> None:
        """Gives the step a loss, and undoes Lightning's division by the window's length: the step takes the mean."""
        if self._scale is not None:
            self._module.backward(loss * self._scale)
            return
        step, loss = self.step, loss * self.trainer.accumulate_grad_batches
        weight, self._weight = self._weight, None
        closes = self._closes and self._may_update_early
        step.close_after_next(None if self._closes and not closes else closes)
        weight = 1.0 if weight is None else weight
        if overrides(self._module, LightningModule, "backward"):
            step.custom_backward(partial(self._modules_own_backward, loss), weight=weight)
        else:
            step(loss, weight=weight)

    def _modules_own_backward(self, loss: Tensor, scale: float) -> Tensor:
        self._module.backward(loss * scale)
        return loss

    def close_window(self, closure: Callable[[], Any]) -> Any:
        skips = self.step.skips
        loss = self._reevaluate(closure) if self.step.reevaluates else self._close(closure)
        self._was_skipped = self.step.skips > skips
        return loss

    def _advance_schedulers(self, advance: Callable[..., None], interval: str, *args: Any, **kwargs: Any) -> None:
        if interval != "step" or not self._was_skipped:
            advance(interval, *args, **kwargs)

    def _close(self, closure: Callable[[], Any]) -> Any:
        self._closes = True
        try:
            loss = closure()
        finally:
            self._closes = False
        if self.step.pending:
            self.step.flush()
        return loss

    def _reevaluate(self, closure: Callable[[], Any]) -> Any:
        losses = []

        def evaluate(scale: float) -> Any:
            self._scale = scale
            try:
                losses.append(closure())
            finally:
                self._scale = None
            return losses[-1]

        self.step.custom_backward(evaluate)
        return losses[0]

    def end(self) -> None:
        self._exit.close()
        self.is_active = False

    def leave_device(self) -> None:
        """Follows the model, which Lightning has unwrapped and, unless sharded, put on the CPU with the optimizer."""
        if self.trainer.strategy.root_device.type != "cpu":
            self.step.let_go_of_ddp()
            self.step.follow_model()
