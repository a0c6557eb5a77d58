"""The face of a drop-in optimizer: all that tools expect of a `torch.optim.Optimizer`, passed on to a plain one."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer

from ampstep.compat import torch_internals
from ampstep.compat.inference import outside_inference_mode
from ampstep.optim.loop_step import LoopStep, Progress, keeping_grads
from ampstep.optim.options import OPTIONS, checked_options
from ampstep.weights.kept import ATTRIBUTE, kept_with
from ampstep.weights.optimizer_files import SMALL, OptimizerFiles, in_form
from ampstep.weights.step_weights import on_masters

_NOISE = "ampstep_noise"
"""The key in the first saved group. torch's helpers for distributed checkpoints keep nothing but state and groups."""


def _of_plain(name: str) -> Any:
    return property(lambda self: getattr(self.plain, name), lambda self, value: setattr(self.plain, name, value))


def _has_fp16_weights(optimizer: Optimizer) -> bool:
    return any(each.dtype is torch.float16 for group in optimizer.param_groups for each in group["params"])


class DropIn(Optimizer):
    """Holds an optimizer of torch's own class, which is what the engines serve, and a step that updates it.

    The step is built at the first use, since tools often move, cast or wrap the model after building the optimizer.
    """

    state, param_groups, defaults = _of_plain("state"), _of_plain("param_groups"), _of_plain("defaults")
    _step_supports_amp_scaling: Any = property(_has_fp16_weights)
    """A GradScaler refuses to unscale fp16 gradients, so `step()` offers to. Lightning cannot clip when it does."""
    _plain_class: ClassVar[type[Optimizer]]

    def __init_subclass__(cls) -> None:
        """Gives each class torch's arguments and its own, for the tools that read a signature."""
        if DropIn not in cls.__bases__ or (plain := cls.__bases__[-1]) is DropIn:
            return

        def __init__(self: DropIn, *args: Any, **kwargs: Any) -> None:
            DropIn.__init__(self, *args, **kwargs)

        theirs = inspect.signature(vars(plain)["__init__"])
        vars(__init__)["__signature__"] = theirs.replace(parameters=[*theirs.parameters.values(), *OPTIONS])
        cls._plain_class, cls.__init__ = plain, __init__  # type: ignore[method-assign]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = {each.name: kwargs.pop(each.name) for each in OPTIONS if each.name in kwargs}
        # Tools build an optimizer again from `defaults`, where torch puts these even for a class that takes neither.
        for name, implied in (("decoupled_weight_decay", True), ("differentiable", False)):
            if kwargs.get(name) is implied and name not in inspect.signature(self._plain_class).parameters:
                del kwargs[name]
        self._hold(self._plain_class(*args, **kwargs), given)
        self.defaults.update(given)

    def _hold(self, plain: Optimizer, options: dict[str, Any]) -> None:
        self.__setstate__({"plain": plain, "options": checked_options(plain, options), "progress": {}})

    def __getstate__(self) -> dict[str, Any]:
        if self._step is not None:
            self._step.publish_edits()
        weights = (each for group in self.param_groups for each in group["params"])
        # Pickle would find these on the weights, but `deepcopy` leaves a parameter's attributes out.
        low_bits = [(each, kept) for each in weights if (kept := kept_with(each)) is not None]
        return {"plain": self.plain, "options": self.options, "progress": vars(self._progress()), "low_bits": low_bits}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "plain" not in state:  # Tools set the groups and the state in this way.
            self.plain.__setstate__(state)
            return
        self.plain: Optimizer = state["plain"]
        self.options: dict[str, Any] = state["options"]
        self.is_under_a_step = False
        """Whether an `OptimizerStep` has taken over. It then sets the storage, until `step()` is given gradients."""
        self._start = Progress(**state["progress"])
        self._step: LoopStep | None = None
        for weight, kept in state.get("low_bits", ()):
            vars(weight).setdefault(ATTRIBUTE, kept)
        Optimizer.__setstate__(self, {})  # This makes the places for hooks.

    def _progress(self) -> Progress:
        return self._start if self._step is None else self._step.progress

    def _ready(self) -> LoopStep:
        if self._step is None or not self._step.fits():
            self._step = LoopStep(self.plain, self.options, self._progress())
        return self._step

    def _before_use(self) -> None:
        if not self.is_under_a_step:
            self._ready()

    @outside_inference_mode
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates from `.grad`, which stays as it is. If a gradient is not finite, nothing changes."""
        if self.is_under_a_step:
            if closure is None and all(each.grad is None for group in self.param_groups for each in group["params"]):
                return None
            self.is_under_a_step, self._start, self._step = False, self._progress(), None
            torch_internals.leave_step_hooks(self.plain)
        torch_internals.mark_stepped(self.plain)  # A scheduler may have been built on that one.
        return self._ready().update(closure, vars(self).get("grad_scale"), vars(self).get("found_inf"))

    @property
    def skips(self) -> int:
        """The number of updates that `step()` has skipped."""
        return self._progress().skips

    @property
    def grad_norm(self) -> float | None:
        """The last gradient's L2 norm, over all ranks and before this optimizer's clipping."""
        return self._progress().grad_norm

    @contextmanager
    def fp32_weights(self) -> Iterator[None]:
        """Inside, the 16-bit parameters are their fp32 masters. Changes reach the 16-bit weights at the end."""
        self._before_use()
        with keeping_grads(self.plain), on_masters(self.plain):
            yield

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.plain.add_param_group(param_group)
        for each in OPTIONS if hasattr(self, "_plain_class") else ():  # torch has copied these from `defaults`.
            self.param_groups[-1].pop(each.name, None)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.plain.zero_grad() if set_to_none else self.plain.zero_grad(set_to_none=False)

    def state_dict(self) -> dict[str, Any]:
        """torch's own form, with the masters. Compact moments are in bf16, which holds them exactly."""
        self._before_use()
        return torch_internals.with_state_dict_hooks(self, self._state_dict)

    def _state_dict(self) -> dict[str, Any]:
        with in_form([self.plain], OptimizerFiles.of(self.plain).form if self.is_under_a_step else SMALL):
            saved = self.plain.state_dict()
        if self.options["storage"] is not None and not self.is_under_a_step and saved.get("param_groups"):
            first, *others = saved["param_groups"]
            saved["param_groups"] = [{**first, _NOISE: self._progress().noise}, *others]
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state of torch's class, of this one with any storage, or of an optimizer under a step."""
        self._before_use()
        torch_internals.with_load_state_dict_hooks(self, self._load_state_dict, state_dict)

    def _load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.plain.load_state_dict(state_dict)
        noise = self.param_groups[0].pop(_NOISE, None)
        if self._step is not None:
            self._step.resume(noise)


class Wrapped(DropIn):
    """What `wrap` returns. Any other method or attribute is the wrapped optimizer's."""

    def __init__(self, optimizer: Optimizer, **options: Any) -> None:
        self._hold(optimizer, options)

    def __getattr__(self, name: str) -> Any:
        if name == "plain" or name.startswith("__"):
            raise AttributeError(name)
        if name in ("train", "eval") and hasattr(self.plain, name):
            self._before_use()
        return getattr(self.plain, name)
