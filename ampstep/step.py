"""`OptimizerStep`: the public methods. `update/` has the order of events behind them."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from ampstep import _pickles
from ampstep._build import Components, build
from ampstep._validation import Loss, checked_loss, checked_weight, flag
from ampstep.checkpoint.section import Draft
from ampstep.compat.autocast import autocast, for_forward_pass
from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.torch_internals import is_any_autocast_enabled
from ampstep.diagnostics.diagnosis import Diagnosis
from ampstep.diagnostics.memory import MemoryReport
from ampstep.distributed.base import BackwardPlan
from ampstep.errors import AmpStepError, BackwardError, CheckpointError, UnsupportedError
from ampstep.hooks.attached import StepParts
from ampstep.hooks.base import Hook
from ampstep.policies.adaptive_clip import AdaptiveClip
from ampstep.policies.clipper import ClipFunction
from ampstep.policies.clipping import ClipNorm, ClipValue
from ampstep.policies.loss_scale import LossScale
from ampstep.policies.schedulers import Scheduler
from ampstep.policies.stray_gradients import own_passes
from ampstep.result import StepResult
from ampstep.storage.compact import Compact, StorageFunction
from ampstep.update.scaled_grad import scaled_grad

P = ParamSpec("P")
T = TypeVar("T")
_Method = Callable[Concatenate["OptimizerStep", P], T]


def _protected(method: _Method[P, T]) -> _Method[P, T]:
    """Runs `method` with the step busy and autocast off. If it fails, the window is dropped and the step stays usable.

    This is no context manager, because Ctrl-C could come as `__exit__` begins, and leave the step busy for ever.
    """

    @wraps(method)
    def call(self: "OptimizerStep", /, *args: P.args, **kwargs: P.kwargs) -> T:
        inner = self._inner
        inner.state.busy = True
        try:
            with inner.framework.allowing_backward():
                if not (is_any_autocast_enabled() or torch.is_autocast_enabled("mps")):
                    return method(self, *args, **kwargs)
                with autocast(self._device_types(), None):
                    return method(self, *args, **kwargs)
        except BaseException as error:
            inner.engines.explain(error)
            if inner.state.busy:
                inner.micro_batches.drop()
            raise
        finally:
            inner.state.busy = False
            inner.weights.forget_casts()  # Autocast or apex may hold casts of weights that have changed.

    return call


class OptimizerStep:
    """Everything between the loss and the next forward pass, as one call around any optimizer.

    ```python
    step = OptimizerStep(optimizer, model, precision="fp16", accumulation_steps=4, max_grad_norm=1.0)
    for x, y in loader:
        with step.autocast():
            loss = loss_fn(model(x), y)
        step(loss)
    step.flush()
    ```

    Each `step(loss)` is a micro-batch, and the micro-batches of one update are a window. An update uses the weighted
    mean of their gradients over all ranks. A window with a NaN or an infinity is skipped, and changes nothing.

    Args:
        optimizer: Any `torch.optim.Optimizer`, or several that share the loss. It stays yours to edit and save.
        model: Gives the parameters their names. Pass a DDP or FSDP model as wrapped; the loop needs no `no_sync()`.
        precision: `"fp32"`, `"fp16"`, `"bf16"`, `"fp16-master"`, `"bf16-master"` or `"apex"`. `"auto"` goes by the
            optimizer, the parameters' dtype and `loss_scale`, never by the hardware.
        loss_scale: `None` is dynamic for fp16 and none otherwise. Or a fixed number, a `LossScale`, or a `GradScaler`.
        accumulation_steps: Micro-batches per update. With `None`, only `flush()` closes a window.
        max_grad_norm: Short for `clip=ClipNorm(max_grad_norm)`.
        clip: `ClipNorm`, `ClipValue`, `AdaptiveClip`, or a function that edits `.grad` of a list of parameters.
        weight_decay: A number for decoupled decay, `p *= 1 - lr * weight_decay`. `"decouple"` does the same with each
            group's own value, in place of the optimizer. `None` leaves decay to the optimizer.
        no_decay: `fn(name, parameter)`, true for those exempt from that decay, such as `biases_and_norms`.
        scheduler: `LRScheduler`s, objects with the same methods, or functions of the number of updates. Each is
            advanced once per applied update.
        hooks: `Hook` objects, called in order.
        on_nonfinite: `"raise"` for a `NonFiniteError` at a NaN or infinity that a dynamic scale cannot cure.
        max_consecutive_skips: That many skips in a row raise `StalledError`. `None`: never.
        shared_model: For Hogwild and A3C: the model that the optimizer is built on. `model` is this worker's copy.
        reevaluate: Whether the optimizer calls the closure itself, as SAM does. By default: if its `step` needs one.
        cuda_sync: Wait for the GPU after each update, for readers on other streams or in other processes.
        engine: `"torch"`, `"torch-fused"`, `"numba"` or `"triton"`. `"auto"` takes the fastest that is installed,
            fits and passes its trial, or the one that the environment variable `AMPSTEP_ENGINE` names.
        on_stray_grad: A gradient that a backward pass outside any step has left on the parameters is a
            `BackwardError`. `"warn"` drops it and says so once, and `"drop"` is silent.
        storage: A `Compact`, or its arguments as a string such as `"24/8/8"`, for smaller masters, optimizer state and
            gradients. Or `fn(name, parameter)`, which returns one of these or `None`. `None` keeps all in fp32.
        offload: `"state"` keeps the masters and the optimizer's state in the host's memory, and `"all"` the sums of
            the gradients too. The weights stay on the GPU, and no result changes.
    """

    @outside_inference_mode
    def __init__(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        model: nn.Module | None = None,
        *,
        precision: str | torch.dtype = "auto",
        loss_scale: float | LossScale | GradScaler | None = None,
        accumulation_steps: int | None = 1,
        max_grad_norm: float | None = None,
        clip: ClipNorm | ClipValue | AdaptiveClip | ClipFunction | None = None,
        weight_decay: float | Literal["decouple"] | None = None,
        no_decay: Callable[[str, Tensor], bool] | None = None,
        scheduler: Scheduler | Sequence[Scheduler] | None = None,
        hooks: Iterable[Hook] = (),
        on_nonfinite: Literal["skip", "raise"] = "skip",
        max_consecutive_skips: int | None = 100,
        shared_model: nn.Module | None = None,
        reevaluate: bool | None = None,
        cuda_sync: bool = False,
        engine: str = "auto",
        on_stray_grad: Literal["warn", "drop", "raise"] = "raise",
        storage: Compact | str | StorageFunction | None = None,
        offload: Literal["state", "all"] | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        given["reevaluate"] = None if reevaluate is None else flag("reevaluate", reevaluate)
        self._arguments: dict[str, Any] = given | {"cuda_sync": flag("cuda_sync", cuda_sync)}
        self._inner = build(self, **self._arguments)
        self._arguments["hooks"] = self._inner.hooks.all
        # The model may be cast before the run begins. "auto" then means another mode, so the step is built again.
        self._follows_casts = isinstance(precision, str) and precision == "auto"

    @cached_property
    @outside_inference_mode
    def _inner(self) -> Components:
        """An unpickled step is built at its first use, since its model may refer to it, and be unpickled after it."""
        inner, self._arguments = _pickles.rebuilt(self, vars(self)["_pickled"])
        self._follows_casts = self._arguments["precision"] == "auto"
        del vars(self)["_pickled"]
        return inner

    @outside_inference_mode
    def step(
        self, loss: Loss | Callable[[], Loss], *, weight: float | Tensor = 1.0, retain_graph: bool = False
    ) -> StepResult:
        """One micro-batch: the backward pass, and the update if that closes the window. Also `step(loss)`.

        Args:
            loss: A one-element tensor; a list, tuple or dict of them, which are summed; or a closure that only
                computes one of these, and is run under `autocast()`.
            weight: What this loss counts for in the window, such as the number of tokens that it is a mean over.
                With 0 it adds nothing, even if it is NaN or a constant.
            retain_graph: As for `Tensor.backward`.
        """
        weight = checked_weight(weight)
        inner = self._begin("step(loss)")
        if inner.state.reevaluates:
            if not callable(loss):
                raise TypeError(
                    "This optimizer re-evaluates the loss, so it needs a closure: step(lambda: loss_fn(model(x), y)). "
                    "If it does not, pass reevaluate=False."
                )
            return self._reevaluate(
                lambda: inner.micro_batches.add(self, *self._admit(self._run(loss), weight), retain_graph)
            )
        plan, total = self._admit(self._evaluate(loss) if callable(loss) else loss, weight)
        return self._micro_batch(inner.micro_batches.add, plan, total, retain_graph)

    def _admit(self, loss: Loss, weight: float) -> tuple[BackwardPlan, Tensor]:
        total = checked_loss(loss, may_be_constant=weight == 0)
        return self._inner.micro_batches.admit(total, weight, self._inner.precision), total

    if TYPE_CHECKING:
        __call__ = step
    else:

        @wraps(step, assigned=["__doc__"])
        def __call__(self, *args, **kwargs):
            return self.step(*args, **kwargs)  # This finds a subclass's own `step`, if it has one.

    @outside_inference_mode
    def custom_backward(self, fn: Callable[[float], Loss | float], *, weight: float | Tensor = 1.0) -> StepResult:
        """One micro-batch whose backward pass is yours, as for a loss that is computed chunk by chunk.

        Args:
            fn: `fn(scale)` computes the loss, backpropagates `scale * loss` in any number of pieces, and returns the
                unscaled loss. All that reaches `.grad` meanwhile counts. It is not run under `autocast()`.
            weight: As for `step`. It is part of `scale`.
        """
        if not callable(fn):
            raise TypeError(f"custom_backward needs a function of the scale, got {type(fn).__name__}.")
        weight = checked_weight(weight)
        inner = self._begin("custom_backward()")
        inner.weights.publish_edits()
        add, admit = inner.micro_batches.add_custom, inner.micro_batches.admit_custom
        if inner.state.reevaluates:
            return self._reevaluate(lambda: add(self, admit(weight), fn))
        return self._micro_batch(add, admit(weight), fn)

    @outside_inference_mode
    def flush(self) -> StepResult:
        """Closes the window now, as after the last batch of an epoch. With none open it does nothing."""
        self._begin("flush()")
        if not self.pending:
            self._inner.micro_batches.strays.drop()
            return StepResult(loss_scale=self.loss_scale)
        self._inner.micro_batches.before_work()
        return self._close()

    @outside_inference_mode
    def discard(self) -> None:
        """Drops the open window, as after an out-of-memory error in the forward pass. That is not a skip."""
        self._check_free("discard()")
        self._inner.micro_batches.drop()
        self._inner.weights.forget_casts()

    @_protected
    def _micro_batch(self, add: Callable[..., bool], *arguments: object) -> StepResult:
        inner, self._follows_casts = self._inner, False
        closes = add(self, *arguments)
        return inner.pipeline.close(self) if closes else StepResult(loss_scale=inner.state.window.loss_scale)

    @_protected
    def _close(self) -> StepResult:
        return self._inner.pipeline.close(self)

    @_protected
    def _reevaluate(self, add_batch: Callable[[], object]) -> StepResult:
        self._follows_casts = False
        return self._inner.pipeline.reevaluate(self, add_batch, self._inner.weights)

    def _run(self, closure: Callable[[], Loss]) -> Loss:
        with torch.enable_grad(), self.autocast():
            return closure()

    _evaluate = _protected(_run)

    def _check_free(self, action: str, error: type[AmpStepError] = AmpStepError) -> None:
        self._inner.state.check_not_busy(action, error)
        self._inner.weights.check_trainable(action, error)

    def _begin(self, action: str) -> Components:
        self._check_free(action)
        inner = self._current()
        inner.parameters.refresh()
        inner.parameters.refuse_meta(action, UnsupportedError)
        inner.micro_batches.check()
        return inner

    def _current(self) -> Components:
        """The step's components. They are built again if the model has been cast and the run has not begun."""
        inner = self._inner
        if self._follows_casts and not inner.state.busy and inner.weights.is_at_rest and inner.has_other_precision():
            self._inner = build(self, **self._arguments)
            self._inner.state.accumulation_steps = inner.state.accumulation_steps
        return self._inner

    def _device_types(self) -> list[str]:
        computes_on = self._inner.ranks.device_type
        return [computes_on] if computes_on else self._inner.parameters.device_types()

    def autocast(self) -> AbstractContextManager[Any]:
        """The context for the forward pass: `torch.autocast` with this mode's dtype, on the parameters' devices."""
        if self._current().state.busy:
            # A hook may have edited weights that an enclosing autocast has cached.
            torch.clear_autocast_cache()
        else:
            self._inner.weights.publish_edits()
            if not self.pending:
                self._inner.micro_batches.buffers.take_edits()
        return for_forward_pass(self._device_types(), self._inner.precision.compute_dtype)

    def backward(self, loss: Loss, *, retain_graph: bool = False) -> None:
        """Runs a backward pass with this micro-batch's scale and weight, from `Hook.on_backward`. Calls add up."""
        if (backward := self._inner.hooks.backward) is None:
            raise BackwardError("step.backward works only inside Hook.on_backward. In the loop, call step(loss).")
        with autocast(self._device_types(), None):
            backward(checked_loss(loss), retain_graph)

    def grad(
        self,
        outputs: Tensor | Sequence[Tensor],
        inputs: Tensor | Iterable[Tensor],
        *,
        retain_graph: bool | None = None,
        create_graph: bool = False,
    ) -> tuple[Tensor, ...]:
        """`torch.autograd.grad` under the loss scale, returned unscaled and in at least fp32, for gradient penalties.

        Outputs of several elements are summed. If the scale makes a result overflow, the window whose loss uses it is
        skipped as an `"overflow"`.
        """
        window = self._inner.state.window
        scale = window.loss_scale if window.pending else self.loss_scale
        with self._inner.framework.allowing_backward():
            return scaled_grad(
                outputs, inputs, scale, retain_graph, create_graph, window if self._inner.scale.in_use else None
            )

    def gradient(self, parameter: Tensor) -> Tensor | None:
        """A copy of `parameter`'s true gradient so far: the weighted mean over this rank's open window, in fp32.

        `None` if it has none yet. It is for `on_backward` and for between calls; later hooks have `.grad`. It is not
        finite if the window is going to be skipped.
        """
        self._inner.parameters.refresh()
        return self._inner.ranks.gradient_so_far(self._inner.state.window, self._inner.parameters.find(parameter))

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Yields `(name, tensor)` for each parameter of the optimizers. The tensor is its fp32 master, if it has one.

        Under `Compact` a master is stored as the bf16 weight plus its low bits, so this yields the weight. Use
        `fp32_weights()` to read the whole value.
        """
        inner = self._current()
        if not inner.state.busy:
            inner.parameters.refresh()
        inner.weights.hand_out_masters()
        return iter([(slot.name, slot.optimized) for slot in inner.parameters.slots])

    @contextmanager
    def fp32_weights(self) -> Iterator[None]:
        """Inside, the model's 16-bit parameters are their fp32 masters. Changes reach the 16-bit weights at the end.

        Use it to save or load full-precision weights, and for optimizer methods that write weights, such as a
        schedule-free optimizer's `eval()`. Without masters it changes nothing.
        """
        inner = self._current()
        self._check_free("fp32_weights()")
        inner.parameters.refresh()
        with inner.weights.fp32_weights():
            yield

    @outside_inference_mode
    def diagnose(self, loss: Loss | None = None) -> Diagnosis:
        """Reports each gradient's norm and how well it fits fp16 at the current scale, with advice. Print the result.

        With a `loss`, it runs backward passes of its own, which leave the run and any open window as they were. Without
        one it looks at the open window.
        """
        self._begin("diagnose()")
        self._inner.ranks.settle(self._inner.state.window)
        with (
            autocast(self._device_types(), None),
            self._inner.framework.allowing_backward(),
            own_passes(self._inner.parameters),
        ):
            return self._inner.diagnoser.diagnose(
                self._inner.state.window, None if loss is None else checked_loss(loss)
            )

    @outside_inference_mode
    def state_dict(self, *, mid_window: bool = False) -> dict[str, Any]:
        """A snapshot, on the CPU, of everything but the model's own `state_dict()`. It may be taken at any micro-batch.

        `mid_window=True` is only for `torch.distributed.checkpoint` on several ranks. It gives the template into
        which a checkpoint with an open window is loaded.
        """
        return self._save(Draft(mid_window))

    def _save(self, draft: Draft) -> dict[str, Any]:
        self._inner.state.check_not_busy("state_dict()", CheckpointError)
        self._current().parameters.refresh()
        self._inner.parameters.refuse_lazy("state_dict()", CheckpointError)
        with self._inner.micro_batches.backend.own_arithmetic():
            return self._inner.checkpointer.save(draft)

    @outside_inference_mode
    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Continues from `state`, before or after the model is loaded. `CheckpointError` if it does not fit.

        With `strict=False`, schedulers, the clipper and hooks may have been added or removed. New ones start fresh,
        and the differences are logged.
        """
        self._load(state, strict, has_optimizer_state=True)

    def _load(self, state: Mapping[str, Any], strict: bool, has_optimizer_state: bool) -> None:
        self._check_free("load_state_dict()", CheckpointError)
        self._current().parameters.refresh()
        self._inner.parameters.refuse_lazy("load_state_dict()", CheckpointError)
        self._inner.parameters.refuse_meta("load_state_dict()", CheckpointError)
        with self._inner.micro_batches.backend.own_arithmetic():
            self._inner.checkpointer.load(state, strict, has_optimizer_state)
        self._follows_casts = False

    @property
    def accumulation_steps(self) -> int | None:
        """Micro-batches per update. You may set it at any time. A window closes once `pending` is that or more."""
        return self._inner.state.accumulation_steps

    @accumulation_steps.setter
    def accumulation_steps(self, steps: int | None) -> None:
        self._inner.state.accumulation_steps = self._inner.state.checked_length(steps)

    @property
    def will_update(self) -> bool:
        """Whether the next micro-batch closes the window. That may still end in a skip."""
        return self._inner.state.next_closes

    @property
    def precision(self) -> str:
        """The precision mode in use. It is never `"auto"`."""
        mode = self._current().precision
        return (mode.with_masters if self._inner.parameters.any_master() else mode).value

    @property
    def engine(self) -> str:
        """The engine that made the last update, or is to make the first. If two shared the work, this is the faster."""
        return self._inner.engines.name

    @property
    def loss_scale(self) -> float:
        """The current loss scale; 1.0 if there is none."""
        return self._current().scale.value

    @property
    def updates(self) -> int:
        """The number of updates that have been applied."""
        return self._inner.skips.updates

    @property
    def skips(self) -> int:
        """The number of windows that have been skipped."""
        return self._inner.skips.skips

    @property
    def pending(self) -> int:
        """The number of micro-batches in the open window."""
        return self._inner.state.window.pending

    @property
    def pending_weight(self) -> float:
        """The sum of the weights of the open window's micro-batches, on this rank."""
        return self._inner.state.window.weight

    def __repr__(self) -> str:
        why, storage = self._inner.engines.why_not_faster, next(iter(self._inner.parameters.storages.values()), None)
        return (
            f"OptimizerStep(precision={self.precision!r}, engine={self.engine!r}{f' ({why})' if why else ''}, "
            f"loss_scale={self.loss_scale:g}, accumulation_steps={self.accumulation_steps}, updates={self.updates}, "
            f"skips={self.skips}, pending={self.pending}{f', storage={storage}' if storage else ''})"
        )

    def __str__(self) -> str:
        """Adds the bytes that are stored for weights, masters, state and gradients, and the expected peak."""
        inner = self._inner
        if not inner.state.busy:
            with suppress(Exception):  # Groups that cannot be served are refused by the next call.
                inner.parameters.refresh()
        # DDP's gradients travel in fp32, and stay so.
        is_summed = self.accumulation_steps != 1 or (inner.ranks.size > 1 and not inner.parameters.any_sharded)
        kinds = inner.pipeline.updater.formats_of_state
        return f"{self!r}\n{MemoryReport(inner.parameters, kinds, is_summed, inner.ranks, self.engine)}"

    def __parts__(self) -> StepParts:
        """What the ready-made hooks can see. The special name keeps this out of the public interface."""
        return self._inner.hooks.parts

    def __getstate__(self) -> dict[str, Any]:
        form = _pickles.pickled(self._inner, self._arguments, self._follows_casts)
        own = {
            name: each for name, each in vars(self).items() if name not in ("_inner", "_arguments", "_follows_casts")
        }
        return own | {"_pickled": form}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _pickles.unpickled(self, dict(state))

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # As Python exits, it sets the globals of modules to None, those of `logging` too. Any call may then fail, and
        # even `sys` or `Exception` may be gone, so the handler names no global.
        try:
            if "_inner" in vars(self):
                self._inner.micro_batches.watchdog.after_drop(self.pending)
        except:  # noqa: E722
            if not is_finalizing():
                raise
