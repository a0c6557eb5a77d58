"""The step of one `fit`, whose masters start from the model's full-precision weights."""

from collections.abc import Collection
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.torch_internals import local
from ampstep.gradients.closed_window import values_of
from ampstep.integrations.driven_step import DrivenStep
from ampstep.integrations.lightning.exact_weights import track
from ampstep.weights.parameters import Slot

STRAY_ADVICE = (
    "Do not call backward() in training_step: add that loss to the one that it returns, with detach() where a head's "
    "gradient is to stop. If those gradients are not meant to train, pass AmpStepPrecision(on_stray_grad='drop')."
)


class LightningStep(DrivenStep):
    """A step with further methods, which are for the plugin and are not public."""

    def __init__(self, optimizer: Optimizer, model: Any, **options: Any) -> None:
        super().__init__(optimizer, model, **options)
        self._inner.micro_batches.strays.advice = STRAY_ADVICE
        self._waiting = {each.weight: each for each in track(model)}
        """The 16-bit weights whose masters have yet to be started. Once training runs, those are the frozen ones."""

    @property
    def waiting(self) -> list[Tensor]:
        return list(self._waiting)

    def start_masters(self) -> None:
        """Gives the masters of newly trainable weights their full-precision values. All ranks must call it."""
        if any(each.requires_grad for each in self._waiting):
            self._start_masters()

    @outside_inference_mode
    def _start_masters(self) -> None:
        inner = self._current()
        inner.parameters.refresh()
        ready = [s for s in inner.parameters.in_model_order if s.parameter in self._waiting and s.source.requires_grad]
        if ready:
            inner.weights.refresh(ready)
        for slot in ready:
            weight = self._waiting.pop(slot.parameter)
            if weight.master is None and weight.values is None:
                weight.master = slot.master
            values = _as_on_rank_0(weight.read(), slot, inner.parameters.model)
            weight.master = slot.master
            weight.write(values)

    def keep_masters(self, model: nn.Module, are_loaded: bool = False) -> None:
        """Leaves the masters with the model. One that was never started counts only if they `are_loaded`."""
        weights = {each.weight: each for each in track(model)}
        for slot in self._inner.parameters.slots_with_masters():
            weight = weights.get(slot.parameter)
            if weight is not None and (are_loaded or slot.parameter not in self._waiting):
                weight.master, weight.values = slot.master, None
                self._waiting.pop(slot.parameter, None)

    @outside_inference_mode
    def own_state(self) -> None:
        """Copies the optimizer's state where it still lies in a checkpoint's memory, which may be a mapped file."""
        for slot in self._inner.parameters.slots:
            state = self._inner.parameters.state_of(slot)
            for key, value in state.items():
                if type(value) is Tensor and not value.is_sparse and not value.untyped_storage().resizable():
                    state[key] = value.clone()

    def strays(self, but: Collection[Slot]) -> list[Slot]:
        """The slots on which a backward pass outside the step has left a gradient."""
        found = [(slot, grad) for slot in self._inner.parameters.slots if (grad := slot.source.grad) is not None]
        return [slot for slot, grad in found if slot not in but and values_of(local(grad)).any()]

    def drop_strays(self) -> None:
        self._inner.micro_batches.strays.drop()


def _as_on_rank_0(values: Tensor, slot: Slot, model: nn.Module | None) -> Tensor:
    """DDP has sent rank 0's weights to all ranks, but in 16 bits. With other low bits the replicas would drift."""
    if not isinstance(model, DistributedDataParallel) or slot.name in model.parameters_to_ignore or slot.sharded:
        return values
    values = values.to(slot.parameter.device).contiguous()
    dist.broadcast(values, dist.get_global_rank(model.process_group, 0), model.process_group)
    return values
