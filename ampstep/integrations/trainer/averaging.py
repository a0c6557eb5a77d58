"""Makes TRL's callbacks that average weights work on the masters. In 16 bits their small moves would round away."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ampstep.compat.torch_internals import is_dtensor, loaded, local, spread_like
from ampstep.integrations.patching import intercepted
from ampstep.tensors.precision import HALF_DTYPES, at_least_fp32
from ampstep.weights.low_bits import exact_values, set_exact_values

_TRL = "trl.trainer.callbacks"
_LARGE_SHARE = 0.5
"""A 16-bit model that moves by at least this share stays within one of its own steps of the exact average."""


def follow_masters(callbacks: Iterable[object], stack: ExitStack) -> None:
    for each in callbacks:
        if isinstance(each, loaded(_TRL, "SyncRefModelCallback")):
            stack.enter_context(intercepted(each, "sync_target_model", _move_reference))
        elif isinstance(each, loaded(_TRL, "BEMACallback")):
            stack.enter_context(intercepted(each, "on_train_begin", partial(_begin_bema, each)))
            stack.enter_context(intercepted(each, "on_step_end", partial(_update_bema, each)))


@torch.no_grad()
def _move_reference(original: Callable[..., None], model: nn.Module, reference: nn.Module, share: float) -> None:
    if not any(each.dtype in HALF_DTYPES and each.requires_grad for each in model.parameters()):
        original(model, reference, share)
        return
    for weight, follower in zip(model.parameters(), reference.parameters(), strict=True):
        average = exact_values(follower).to(local(follower).device, at_least_fp32(follower.dtype), copy=True)
        average.lerp_(exact_values(weight).to(average), share)
        set_exact_values(follower, average if share < _LARGE_SHARE else average.to(follower.dtype))


class _Exact:
    """Weights at their full precision. Under `Compact` each is a copy, so it is made only when a loop reaches it."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._weights = weights

    def __iter__(self) -> Iterator[Tensor]:
        for each in self._weights:
            values = exact_values(each).to(at_least_fp32(each.dtype))
            yield spread_like(values, each) if is_dtensor(each) else values


@torch.no_grad()
def _begin_bema(bema: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Replaces the callback's 16-bit copies of the first weights by copies of the masters."""
    known = len(bema.thetat_params)
    control = original(*args, **kwargs)
    for index, exact in enumerate(_Exact(bema.thetat_params[known:]), known):
        bema.theta0_params[index] = exact.detach().to(bema.device, copy=True)
        bema.ema_params[index] = bema.theta0_params[index].clone()
        bema.running_model.get_parameter(bema.param_names[index]).copy_(exact)
    return control


def _update_bema(bema: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    weights = bema.thetat_params
    try:
        bema.thetat_params = _Exact(weights)
        return original(*args, **kwargs)
    finally:
        bema.thetat_params = weights
