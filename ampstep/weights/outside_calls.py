"""The methods of an optimizer that write weights, when the user calls them and not the step."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer

from ampstep.compat.frameworks import is_drop_in
from ampstep.compat.optimizers import with_inner
from ampstep.compat.torch_internals import takes_hooks
from ampstep.compat.weak_hook import Registration
from ampstep.errors import UnsupportedError
from ampstep.tensors.precision import HALF_DTYPES

MODES = "train", "eval"
"""A schedule-free optimizer moves the weights in these methods."""
_ATTRIBUTE = "_ampstep_outside_calls"


class OutsideCalls:
    """Belongs to the optimizer, so that nothing depends on whether a dropped step has been collected yet."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._hooks: list[Registration] = []

    @staticmethod
    def watch(optimizer: Optimizer, on_masters: Callable[[Optimizer], Any]) -> None:
        """`on_masters(optimizer)` is a block in which its weights are their masters."""
        calls: OutsideCalls = vars(optimizer).setdefault(_ATTRIBUTE, OutsideCalls(optimizer))
        hooked = filter(takes_hooks, with_inner(optimizer))
        calls._hooks = [Registration(each.register_step_pre_hook, calls._before_step) for each in hooked]
        if has_modes(optimizer):
            vars(optimizer).update({mode: partial(calls._switch, on_masters, mode) for mode in MODES})

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return OutsideCalls, (self._optimizer(),)

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        """In the step's own call the weights are their masters. torch's helpers fill the state at a rate of 0."""
        for group in () if is_drop_in(optimizer) else optimizer.param_groups:
            is_plain = any(each.dtype in HALF_DTYPES and each.grad is not None for each in group["params"])
            if is_plain and group.get("lr", 0) != 0:
                raise UnsupportedError(
                    "optimizer.step() was called on 16-bit weights that have masters, and would round most of the "
                    "update away. Call step(loss) in place of loss.backward() and optimizer.step(). Or keep your loop, "
                    "and use ampstep.optim.wrap(optimizer) in place of the step."
                )

    def _switch(self, on_masters: Callable[[Optimizer], Any], mode: str, *args: Any, **kwargs: Any) -> Any:
        optimizer: Any = self._optimizer()
        method = partial(getattr(type(optimizer), mode), optimizer, *args, **kwargs)
        # Trainer asks for the mode at every micro-batch, and swapping the masters in takes as long as an update.
        if all(group.get("train_mode") is (mode == "train") for group in optimizer.param_groups):
            return method()
        with on_masters(optimizer):
            return method()


def has_modes(optimizer: Optimizer) -> bool:
    return all(callable(getattr(type(optimizer), mode, None)) for mode in MODES)


def pass_modes_on(wrapper: object, optimizer: Optimizer) -> None:
    """Lightning's and Fabric's wrappers inherit the optimizer's class, and would run its methods themselves."""
    vars(wrapper).update({mode: vars(optimizer)[mode] for mode in MODES if mode in vars(optimizer)})
