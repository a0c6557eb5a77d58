from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer

from ampstep.compat import torch_internals
from ampstep.compat.signals import Uninterrupted
from ampstep.compat.torch_internals import local
from ampstep.compat.weak_hook import Registration
from ampstep.hooks.attached import Attachable, HookContext, edits_no_weights
from ampstep.hooks.base import Hook
from ampstep.tensors import multi_tensor
from ampstep.weights.parameters import ParameterSet

if TYPE_CHECKING:
    from ampstep.result import StepResult
    from ampstep.step import OptimizerStep

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class RestoreBuffers(Hook, Attachable):
    """Puts a model's buffers back when a window is skipped or discarded.

    A forward pass that overflows leaves NaN in BatchNorm's running statistics, and skipping the update does not undo
    that. This hook keeps a copy of the buffers from after the last update or `load_state_dict`. It covers those in
    the model's `state_dict()`, not caches registered with `persistent=False`.

    It also puts them back if a window that was applied has made one non-finite, as a NaN batch of weight 0 does.

    Args:
        model: Whose buffers to keep. By default the step's model.
    """

    _context: HookContext | None = None

    def __init__(self, model: nn.Module | None = None) -> None:
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
        self._model = model
        self._places: list[tuple[nn.Module, str]] = []
        self._kept: list[Tensor | None] = []

    def __check__(self, parameters: ParameterSet) -> None:
        if any(isinstance(getattr(module, name), UninitializedBuffer) for module, name in self._find(parameters)):
            raise ValueError("RestoreBuffers cannot copy the buffers of a lazy module. Run one forward pass first.")

    def _find(self, parameters: ParameterSet) -> list[tuple[nn.Module, str]]:
        model = parameters.model if self._model is None else self._model
        if model is None:
            raise ValueError("RestoreBuffers needs a model. Pass one to it, or to the step.")
        return torch_internals.persistent_buffers(model)

    def __attach__(self, context: HookContext) -> None:
        self._places = self._find(context.parts.parameters)
        modules = dict.fromkeys(module for module, _ in self._places)
        self._hooks = [Registration(each.register_load_state_dict_post_hook, self._module_loaded) for each in modules]
        self._context = context
        self.snapshot()

    def __moved__(self) -> None:
        buffers = (getattr(module, name) for module, name in self._places)
        self._kept = [_copy(kept, like=buffer) for kept, buffer in zip(self._kept, buffers, strict=True)]

    def snapshot(self) -> None:
        """Keeps the buffers as they are now. Call it after changing them by hand, as with `reset_running_stats()`."""
        self._kept = [_copy(getattr(module, name)) for module, name in self._places]

    def _module_loaded(self, loaded: nn.Module, incompatible_keys: object) -> None:
        # In mid-window the loaded buffers include that window's batches, and the step's checkpoint has the copy.
        if self._context is None or not self._context.parts.state.window.pending:
            for index, (module, name) in enumerate(self._places):
                if module is loaded:
                    self._kept[index] = _copy(getattr(module, name))

    @edits_no_weights
    def after_update(self, step: OptimizerStep, result: StepResult) -> None:
        if self._spoiled():
            self.__discarded__()
        else:
            self.snapshot()

    def _spoiled(self) -> bool:
        """Whether a buffer that was finite no longer is. A mask of infinities never was finite, and does not count."""
        buffers = [getattr(module, name) for module, name in self._places]
        return not _norms_are_finite(buffers) and any(
            _is_finite(kept) and not _is_finite(buffer) for buffer, kept in zip(buffers, self._kept, strict=True)
        )

    def on_skip(self, step: OptimizerStep, result: StepResult) -> None:
        self.__discarded__()

    def __discarded__(self) -> None:
        with Uninterrupted(), torch.no_grad():
            for (module, name), kept in zip(self._places, self._kept, strict=True):
                buffer = getattr(module, name)
                if buffer is None or kept is None or buffer.shape != kept.shape:
                    setattr(module, name, _copy(kept, like=buffer))
                else:
                    buffer.copy_(kept)

    def state_dict(self) -> dict[str, Any]:
        """The copy of the buffers."""
        return {"buffers": list(self._kept)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned."""
        if len(state["buffers"]) != len(self._kept):
            raise ValueError(f"The state has {len(state['buffers'])} buffers, and the model has {len(self._kept)}.")
        self._kept = [_copy(new, like=old) for new, old in zip(state["buffers"], self._kept, strict=True)]


def _copy(buffer: Tensor | None, like: Tensor | None = None) -> Tensor | None:
    return None if buffer is None else buffer.detach().to((buffer if like is None else like).device, copy=True)


def _is_float(buffer: Tensor | None) -> TypeGuard[Tensor]:
    return buffer is not None and buffer.dtype in _FLOATS and buffer.layout is torch.strided


def _is_finite(buffer: Tensor | None) -> bool:
    return not _is_float(buffer) or bool(local(buffer).isfinite().all())


def _norms_are_finite(buffers: list[Tensor | None]) -> bool:
    """A quick test that all buffers are finite, with one read per device. A norm that overflows fails it too."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for buffer in filter(_is_float, buffers):
        by_device.setdefault(buffer.device, []).append(local(buffer).detach())
    norms = (torch.stack(list(multi_tensor.norms(each, 2, None))) for each in by_device.values())
    return all(each.isfinite().all() for each in norms)
