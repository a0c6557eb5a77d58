"""Masters from a checkpoint of another mode, whose weights the model can only load rounded."""

import torch
from torch import Tensor, nn

from ampstep.backends.masters import Masters
from ampstep.core.parameters import Slot
from ampstep.core.torch_internals import local
from ampstep.core.weak_hook import WeakHook, remove_with


class Arrival:
    """Gives each weight that is a rounding of its saved master that master's full precision.

    The model may be loaded before or after the step, so this is done now, whenever the model loads, and a last time
    before the next update. A weight that is no such rounding was edited, and stays.
    """

    def __init__(
        self, saved: dict[Slot, tuple[Tensor, torch.dtype]], masters: Masters, model: nn.Module | None
    ) -> None:
        self._saved, self._masters = saved, masters
        if model is not None:
            remove_with(self, model.register_load_state_dict_post_hook(WeakHook(self._model_loaded)))
        self.refine()

    def _model_loaded(self, *_: object) -> None:
        self.refine()

    def refine(self) -> None:
        with torch.no_grad():
            for slot, (saved, saved_dtype) in self._saved.items():
                weight, target = local(slot.parameter), local(slot.target)
                saved = saved.to(weight.device)
                rounded = (weight == saved.to(saved_dtype).to(weight.dtype)) | (weight == saved.to(weight.dtype))
                refined = torch.where(rounded, saved, weight)
                # Through .data: the last call comes after a backward pass that may have kept its graph.
                target.data.copy_(refined)
                weight.data.copy_(refined)
        self._masters.note_own_writes()
