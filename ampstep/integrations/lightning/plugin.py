"""`AmpStepPrecision`: the places at which Lightning calls a precision plugin."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.plugins.precision import Precision
from torch import Tensor, nn
from torch.optim import Optimizer

from ampstep.compat import frameworks, lightning_internals, torch_internals
from ampstep.compat.autocast import for_forward_pass
from ampstep.errors import UnsupportedError
from ampstep.integrations.lightning import averaging, checkpoints
from ampstep.integrations.lightning.checkpoint_io import StreamingCheckpointIO
from ampstep.integrations.lightning.options import plugin_options
from ampstep.integrations.lightning.run import Run
from ampstep.step import OptimizerStep
from ampstep.tensors.precision import HALF_DTYPES, parse_precision
from ampstep.tensors.precision import Precision as Mode
from ampstep.weights.casting import KeepFp32, cast_model, cast_parameters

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
        precision: One of the step's modes, or Lightning's name for one. A master mode casts the fp32 weights that
            the optimizer has, and starts the masters at their values.
        keep_fp32: As for `cast_model`.
        step_options: `OptimizerStep`'s other arguments.
    """

    _trainer: Trainer | None = None
    """The Trainer, from `connect` to `teardown`."""
    _keep_fp32: KeepFp32 | None = None
    _cast: Sequence[nn.Parameter] = ()
    """The weights that `convert_module` has cast, until the optimizer is known."""

    def __init__(
        self, precision: str | torch.dtype = "auto", *, keep_fp32: KeepFp32 | None = None, **step_options: Any
    ) -> None:
        super().__init__()
        lightning_internals.check_version()
        if keep_fp32 is not None and not callable(keep_fp32):
            raise TypeError(f"keep_fp32 must be a function of (name, module), got {keep_fp32!r}.")
        self._keep_fp32 = keep_fp32
        self._mode = _MODES[precision] if precision in _MODES else parse_precision(precision)
        if self._mode is Mode.APEX:
            raise UnsupportedError("apex cannot work inside Lightning. Use 'fp16' or 'fp16-master'.")
        self._options = plugin_options(**step_options)
        self.precision = _LIGHTNINGS_NAMES[self._mode or Mode.FP32]
        self._autocast: Callable[[], Any] = nullcontext
        self._run: Run | None = None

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
        # A frozen weight is left as it is, since it may be a teacher that follows the student in small moves.
        mode, trained = self._mode, [each for each in module.parameters() if each.requires_grad]
        is_cast = any(each.dtype in HALF_DTYPES for each in trained)
        if mode is not None and mode.compute_dtype is not None and mode is mode.with_masters and not is_cast:
            if any(map(torch_internals.is_dtensor, trained)):
                raise UnsupportedError(
                    f"precision={mode.value!r} cannot cast a model that is sharded already. Call ampstep.cast_model in "
                    "configure_model, before fully_shard, and shard each norm that it leaves in fp32 by itself."
                )
            cast_parameters(_lightning_module(module), trained, mode.compute_dtype, self._keep_fp32, True)
            self._cast = trained
        found = next((each.dtype for each in module.parameters() if each.dtype in HALF_DTYPES), None)
        dtype = found if mode is None else mode.compute_dtype
        self._autocast = nullcontext if dtype is None else partial(for_forward_pass, [strategy.root_device.type], dtype)
        return module

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        """Builds the step, if this is `fit`."""
        module = _lightning_module(model)
        trainer = self._trainer = module.trainer
        checkpoints.wrap_saving(trainer)
        cast, self._cast = self._cast, ()
        trained = {each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]}
        if others := [each for each in cast if optimizers and each not in trained and each.dtype in HALF_DTYPES]:
            cast_parameters(module, others, torch.float32, None, True)
        if any(each.requires_grad and each.dtype in HALF_DTYPES for each in module.parameters()):
            averaging.average_exactly(trainer)
        if trainer.state.fn == "fit":
            if not module.automatic_optimization:
                raise UnsupportedError(
                    "AmpStepPrecision is for automatic optimization. In manual optimization, leave it out and call an "
                    "OptimizerStep from training_step."
                )
            step = self._begin(module, optimizers[0]).step
            if step.is_compact and type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
                trainer.strategy.checkpoint_io = StreamingCheckpointIO()
            lightning_internals.before_worker_returns(trainer, partial(_export, module))
        return model, optimizers, lr_schedulers

    def _begin(self, module: LightningModule, optimizer: Optimizer) -> Run:
        if self._run is not None:
            self._run.end()
        self._run = None  # This frees the previous run's buffers before new ones are made.
        self._run = Run(module, optimizer, {**self._options, "precision": (self._mode and self._mode.value) or "auto"})
        mode = Mode(self._run.step.precision)
        self.precision = _LIGHTNINGS_NAMES[mode]
        if mode.compute_dtype is not None:
            self._autocast = partial(for_forward_pass, [module.trainer.strategy.root_device.type], mode.compute_dtype)
        return self._run

    def _run_for(self, module: LightningModule, optimizer: Any) -> Run:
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

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restores the low bits that `load_state_dict` does not: outside `fit`, or from a checkpoint in fp32."""
        if self._trainer is None:
            return
        run = self._run if self._run is not None and self._run.is_active else None
        state = checkpoint.get(type(self).__qualname__)
        averaging.load_averages(self._trainer, checkpoint)
        checkpoints.load_low_bits(self._trainer, checkpoint, state, step_loads=run is not None and state is not None)
        if run is not None:
            run.has_loaded = True

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores what `state_dict` returned, if this is `fit`."""
        if self._run is not None and self._run.is_active:
            self._run.step.load_beside_optimizer(state_dict)

    def teardown(self) -> None:
        """Ends the run. The step stays, to be saved or looked at, and follows the model to the CPU."""
        self._trainer = None
        if self._run is not None:
            self._run.end()
            self._run.leave_device()

    def __getstate__(self) -> dict[str, Any]:
        # Lightning pickles its Trainer to start other processes, which build steps of their own.
        return vars(self) | {"_run": None, "_trainer": None, "_cast": ()}


def _export(model: nn.Module) -> None:
    """The worker's weights are about to be sent to the main process. The device has no room for them in fp32."""
    cast_model(model.cpu(), torch.float32)


def _lightning_module(model: nn.Module) -> LightningModule:
    return next(each for each in model.modules() if isinstance(each, LightningModule))
