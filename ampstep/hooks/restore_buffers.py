from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ampstep import torch_internals
from ampstep.hooks.base import Hook
from ampstep.weak_hook import WeakHook, remove_with

if TYPE_CHECKING:
    from ampstep.parts import Parts
    from ampstep.result import StepResult
    from ampstep.step import OptimizerStep


class RestoreBuffers(Hook):
    """Puts a model's buffers back when a window is skipped or discarded.

    A forward pass that overflows leaves NaN in BatchNorm's running statistics, and skipping the update does not undo
    that. This hook keeps a copy of the buffers from after the last update or `load_state_dict`. It covers those in
    the model's `state_dict()`, not caches registered with `persistent=False`.

    Args:
        model: Whose buffers to keep. By default the step's model.
    """

    def __init__(self, model: nn.Module | None = None) -> None:
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
        self._model = model
        self._places: list[tuple[nn.Module, str]] = []
        self._kept: list[Tensor] = []

    def _attach(self, parts: Parts) -> None:
        model = parts.parameters.model if self._model is None else self._model
        if model is None:
            raise ValueError("RestoreBuffers needs a model. Pass one to it, or to the step.")
        self._places = torch_internals.persistent_buffers(model)
        for module in dict.fromkeys(module for module, _ in self._places):
            remove_with(self, module.register_load_state_dict_post_hook(WeakHook(self._module_loaded)))
        self._window_is_open = parts.access.window_is_open
        self.snapshot()

    def snapshot(self) -> None:
        """Keeps the buffers as they are now. Call it after changing them by hand, as with `reset_running_stats()`."""
        self._kept = [getattr(module, name).detach().clone() for module, name in self._places]

    def _module_loaded(self, loaded: nn.Module, incompatible_keys: object) -> None:
        # In mid-window the loaded buffers include that window's batches, and the step's checkpoint has the copy.
        if not self._window_is_open():
            for index, (module, name) in enumerate(self._places):
                if module is loaded:
                    self._kept[index] = getattr(module, name).detach().clone()

    def after_update(self, step: OptimizerStep, result: StepResult) -> None:
        self.snapshot()

    def on_skip(self, step: OptimizerStep, result: StepResult) -> None:
        self._on_discard()

    def _on_discard(self) -> None:
        with torch.no_grad():
            for (module, name), kept in zip(self._places, self._kept, strict=True):
                buffer = getattr(module, name)
                if buffer.shape == kept.shape:
                    buffer.copy_(kept)
                else:
                    setattr(module, name, kept.to(buffer.device, copy=True))

    def state_dict(self) -> dict[str, Any]:
        """The copy of the buffers."""
        return {"buffers": list(self._kept)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned."""
        if len(state["buffers"]) != len(self._kept):
            raise ValueError(f"The state has {len(state['buffers'])} buffers, and the model has {len(self._kept)}.")
        self._kept = [new.to(old.device, copy=True) for new, old in zip(state["buffers"], self._kept, strict=True)]
