"""Schedulers, advanced once per applied update."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ampstep.compat import frameworks

_MOST_IN_A_LIST = 64  # The search for schedulers stops after this many items of a list, as a longer one is data.


class SchedulerLike(Protocol):
    """A scheduler that is not one of torch's."""

    def step(self) -> object: ...

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


Scheduler = LRScheduler | SchedulerLike | Callable[[int], object]


class Schedulers:
    """The step's `scheduler` argument."""

    def __init__(self, given: object, optimizers: Sequence[Optimizer]) -> None:
        self.all: list[Any] = [] if given is None else list(given) if isinstance(given, Sequence) else [given]
        self._optimizers = optimizers
        for each in self.all:
            _check(frameworks.bare_scheduler(each))

    @property
    def edit_no_weights(self) -> bool:
        return all(type(frameworks.bare_scheduler(each)).__module__ == LRScheduler.__module__ for each in self.all)

    def advance(self, updates: int) -> None:
        for each in self.all:
            if _is_function(each):
                self._call_and_check(each, updates)
            else:
                frameworks.advance(each)

    def _call_and_check(self, function: Callable[[int], Any], updates: int) -> None:
        before, returned = self._options(), function(updates)
        is_number = returned.numel() == 1 if isinstance(returned, Tensor) else isinstance(returned, numbers.Real)
        if not is_number or isinstance(returned, bool) or before is None or self._options() != before:
            return
        is_set_again = any(math.isclose(returned, value, rel_tol=1e-6) for value in before)
        if not (is_set_again or any(self.wrapped())):
            raise ValueError(
                f"The scheduler function returned {float(returned):g} and left the optimizer as it was, so the rate "
                "would never change. Set group['lr'] in it, or pass torch.optim.lr_scheduler.LambdaLR(optimizer, "
                "function), which multiplies the first rate by the result. If it sets something else, return None."
            )

    def _options(self) -> list[float] | None:
        """All numbers in the parameter groups, or `None` if reading one would wait for the device."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        values = [value for group in groups for key, value in group.items() if key != "params"]
        values += [each for value in values if isinstance(value, tuple) for each in value]
        if any(isinstance(value, Tensor) and not value.is_cpu for value in values):
            return None
        return [float(v) for v in values if isinstance(v, float) or (isinstance(v, Tensor) and v.numel() == 1)]

    def wrapped(self) -> Iterator[Any]:
        """The schedulers that functions drive, as in `lambda updates: other.step()`. A resume must not restart them."""
        seen = {id(each) for each in self.all}
        for function in filter(_is_function, self.all):
            for value in _referred_to(function):
                if _is_scheduler(value) and id(value) not in seen:
                    seen.add(id(value))
                    yield value


def _is_function(scheduler: object) -> bool:
    return callable(scheduler) and not isinstance(scheduler, LRScheduler)


def _is_scheduler(value: object) -> bool:
    has_methods = all(hasattr(type(value), name) for name in ("step", "state_dict", "load_state_dict"))
    if not has_methods or isinstance(value, Optimizer | nn.Module):
        return False
    # An OptimizerStep has those methods too, and so may a trainer that holds a step or a model.
    members = (value, *getattr(value, "__dict__", {}).values())
    return not any(isinstance(each, nn.Module) or hasattr(type(each), "accumulation_steps") for each in members)


def _referred_to(function: Any) -> list[object]:
    """The objects that a function refers to: its variables and defaults, and their attributes and members."""
    found: list[object] = []
    while isinstance(function, partial):
        found += (*function.args, *function.keywords.values())
        function = function.func
    if inspect.ismethod(function):
        found.append(function.__self__)
        function = function.__func__
    if not inspect.isfunction(function):
        return found
    code = function.__code__
    names = [*code.co_names, *(name for inner in filter(inspect.iscode, code.co_consts) for name in inner.co_names)]
    if not any(name.startswith("step") for name in (*names, function.__name__)):
        return []
    found += (*(function.__defaults__ or ()), *(function.__globals__.get(name) for name in names))
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # The variable is not assigned yet.
            continue
    found += [getattr(owner, "__dict__", {}).get(name) for owner in found for name in names]
    return found + [each for value in found if isinstance(value, list | tuple) for each in value[:_MOST_IN_A_LIST]]


def _check(scheduler: Any) -> None:
    if isinstance(scheduler, ReduceLROnPlateau):
        raise ValueError(
            "scheduler is a ReduceLROnPlateau, which needs a metric. Leave it out, and call its step(metric) "
            "after each validation."
        )
    if isinstance(scheduler, LRScheduler) or (callable(scheduler) and not isinstance(scheduler, type)):
        return
    has_methods = all(callable(getattr(scheduler, name, None)) for name in ("step", "state_dict", "load_state_dict"))
    if not has_methods or isinstance(scheduler, type | Optimizer):
        raise TypeError(
            "scheduler must be an LRScheduler, an object with step(), state_dict() and load_state_dict(), a function "
            f"of the number of updates, or a sequence of these, got {scheduler!r}."
        )
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError:
        raise TypeError(
            f"scheduler is a {type(scheduler).__name__}, whose step() needs arguments. Pass a function that gives "
            "them, such as timm's: lambda updates: scheduler.step_update(updates)."
        ) from None
