"""Swapping masters into second parameters on the weights' memory, so that a wrapper keeps its hold on the first ones.

DDP hooks into the autograd node of each parameter. torch makes a new node when a parameter's dtype changes, even for a
moment, and DDP would then stop averaging the gradients without a word.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import Tensor, nn
from torch.optim import Optimizer

from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.torch_internals import parameter_table
from ampstep.distributed.detect import has_several_ranks, wrappers_around
from ampstep.weights.parameters import Slot


@contextmanager
def standing_in(optimizer: Optimizer, slots: Sequence[Slot], is_for_user: bool) -> Iterator[None]:
    """The optimizer has stand-ins for the parameters of `slots`. With `is_for_user` the wrapped model has them too."""
    wrappers = wrappers_around([slot.parameter for slot in slots]) if is_for_user else []
    is_needed = bool(wrappers) if is_for_user else has_several_ranks()
    slots = [slot for slot in slots if is_needed and not slot.sharded]
    stand_ins = {slot.parameter: _stand_in_for(slot.parameter) for slot in slots}
    try:
        _exchange(optimizer, slots, wrappers, stand_ins)
        yield
    finally:
        _exchange(optimizer, slots, wrappers, {stand_in: real for real, stand_in in stand_ins.items()})


@outside_inference_mode
def _stand_in_for(parameter: Tensor) -> Tensor:
    stand_in = nn.Parameter(parameter.detach(), parameter.requires_grad)
    stand_in.__dict__ = vars(parameter)
    return stand_in


def _exchange(
    optimizer: Optimizer, slots: Sequence[Slot], models: Sequence[nn.Module], new: Mapping[Tensor, Tensor]
) -> None:
    for slot in (each for each in slots if each.parameter in new):
        assert slot.master is not None
        if slot.parameter in optimizer.state:
            optimizer.state[new[slot.parameter]] = optimizer.state.pop(slot.parameter)
        slot.parameter = slot.master.weight = new[slot.parameter]
    for group in optimizer.param_groups if new else ():
        group["params"][:] = [new.get(each, each) for each in group["params"]]
    for table in (parameter_table(module) for model in models for module in model.modules()):
        table.update({name: new[each] for name, each in table.items() if each in new})
