"""Choosing a step's fused engine, by the argument, the environment, the device, the kernels' trial and the ranks."""

import os
from collections.abc import Callable, Sequence

import torch

from ampstep._log import Log
from ampstep._validation import one_of
from ampstep.compat.torch_internals import local
from ampstep.engines.base import ENGINE_VARIABLE, TrialFailed
from ampstep.engines.fused import FusedEngine
from ampstep.engines.torch_fused.engine import TorchFusedEngine
from ampstep.errors import UnsupportedError
from ampstep.tensors.precision import dtypes_of
from ampstep.weights.parameters import ParameterSet

ENGINES = ("auto", "torch", "torch-fused", "numba", "triton")

Largest = Callable[[Sequence[float]], list[float]]
"""A collective that gives each value's maximum over the ranks."""

_OWN_KERNELS = {"cpu": "numba", "cuda": "triton"}
# These are ordered from the slowest up. The package's own kernels are faster than both.
_FALLBACKS = ("torch", "torch-fused")
# Triton 3.2 cannot compile the kernels.
_OLDEST_TRITON = "3.3"


class EngineChoice:
    """Holds `fused`, the engine for the first parameter's device, and exchanges it for a slower one where it must."""

    def __init__(self, requested: str, parameters: ParameterSet, log: Log) -> None:
        self._requested, self._parameters, self._log = requested, parameters, log
        self._wanted, self._why_wanted = requested, f"engine={requested!r} was asked for"
        if requested == "auto":
            self._wanted = one_of(ENGINE_VARIABLE, os.environ.get(ENGINE_VARIABLE) or "auto", ENGINES)
            self._why_wanted = f"{ENGINE_VARIABLE}={self._wanted} is set"
        self.is_agreed = False
        """Whether the ranks have compared their engines. From then on none may change its own."""
        self._has_failed = False
        self._load()

    def _load(self) -> None:
        self.device = self._first_device()
        self.fused: FusedEngine | None = None
        self.why_not_own_kernels: str | None = None
        """Why `fused` is torch-fused or `None`."""
        self._why_not_obeyed: str | None = None
        if self._wanted in _FALLBACKS:
            self.fused = TorchFusedEngine() if self._wanted == "torch-fused" else None
            self.why_not_own_kernels = None if self._requested == "torch-fused" else self._why_wanted
        elif self._requested != "auto":
            self.fused, self.why_not_own_kernels = _imported(self._requested)
        else:
            if self._wanted != "auto":
                self.fused, self._why_not_obeyed = self._fitting(self._wanted)
            if self.fused is None:
                self._take_fastest()

    def _take_fastest(self) -> None:
        if (name := _OWN_KERNELS.get(self.device.type)) is None:
            self.why_not_own_kernels = f"there are no kernels for {self.device.type}"
        else:
            engine, self.why_not_own_kernels = self._fitting(name)
            self.fused = engine or TorchFusedEngine()

    def _fitting(self, name: str) -> tuple[FusedEngine | None, str | None]:
        engine, why = _imported(name)
        if engine is not None:
            for dtype in dtypes_of(self._parameters.tensors):
                why = why or engine.why_unsupported_hardware(self.device, dtype)
        return None if why else engine, why

    def _first_device(self) -> torch.device:
        return local(self._parameters.slots[0].parameter).device

    def for_update(self) -> FusedEngine | None:
        """The engine for the model's present device. The model may have moved since the step was built."""
        if self._first_device() != self.device:
            self._load()
        if self._why_not_obeyed:
            self._log.warn_once(
                "engine variable",
                f"{self._why_wanted}, but that engine cannot serve here: {self._why_not_obeyed}. The step chooses as "
                "if it were not set. Unset it, or name an engine that fits.",
            )
        return self.fused

    def leave(self, failure: TrialFailed) -> None:
        """Leaves the engine whose kernel has failed its trial."""
        if self._requested != "auto":
            raise UnsupportedError(
                f"engine={self._requested!r} cannot serve: {failure}. Use engine='auto'."
            ) from failure
        if self.is_agreed:
            raise UnsupportedError(
                f"The ranks have agreed on their engine, and now {failure}. Nothing was updated. Start again with the "
                f"environment variable {ENGINE_VARIABLE}=torch-fused on every rank."
            ) from failure
        self._has_failed = True
        self._step_down("torch-fused", str(failure))

    def agree(self, largest: Largest) -> bool:
        """Brings all ranks to the slowest of their engines. Returns whether any of them has had to change."""
        named = 0 if self._requested == "auto" else self._level
        any_failed, fastest, minus_slowest, fastest_named = largest(
            [self._has_failed, self._level, -self._level, named]
        )
        if fastest_named > -minus_slowest:
            names = [*_FALLBACKS, _OWN_KERNELS.get(self.device.type)]
            raise UnsupportedError(
                f"The ranks disagree on engine: one was given engine={names[int(fastest_named)]!r}, and another has "
                f"{names[int(-minus_slowest)]}. Engines differ in their last bits, so the replicas would part. Use "
                "engine='auto' on every rank."
            )
        self.is_agreed = True
        if -minus_slowest < self._level:
            name = _FALLBACKS[int(-minus_slowest)]
            cause = (
                "a triton kernel failed its trial on another rank" if any_failed else f"another rank has only {name}"
            )
            self._step_down(name, f"{cause}, and all ranks must take the same engine")
        return bool(any_failed) or fastest != -minus_slowest

    @property
    def _level(self) -> int:
        name = "torch" if self.fused is None else self.fused.name
        return _FALLBACKS.index(name) if name in _FALLBACKS else len(_FALLBACKS)

    def _step_down(self, name: str, why: str) -> None:
        if self._requested == "auto" and self._level > _FALLBACKS.index(name):
            self._wanted, self._why_wanted = name, why
            self._load()
            self._log.warn_once(
                "engine",
                f"Training goes on with the {name} engine, which is slower, and nothing is lost. The cause: {why}. To "
                f"take that engine from the start, set the environment variable {ENGINE_VARIABLE}={name}.",
            )


def _imported(name: str) -> tuple[FusedEngine | None, str | None]:
    """Imports the engine's package, and returns the engine or the reason why there is none."""
    try:
        if name == "numba":
            from ampstep.engines.numba.engine import NumbaEngine

            return NumbaEngine(), None
        import triton

        if torch.torch_version.TorchVersion(triton.__version__) < _OLDEST_TRITON:
            return None, f"it needs Triton {_OLDEST_TRITON} or later, and {triton.__version__} is installed"
        from ampstep.engines.triton.engine import TritonEngine

        return TritonEngine(), None
    except Exception as error:  # A release that has changed its interface can raise anything here.
        package = "triton" if name == "triton" else "numba (the extra 'fast')"
        return None, f"{package} is not installed or does not import: {error}"
