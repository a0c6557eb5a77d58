"""`apex.amp` and its private names. docs/migrating.md lists what cannot work with it."""

import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from ampstep.errors import UnsupportedError


def _stash(optimizer: Optimizer) -> Any:
    return getattr(optimizer, "_amp_stash", None)


def uses_apex(optimizers: Sequence[Optimizer], precision: str | None) -> bool:
    initialized = [_stash(optimizer) is not None for optimizer in optimizers]
    if (precision == "apex" or any(initialized)) and not all(initialized):
        raise ValueError(
            "precision='apex' needs every optimizer to have been through apex.amp.initialize(model, optimizer), with "
            "enabled=True. Call that first, or choose another precision."
        )
    if any(initialized) and precision not in (None, "apex"):
        raise ValueError(
            f"precision={precision!r} contradicts an optimizer that has been through apex.amp.initialize. Use "
            "precision='apex', or drop that call."
        )
    return any(initialized)


def amp() -> Any:
    return importlib.import_module("apex.amp")


def _handle() -> Any:
    """The handle in which apex's O1 keeps its state for the whole process, or `None`."""
    return getattr(getattr(sys.modules.get("apex.amp"), "_amp_state", None), "handle", None)


def check_options(optimizers: Sequence[Optimizer], loss_scale: object, engine: str, *, shared: bool) -> None:
    try:
        amp()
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
    """Has apex make its masters now. It would make them late, and it replaces the parameter groups when it does."""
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


def prepared_parameters(optimizers: Sequence[Optimizer]) -> set[int]:
    """The ids of the model's parameters whose gradients apex unscales."""
    lists = ("all_fp16_params", "all_fp32_from_fp32_params", "all_fp32_params")
    return {id(parameter) for each in optimizers for name in lists for parameter in getattr(_stash(each), name, ())}


def will_skip(optimizer: Optimizer) -> bool:
    """Whether apex has seen an overflow, and so has made the next `optimizer.step()` do nothing."""
    return bool(_stash(optimizer).already_patched)


def forget_casts() -> None:
    """Drops O1's cached fp16 copies of the weights, which it would keep until the next `scale_loss` ends."""
    if (handle := _handle()) is not None:
        handle._clear_cache()


@contextmanager
def without_casts() -> Iterator[None]:
    """Turns off O1's casts, which make sums and powers fp32 even from fp64.

    apex's own `disable_casts` neither nests nor survives an error.
    """
    handle = _handle()
    if not getattr(handle, "_is_active", False):
        yield
        return
    try:
        handle._is_active = False
        yield
    finally:
        handle._is_active = True
