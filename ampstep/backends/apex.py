"""Driving `apex.amp`, which scales, unscales and keeps masters by itself. docs/apex.md lists what that rules out."""

import copy
import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from ampstep.backends.base import Backend
from ampstep.backends.weights import ModelWeights
from ampstep.core.parameters import ParameterSet, Slot
from ampstep.core.precision import HALF_DTYPES, Precision, at_least_fp32
from ampstep.core.window import Window
from ampstep.errors import UnsupportedError
from ampstep.policies.loss_scale import Scale

_SCALER = "loss_scaler0"  # The one that a default `scale_loss` uses.
_MIN_SCALE = 1.0


def _stash(optimizer: Optimizer) -> Any:
    return getattr(optimizer, "_amp_stash", None)


def uses_apex(optimizers: Sequence[Optimizer], mode: Precision | None) -> bool:
    initialized = [_stash(optimizer) is not None for optimizer in optimizers]
    if (mode is Precision.APEX or any(initialized)) and not all(initialized):
        raise ValueError(
            "precision='apex' needs every optimizer to have been through apex.amp.initialize(model, optimizer), with "
            "enabled=True. Call that first, or choose another precision."
        )
    if any(initialized) and mode is not None and mode is not Precision.APEX:
        raise ValueError(
            f"precision={mode.value!r} contradicts an optimizer that has been through apex.amp.initialize. Use "
            "precision='apex', or drop that call."
        )
    return any(initialized)


def _amp() -> Any:
    return importlib.import_module("apex.amp")


def _handle() -> Any:
    """What O1 keeps for the whole process."""
    return getattr(getattr(sys.modules.get("apex.amp"), "_amp_state", None), "handle", None)


def check_options(optimizers: Sequence[Optimizer], loss_scale: object, engine: str, *, shared: bool) -> None:
    try:
        _amp()
    except ImportError as error:
        raise UnsupportedError(
            "The optimizer has an _amp_stash, but apex.amp cannot be imported. NVIDIA removed amp from apex after "
            "release 25.05. Drop amp.initialize, and use precision='fp16' in place of O1, or ampstep.cast_model with "
            "precision='fp16-master' in place of O2."
        ) from error
    if any(getattr(optimizer, "materialize_master_grads", True) is False for optimizer in optimizers):
        raise UnsupportedError(
            "FusedSGD(materialize_master_grads=False) keeps its gradients scaled, so they cannot be summed or "
            "clipped. Set materialize_master_grads=True."
        )
    if loss_scale is not None and not (isinstance(loss_scale, GradScaler) and not loss_scale.is_enabled()):
        raise ValueError("loss_scale cannot be combined with apex, which has its own. Give it to amp.initialize.")
    if shared:
        raise UnsupportedError("shared_model cannot be combined with apex. Use precision='fp16' instead.")
    if engine not in ("auto", "torch"):
        raise UnsupportedError(f"engine={engine!r} cannot serve: apex runs the optimizer. Use engine='auto'.")


def make_masters(optimizers: Sequence[Any], reevaluates: bool) -> None:
    """apex makes them late, and replaces the parameter groups when it does."""
    for optimizer in optimizers:
        optimizer._amp_lazy_init()
    if reevaluates and has_masters(optimizers):
        raise UnsupportedError("apex's O2 refuses closures, which this optimizer needs. Use 'fp16-master' instead.")


def has_masters(optimizers: Sequence[Optimizer]) -> bool:
    return any(hasattr(_stash(optimizer), "all_fp32_from_fp16_params") for optimizer in optimizers)


def model_weights(optimizers: Sequence[Optimizer]) -> dict[Tensor, Tensor]:
    """The fp16 weight for each of apex's masters."""
    stashes = [_stash(optimizer) for optimizer in optimizers if has_masters([optimizer])]
    return {m: w for s in stashes for m, w in zip(s.all_fp32_from_fp16_params, s.all_fp16_params, strict=True)}


