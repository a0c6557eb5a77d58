"""The full-precision value of each 16-bit weight, also while no step trains it.

Lightning builds an optimizer, and so a step, for each `fit`. A weight's low bits must last from the cast to the first
step, and from each step to the next. They belong to the model, since the next `fit` may have another Trainer, another
plugin, and even another LightningModule around the same layers.
"""

from collections.abc import Iterable
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.torch_internals import local
from ampstep.storage import split
from ampstep.tensors.precision import HALF_DTYPES
from ampstep.weights.casting import cast_model
from ampstep.weights.master import Master, with_edits
from ampstep.weights.saved_master import is_rounding

# A weight's layer keeps its entry alive. A weak reference to the weight itself would make torch refuse to swap it.
_by_layer: "WeakKeyDictionary[nn.Module, list[ExactWeight]]" = WeakKeyDictionary()
_by_id: "WeakValueDictionary[int, ExactWeight]" = WeakValueDictionary()


class ExactWeight:
    """Reads and writes this rank's part of a weight at full precision. An edit of the weight itself always wins."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.master: Master | None = None
        """The master that the latest step to train the weight had for it."""
        self.values: Tensor | None = None
        """Until there is a master: the weight in fp32, on the CPU, unless the weight itself holds every bit."""

    def _fitting_master(self) -> Master | None:
        """The master, unless the weight has since been cast or resized."""
        master, weight = self.master, local(self.weight)
        if master is None or master.dtype is not weight.dtype:
            return None
        kept = master.low if master.values is None else local(master.values)
        return master if kept is None or kept.shape == weight.shape else None

    @outside_inference_mode
    def read(self) -> Tensor:
        """The values in at least fp32, on the weight's device or the CPU. They are not to be written to."""
        weight, master = local(self.weight).detach(), self._fitting_master()
        if weight.dtype not in HALF_DTYPES:
            return weight
        if master is not None and master.values is not None:
            values = local(master.values).detach()
            return with_edits(values, weight.to(values.device))
        if master is not None and master.low is not None:
            return split.joined(weight, master.low)
        if self.values is not None and self.values.shape == weight.shape:
            weight = weight.cpu()
            return torch.where(is_rounding(weight, self.values, weight.dtype), self.values, weight)
        return weight.float()

    @outside_inference_mode
    def write(self, values: Tensor) -> None:
        """Sets the weight and its low bits. It may keep `values`, which the caller must then leave unchanged."""
        weight, master, values = local(self.weight).data, self._fitting_master(), values.detach()
        self.values = None
        if master is not None and master.low is not None:
            # Between two runs, the low bits may be on another device than the weight.
            high = torch.empty_like(master.low, dtype=weight.dtype)
            split.SplitMasters([high], [master.low]).store_whole([values.float()])
            weight.copy_(high)
        elif master is not None and master.values is not None:
            master.assign(values)
        elif master is not None:
            weight.copy_(values)  # A master of 16 bits is only the weight.
        else:
            weight.copy_(values)
            self.write_low_bits(values)

    @outside_inference_mode
    def write_low_bits(self, values: Tensor) -> None:
        """As `write`, for a weight that is a rounding of `values` already. It may have rounded ties either way."""
        if self._fitting_master() is not None:
            self.write(values)
        elif self.weight.dtype in HALF_DTYPES:
            values = values.to("cpu", torch.float32)
            self.values = None if torch.equal(values.to(self.weight.dtype), values) else values


def exact(weight: Tensor) -> ExactWeight:
    return _by_id.get(id(weight)) or ExactWeight(weight)


def track(model: nn.Module) -> list[ExactWeight]:
    """From now on, what is written to these weights lasts as long as their layers. Returns the 16-bit ones."""
    for layer in model.modules():
        _by_layer[layer] = [_by_id.setdefault(id(each), exact(each)) for each in _real(layer.parameters(recurse=False))]
    return [exact(each) for each in _real(model.parameters()) if each.dtype in HALF_DTYPES]


def cast_exactly(model: nn.Module, dtype: torch.dtype) -> None:
    """`cast_model`, which keeps the bits that the cast takes from each weight."""
    track(model)
    before = {each: each.data for each in _real(model.parameters())}
    cast_model(model, dtype)
    while before:
        weight, values = before.popitem()
        if weight.dtype is dtype:
            exact(weight).write_low_bits(values)


def widen_for_good(model: nn.Module) -> None:
    """Makes each 16-bit weight an fp32 tensor on the CPU that has all its bits."""
    for each in track(model):
        each.weight.data = each.read().cpu()


def _real(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [each for each in parameters if each.is_floating_point() and not (each.is_meta or is_lazy(each))]
