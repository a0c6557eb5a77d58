"""What Accelerate and Fabric wrap optimizers, schedulers and models in. tests/integrations checks each private name.

The step works on what is inside, which keeps the fast engines and decides by itself when to update. Neither framework
is imported here: one that is not loaded has made no wrappers.
"""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from ampstep.compat import torch_internals
from ampstep.errors import UnsupportedError

_FABRIC_MODULES = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")


def _is(value: object, name: str, *modules: str) -> bool:
    return any(isinstance(value, torch_internals.loaded(module, name)) for module in modules)


def _is_accelerated(optimizer: Any) -> bool:
    """Whether this is Accelerate's wrapper. A subclass with its own `step` does not count, and so stays wrapped."""
    wrapper = getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", None)
    return wrapper is not None and isinstance(optimizer, wrapper) and type(optimizer).step is wrapper.step


def _is_fabrics(optimizer: object) -> bool:
    return _is(optimizer, "_FabricOptimizer", *_FABRIC_MODULES)


def is_drop_in(optimizer: Any) -> bool:
    """Whether this is one of `ampstep.optim`'s. A subclass with its own `step` does not count."""
    kind = torch_internals.loaded("ampstep.optim.drop_in", "DropIn")
    return isinstance(optimizer, kind) and inspect.unwrap(type(optimizer).step) is inspect.unwrap(kind.step)


def layers_of(optimizer: Any) -> list[Any]:
    """The optimizer with all its wrappers, from the outermost in."""
    if _is_accelerated(optimizer) or _is_fabrics(optimizer):
        return [optimizer, *layers_of(optimizer.optimizer)]
    return [optimizer, optimizer.plain] if is_drop_in(optimizer) else [optimizer]


def bare_optimizer(optimizer: Any) -> Any:
    return layers_of(optimizer)[-1]


def bare_scheduler(scheduler: Any) -> Any:
    return scheduler.scheduler if _is(scheduler, "AcceleratedScheduler", "accelerate.scheduler") else scheduler


def bare_model(model: Any) -> Any:
    """The model without Fabric's wrapper. A wrapper of DDP or of `torch.compile` stays on."""
    return model._forward_module if _is(model, "_FabricModule", *_FABRIC_MODULES) else model


def prepared_optimizers(accelerator: Any) -> list[Any]:
    """An Accelerator's optimizers, in the order by which `save_state` numbers their files."""
    return list(accelerator._optimizers)


def prepared_schedulers_and_loaders(accelerator: Any) -> list[Any]:
    return [*accelerator._schedulers, *accelerator._dataloaders]


def advance(scheduler: Any) -> None:
    """Advances a scheduler by one update.

    Accelerate's wrapper steps once for each process, but only when its own window closes, so it is told that one has.
    """
    if bare_scheduler(scheduler) is scheduler:
        scheduler.step()
        return
    state = scheduler.gradient_state
    before, state.sync_gradients = state.sync_gradients, True
    try:
        scheduler.step()
    finally:
        state.sync_gradients = before


def refuse_unsupported(optimizers: Sequence[Any], model: object) -> None:
    for each in (*optimizers, model):
        strategy = vars(each).get("_strategy") if hasattr(each, "__dict__") else None
        for kind in (type(each), type(strategy)):
            for name in ("DeepSpeed", "MegatronLM", "XLA"):
                if kind.__name__.startswith(name) or kind.__module__.startswith(f"{name.lower()}.runtime"):
                    raise unsupported(name)
        if _has_own_scaler(each, strategy):
            raise ValueError(
                "Accelerate, Fabric or Lightning runs fp16 here with a GradScaler of its own, so the loss would be "
                "scaled twice. Turn mixed precision off there, and pass precision='fp16' here. Its bf16 can stay on."
            )


def unsupported(name: str) -> UnsupportedError:
    instead = "FSDP2" if name == "FSDP1" else "DDP or FSDP2"
    return UnsupportedError(f"{name} cannot work with the step, since it handles the gradients itself. Use {instead}.")


def _has_own_scaler(wrapper: object, strategy: object) -> bool:
    owners = [getattr(strategy, "precision", None), getattr(strategy, "precision_plugin", None)]
    scalers: list[Any] = [getattr(owner, "scaler", None) for owner in owners]
    if not isinstance(wrapper, nn.Module):
        scalers.append(getattr(wrapper, "scaler", None))
    return any(hasattr(scaler, "is_enabled") and scaler.is_enabled() for scaler in scalers)


class Framework:
    """Does what Accelerate's and Fabric's wrappers still expect, although the step bypasses them."""

    def __init__(self, optimizers: Sequence[Any] = (), model: object = None) -> None:
        self._optimizers = [wrapper for each in optimizers for wrapper in layers_of(each)[:-1]]
        self._has_fabric = bare_model(model) is not model or any(map(_is_fabrics, self._optimizers))

    def refuse_other_window(self, accumulation_steps: int | None) -> None:
        for theirs in {each.gradient_state.num_steps for each in self._optimizers if _is_accelerated(each)}:
            if theirs > 1 and accumulation_steps == 1:
                raise ValueError(
                    f"The Accelerator has gradient_accumulation_steps={theirs}, and the step would update after every "
                    f"micro-batch. Pass accumulation_steps={theirs}."
                )

    @property
    def drop_ins(self) -> list[Any]:
        return list(filter(is_drop_in, self._optimizers))

    @property
    def fabrics_optimizers(self) -> list[tuple[Any, Any]]:
        """Fabric's wrappers, each with its strategy."""
        return [(each, each._strategy) for each in self._optimizers if _is_fabrics(each)]

    @contextmanager
    def allowing_backward(self) -> Iterator[None]:
        """Lets the step run a backward pass. Under mixed precision Fabric refuses any but its own equivalent one."""
        modules: list[Any] = [sys.modules[name] for name in _FABRIC_MODULES if self._has_fabric and name in sys.modules]
        before = [module._in_fabric_backward for module in modules]
        try:
            for module in modules:
                module._in_fabric_backward = True
            yield
        finally:
            for module, flag in zip(modules, before, strict=True):
                module._in_fabric_backward = flag

    def after_update(self) -> None:
        for each in self._optimizers:
            torch_internals.mark_stepped(each)
            for callback in each._callbacks if _is_fabrics(each) else ():
                if callable(hook := getattr(callback, "on_after_optimizer_step", None)):
                    hook(strategy=each._strategy, optimizer=each.optimizer)