class ApexScale(Scale):
    """apex moves its scale at each micro-batch. This undoes the moves that should not count."""

    in_gradients = False

    def __init__(self, parameters: ParameterSet) -> None:
        super().__init__()
        self._at_opening: dict[str, Any] | None = None
        # O0 is the one level with neither fp16 weights nor a scale.
        self.in_use = self.value != 1 or any(slot.source.dtype in HALF_DTYPES for slot in parameters.slots)

    @property
    def value(self) -> float:
        return float(_amp().state_dict()[_SCALER]["loss_scale"])

    def open_window(self) -> float:
        if self._at_opening is None:
            self._at_opening = copy.deepcopy(_amp().state_dict()[_SCALER])
        return self.value

    def record_update(self) -> None:
        self._at_opening = None

    def record_overflow(self, used: float) -> bool:
        self._at_opening = None
        self.in_use = True
        # apex has no floor of its own, and would halve the scale down to 0.
        if self.value < min(used, _MIN_SCALE):
            self.align(min(used, _MIN_SCALE), 0)
        return self.value < used

    def forget_window(self) -> None:
        if self._at_opening is not None:
            self.align(self._at_opening["loss_scale"], self._at_opening["unskipped"])
            self._at_opening = None

    def drift(self) -> tuple[float, float]:
        return self.value, _amp().state_dict()[_SCALER]["unskipped"]

    def align(self, value: float, good_updates: float) -> None:
        state = _amp().state_dict()
        state[_SCALER] = {"loss_scale": value, "unskipped": int(good_updates)}
        _amp().load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        value, good_updates = self.drift()
        return {"value": value, "good_updates": good_updates, "overflows": 0, "apex": copy.copy(self._at_opening)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.align(state["value"], state["good_updates"])
        self._at_opening = copy.copy(state.get("apex"))


class ApexWeights(ModelWeights):
    """The masters are apex's own, and are the optimizer's parameters. An edit of a weight does not reach them."""

    def refresh(self, slots: Sequence[Slot] | None = None) -> bool:
        return False

    def master_of(self, slot: Slot) -> Tensor | None:
        return None if slot.parameter is slot.source else slot.parameter

    def weight_of(self, slot: Slot) -> Tensor:
        return slot.source

    def forget_casts(self) -> None:
        super().forget_casts()
        # O1 keeps its fp16 copies of the weights until the next `scale_loss` ends.
        if (handle := _handle()) is not None:
            handle._clear_cache()


class ApexBackend(Backend):
    """Runs each backward pass inside `amp.scale_loss`, and takes the unscaled gradients from there."""

    def check(self) -> None:
        lists = ("all_fp16_params", "all_fp32_from_fp32_params", "all_fp32_params")
        stashes = [_stash(optimizer) for optimizer in self._parameters.optimizers]
        known = {id(parameter) for stash in stashes for name in lists for parameter in getattr(stash, name, ())}
        for slot in self._parameters.slots:
            if slot.source.requires_grad and id(slot.source) not in known:
                raise UnsupportedError(
                    f"{slot.name} was unfrozen after apex made its masters, so apex would leave its gradient scaled. "
                    "Keep it out of the optimizer while it is frozen, and add it with add_param_group."
                )

    @contextmanager
    def own_arithmetic(self) -> Iterator[None]:
        """O1 casts sums and powers to fp32, even from fp64. Its `disable_casts` neither nests nor survives an error."""
        handle = _handle()
        if not getattr(handle, "_is_active", False):
            yield
            return
        try:
            handle._is_active = False
            yield
        finally:
            handle._is_active = True

    def check_custom_backward(self) -> None:
        raise UnsupportedError(
            "custom_backward cannot work with apex, which must scale each backward pass itself. Use an on_backward "
            "hook, or precision='fp16'."
        )

    def backward(self, loss: Tensor, factor: float, window: Window, retain_graph: bool) -> None:
        self._accumulator.make_editable(window)
        self._parameters.clear_grads()
        # A list: apex counts the gradients twice for a tuple.
        optimizers = list(self._parameters.optimizers)
        with torch.enable_grad(), _amp().scale_loss(loss.float() * factor, optimizers) as scaled:
            scaled.backward(retain_graph=retain_graph)
        patched = [optimizer for optimizer in optimizers if _stash(optimizer).already_patched]
        for optimizer in patched:
            optimizer.step()  # Uses up apex's one-off skip, which would otherwise swallow the next good update.
        window.overflowed |= bool(patched)
        for slot in self._parameters.slots:
            # After an overflow the masters' gradients are garbage, but the model's still show where it happened.
            grad = (slot.source if patched else slot.parameter).grad
            if grad is not None:
                total = window.sums.get(slot)
                grad = grad.detach().to(at_least_fp32(grad.dtype), copy=total is None)
                window.sums[slot] = grad if total is None else grad + total if total.is_sparse else total.add_(grad)
        self._parameters.clear_grads()
