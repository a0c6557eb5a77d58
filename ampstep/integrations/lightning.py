"""A precision plugin that runs Lightning's automatic optimization through the step. See docs/lightning.md."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.plugins.precision import Precision

# Lightning's own plugins call hooks through these two, which let a hook use `self.log`.
from lightning.pytorch.trainer.call import _call_callback_hooks as call_callback_hooks
from lightning.pytorch.trainer.call import _call_lightning_module_hook as call_module_hook
from torch import Tensor, nn
from torch.optim import Optimizer

from ampstep.compat import frameworks, torch_internals
from ampstep.errors import UnsupportedError
from ampstep.integrations.driven_step import BeforeUpdate, DrivenStep, checked_options, has_own_clipping, overrides
from ampstep.integrations.patching import intercepted
from ampstep.policies.clipping import ClipNorm, ClipValue
from ampstep.step import OptimizerStep
from ampstep.tensors.precision import HALF_DTYPES, parse_precision
from ampstep.tensors.precision import Precision as Mode
from ampstep.weights.casting import cast_model

__all__ = ["AmpStepPrecision"]

_LIGHTNINGS_OWN = {"accumulation_steps": "Trainer(accumulate_grad_batches=...)", "scheduler": "configure_optimizers"}
_LIGHTNINGS_NAMES: dict[Mode, Any] = {
    Mode.FP32: "32-true",
    Mode.FP16: "16-mixed",
    Mode.BF16: "bf16-mixed",
    Mode.FP16_MASTER: "16-true",
    Mode.BF16_MASTER: "bf16-true",
}
_MODES = {name: mode for mode, name in _LIGHTNINGS_NAMES.items()}


class AmpStepPrecision(Precision):
    """`Trainer(plugins=AmpStepPrecision("bf16-master"))`, in place of Trainer's `precision`.

    `training_step` may return `{"loss": loss, "weight": tokens}`, and the window is then a weighted mean.

    Args:
        precision: One of the step's modes, or Lightning's name for one. A master mode casts an fp32 model.
        step_options: `OptimizerStep`'s other arguments.
    """

    def __init__(self, precision: str | torch.dtype = "auto", **step_options: Any) -> None:
        super().__init__()
        self._mode = _MODES[precision] if precision in _MODES else parse_precision(precision)
        if self._mode is Mode.APEX:
            raise UnsupportedError("apex cannot work inside Lightning. Use 'fp16' or 'fp16-master'.")
        self._options = checked_options(step_options, _LIGHTNINGS_OWN)
        self.precision = _LIGHTNINGS_NAMES[self._mode or Mode.FP32]
        self._autocast: Callable[[], Any] = nullcontext
        self._run: _Run | None = None

    @property
    def step(self) -> OptimizerStep | None:
        """The step, once training has begun."""
        return None if self._run is None else self._run.step

    def convert_module(self, module: nn.Module) -> nn.Module:
        """Casts the model for a master mode, before Lightning wraps it."""
        strategy = _lightning_module(module).trainer.strategy
        for name in ("DeepSpeed", "XLA"):
            if any(name in kind.__name__ for kind in type(strategy).__mro__):
                raise frameworks.unsupported(name)
        mode, parameters = self._mode, list(module.parameters())
        found = next((each.dtype for each in parameters if each.dtype in HALF_DTYPES), None)
        if mode is not None and mode.compute_dtype is not None and mode is mode.with_masters and found is None:
            if any(map(torch_internals.is_dtensor, parameters)):
                raise UnsupportedError(
                    f"precision={mode.value!r} cannot cast a model that is sharded already. Call ampstep.cast_model in "
                    "configure_model, before fully_shard, and shard each norm that it leaves in fp32 by itself."
                )
            cast_model(_lightning_module(module), mode.compute_dtype)
        dtype = found if mode is None else mode.compute_dtype
        self._autocast = nullcontext if dtype is None else partial(torch.autocast, strategy.root_device.type, dtype)
        return module

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        """Builds the step, if this is `fit`."""
        module = _lightning_module(model)
        if module.trainer.state.fn == "fit":
            if not module.automatic_optimization:
                raise UnsupportedError(
                    "AmpStepPrecision is for automatic optimization. In manual optimization, leave it out and call an "
                    "OptimizerStep from training_step."
                )
            self._begin(module, optimizers[0])
        return model, optimizers, lr_schedulers

    def _begin(self, module: LightningModule, optimizer: Optimizer) -> "_Run":
        if self._run is not None:
            self._run.end()
        self._run = None  # This frees the previous run's masters before new ones are made.
        self._run = _Run(module, optimizer, {**self._options, "precision": (self._mode and self._mode.value) or "auto"})
        mode = Mode(self._run.step.precision)
        self.precision = _LIGHTNINGS_NAMES[mode]
        if mode.compute_dtype is not None:
            self._autocast = partial(torch.autocast, module.trainer.strategy.root_device.type, mode.compute_dtype)
        return self._run

    def _run_for(self, module: LightningModule, optimizer: Any) -> "_Run":
        """The current run, or a new one if a callback has set up another optimizer."""
        return self._run if self._run and self._run.optimizer is optimizer else self._begin(module, optimizer)

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        """Autocast in the mode's dtype."""
        with self._autocast():
            yield

    def backward(self, tensor: Tensor, model: LightningModule, optimizer: Any, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        """Gives the step one micro-batch."""
        self._run_for(model, optimizer).backward(tensor)

    def optimizer_step(self, optimizer: Any, model: LightningModule, closure: Callable[[], Any], **kwargs: Any) -> Any:  # type: ignore[override]
        """Runs a window's last micro-batch, and the update."""
        if kwargs:
            raise UnsupportedError(f"The step cannot pass {', '.join(kwargs)} to optimizer.step(). Leave that out.")
        return self._run_for(model, optimizer).close_window(closure)

    def state_dict(self) -> dict[str, Any]:
        """All of the step's state but the optimizer's, which Lightning saves."""
        return {} if self._run is None else self._run.step.state_beside_optimizer()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores what `state_dict` returned, if this is `fit`."""
        if self._run is not None and self._run.is_active:
            self._run.step.load_beside_optimizer(state_dict)

    def teardown(self) -> None:
        """Ends the run. The step stays, to be saved or looked at, and follows the model to the CPU."""
        if self._run is not None:
            self._run.end()
            self._run.leave_device()

    def __getstate__(self) -> dict[str, Any]:
        # Lightning pickles its Trainer to start other processes, which build steps of their own.
        return vars(self) | {"_run": None}


def _lightning_module(model: nn.Module) -> LightningModule:
    return next(each for each in model.modules() if isinstance(each, LightningModule))


class _Run:
    """The step and its state during one call of `fit`."""

    def __init__(self, module: LightningModule, optimizer: Optimizer, options: dict[str, Any]) -> None:
        self._module, self._trainer, self.optimizer = module, module.trainer, optimizer
        self._closes, self._is_weighted = False, False
        self._weight: Any = None
        self._scale: float | None = None
        """The factor for the loss while an optimizer that re-evaluates runs Lightning's closure, and else `None`."""
        if self._is_hooked("on_before_optimizer_step"):
            options["hooks"] = [*options["hooks"], BeforeUpdate(self._call_before_optimizer_step)]
        if not has_own_clipping(options):
            options["clip"] = self._clip()
        self.step = DrivenStep(optimizer, self._trainer.strategy.model, **options)
        if self.step.reevaluates and self._trainer.accumulate_grad_batches > 1:
            raise UnsupportedError(f"{type(optimizer).__name__} re-evaluates the loss. Use accumulate_grad_batches=1.")
        # An update inside the last backward pass overlaps DDP's reduction, but would precede `on_after_backward`.
        self._may_update_early = not self._is_hooked("on_after_backward")
        self._exit, self.is_active = ExitStack(), True
        self._exit.enter_context(intercepted(self._trainer.strategy, "training_step", self._training_step))

    def _is_hooked(self, name: str) -> bool:
        callbacks: list[Callback] = self._trainer.callbacks  # type: ignore[attr-defined]
        return overrides(self._module, LightningModule, name) or any(overrides(x, Callback, name) for x in callbacks)

    def _clip(self) -> Any:
        limit, algorithm = self._trainer.gradient_clip_val, self._trainer.gradient_clip_algorithm
        if overrides(self._module, LightningModule, "configure_gradient_clipping"):
            settings: dict[str, Any] = {"gradient_clip_val": limit, "gradient_clip_algorithm": algorithm}
            return lambda _: call_module_hook(self._trainer, "configure_gradient_clipping", self.optimizer, **settings)
        return None if not limit or limit < 0 else ClipValue(limit) if algorithm == "value" else ClipNorm(limit)

    def _call_before_optimizer_step(self) -> None:
        call_callback_hooks(self._trainer, "on_before_optimizer_step", self.optimizer)
        call_module_hook(self._trainer, "on_before_optimizer_step", self.optimizer)

    def _training_step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = training_step(*args, **kwargs)
        self._weight = output.get("weight") if isinstance(output, Mapping) else None
        return output

    def backward(self, loss: Tensor) -> None:
        """Gives the step a loss, and undoes Lightning's division by the window's length: the step takes the mean."""
        if self._scale is not None:
            self._module.backward(loss * self._scale)
            return
        step, loss = self.step, loss * self._trainer.accumulate_grad_batches
        weight, self._weight = self._weight, None
        self._is_weighted = weight is not None or (self._is_weighted and step.pending > 0)
        closes = self._closes and self._may_update_early
        if closes:
            self._fill_short_window(to_come=1)
        step.close_after_next(None if self._closes and not closes else closes)
        weight = 1.0 if weight is None else weight
        if overrides(self._module, LightningModule, "backward"):
            step.custom_backward(partial(self._modules_own_backward, loss), weight=weight)
        else:
            step(loss, weight=weight)

    def _modules_own_backward(self, loss: Tensor, scale: float) -> Tensor:
        self._module.backward(loss * scale)
        return loss

    def _fill_short_window(self, to_come: int) -> None:
        """Pads a short window without weights, since Lightning divides its sum by the full length."""
        if not self._is_weighted:
            self.step.dilute(self._trainer.accumulate_grad_batches - self.step.pending - to_come)

    def close_window(self, closure: Callable[[], Any]) -> Any:
        if self.step.reevaluates:
            return self._reevaluate(closure)
        self._closes = True
        try:
            loss = closure()
        finally:
            self._closes = False
        if self.step.pending:
            self._fill_short_window(to_come=0)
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
        if self._trainer.strategy.root_device.type != "cpu":
            self.step.let_go_of_ddp()
            self.step.follow_model()
