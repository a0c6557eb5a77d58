"""A wrapper that lets a cast model run outside autocast, although its norms, its buffers and its inputs are fp32.

It stands in for a module's `forward`. Hooks could not do it: after Ctrl-C they would leave autocast on.
"""

import inspect
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ampstep.compat.autocast import autocast
from ampstep.compat.torch_internals import REPLICATE
from ampstep.tensors.precision import HALF_DTYPES

_SCRIPT = "__prepare_scriptable__"


class CastForward(ABC):
    """Looks like a module's bound `forward`, and under autocast is no more than that.

    It goes by one of the module's parameters as that is now, so it follows `model.float()` and `fp32_weights()`.
    """

    def __init__(
        self,
        module: nn.Module,
        parameter: str,
        is_outermost: bool,
        replaced: Callable[..., Any] | None = None,
        callers_dtype: torch.dtype | None = None,
    ) -> None:
        self._is_outermost = is_outermost
        self._callers_dtype = callers_dtype
        """The caller's autocast dtype, for a replica of `nn.DataParallel`, whose thread is not told the dtype."""
        # The reference is weak, or a deleted model would keep its memory until the cycle collector runs.
        self._module, self._path, self.replaced = weakref.ref(module), parameter.split("."), replaced

    def install(self) -> None:
        module = self._living_module()
        self.replaced = vars(module).get("forward")
        vars(module).update({"forward": self, REPLICATE: self.replicate})
        if not hasattr(module, _SCRIPT):
            vars(module)[_SCRIPT] = self.for_script

    def for_script(self) -> nn.Module:
        """Gives the module its own `forward` back, since `torch.jit.script` reads the source of that."""
        unwrap(module := self._living_module())
        return module

    def replicate(self) -> nn.Module:
        """Copies the module for `nn.DataParallel`, and gives the copy a `forward` that is bound to it."""
        module = self._living_module()
        replica: nn.Module = getattr(type(module), REPLICATE)(module)
        if vars(replica).get("forward") is self:
            parameter = self._parameter()
            dtype = None if parameter is None else torch.get_autocast_dtype(parameter.device.type)
            path = ".".join(self._path)
            vars(replica)["forward"] = type(self)(replica, path, self._is_outermost, self.replaced, dtype)
        return replica

    def _parameter(self) -> Tensor | None:
        parameter: Any = self._living_module()
        for name in self._path:
            parameter = getattr(parameter, name, None)
        return parameter if isinstance(parameter, Tensor) and not parameter.is_meta else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (parameter := self._parameter()) is None:
            return self._forward(args, kwargs)
        if torch.is_autocast_enabled(parameter.device.type):
            # Deeper than the block that the replica's thread has opened, the dtype is right or the model's own choice.
            if self._callers_dtype is None or _autocast_depth() > 1:
                return self._forward(args, kwargs)
            with torch.autocast(parameter.device.type, self._callers_dtype):
                return self._forward(args, kwargs)
        # Where the model has turned autocast off around one of its parts, it wants that part as it is.
        if not self._is_outermost and (torch.compiler.is_compiling() or _autocast_depth()):
            return self._forward(args, kwargs)
        return self._outside_autocast(parameter, args, kwargs)

    @abstractmethod
    def _outside_autocast(self, parameter: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        module = self._living_module()
        return type(module).forward(module, *args, **kwargs)

    def _living_module(self) -> nn.Module:
        if (module := self._module()) is None:
            raise ReferenceError("This is the forward of a module that has been deleted. Keep the module itself.")
        return module

    @property
    def __wrapped__(self) -> Any:
        """The real `forward`, for `inspect.signature`, by which transformers decides what to pass."""
        module = self._living_module()
        return self.replaced or MethodType(type(module).forward, module)

    @property
    def __func__(self) -> Callable[..., Any]:
        """For code that wraps the function of a bound `forward`. It has no `__wrapped__` to be unwrapped too far by."""

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            own = self if module is self._module() else type(self)(module, ".".join(self._path), self._is_outermost)
            return own(*args, **kwargs)

        signature = inspect.signature(self.__wrapped__)
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
        return forward

    def __getattr__(self, name: str) -> Any:
        if name in ("__code__", "__name__", "__qualname__", "__self__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self._living_module(), ".".join(self._path), self._is_outermost, self.replaced)


class InAutocast(CastForward):
    """The `forward` of a module with 16-bit parameters. It enters autocast, to compute as in training."""

    _found: tuple[torch.device, list[str]] | None = None

    def _outside_autocast(self, parameter: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if parameter.dtype not in HALF_DTYPES:
            return self._forward(args, kwargs)
        if args and isinstance(args[0], Tensor) and isinstance(self._living_module(), nn.RNNBase):
            # On a CPU, an RNN picks its kernel by the dtype that its input has before autocast.
            args = args[0].to(parameter.dtype), *args[1:]
        with autocast(self._device_types(parameter.device), parameter.dtype):
            return self._forward(args, kwargs)

    def _device_types(self, device: torch.device) -> list[str]:
        """The types of device that the parameters are on. Looking is slow, so it is redone only if the module moves."""
        if torch.compiler.is_compiling():
            return [device.type]
        if self._found is None or self._found[0] != device:
            others = {each.device.type for each in self._living_module().parameters()}
            self._found = device, sorted((others | {device.type}) - {"meta"})
        return self._found[1]


class InFp32(CastForward):
    """The `forward` of a module that stayed fp32. It widens 16-bit inputs, and gives the output their dtype."""

    def _outside_autocast(self, parameter: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        narrow = [each.dtype for each in (*args, *kwargs.values()) if _is_half(each)]
        if not narrow or parameter.dtype is not torch.float32:
            return self._forward(args, kwargs)
        output = self._forward(tuple(map(_widened, args)), {name: _widened(value) for name, value in kwargs.items()})
        return output.to(narrow[0]) if isinstance(output, Tensor) and output.is_floating_point() else output


class AlwaysInFp32(InFp32):
    """The same for a layer whose inputs autocast does not bring to one dtype."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        parameter = self._parameter()
        return self._forward(args, kwargs) if parameter is None else self._outside_autocast(parameter, args, kwargs)


def unwrap(module: nn.Module) -> None:
    attributes = vars(module)
    if isinstance(forward := attributes.get("forward"), CastForward):
        for name in ("forward", REPLICATE, _SCRIPT):
            attributes.pop(name, None)
        if forward.replaced is not None:
            attributes["forward"] = forward.replaced


def _autocast_depth() -> int:
    """How many autocast blocks are open, those that turn it off included."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _is_half(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in HALF_DTYPES


def _widened(value: Any) -> Any:
    return value.float() if _is_half(value) else value
