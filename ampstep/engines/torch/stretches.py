"""Showing an elementwise optimizer a stretch of a long parameter as if it were a parameter of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor, nn

from ampstep.compat.torch_internals import local
from ampstep.storage.formats import BLOCK
from ampstep.storage.packs import Pack, blocks_in
from ampstep.storage.sums import Sums
from ampstep.tensors.batches import Piece
from ampstep.tensors.layout import stretch_of
from ampstep.weights.masters import Master
from ampstep.weights.parameters import ParameterSet, Slot


@contextmanager
def stretch(parameters: ParameterSet, slot: Slot, piece: Piece) -> Iterator[Slot]:
    """A slot on a part of the memory of `slot`, whose state must be complete. The last stretch counts the step."""
    states, state, (_, start, size) = parameters.owners[slot.group].state, parameters.state_of(slot), piece

    def cut(key: str, tensor: Tensor) -> Tensor:
        if key.endswith("_scales"):
            return stretch_of(tensor, start // BLOCK, blocks_in(size))
        return tensor.clone() if key == "step" else stretch_of(local(tensor).data, start, size)

    weight, master = nn.Parameter(cut("", slot.parameter)), None
    if slot.master is not None:
        master = Master(weight)
        master.bits = slot.master.bits
        master.values, master.low = (
            None if each is None else cut("", each) for each in (slot.master.values, slot.master.low)
        )
    shaped = (key for key, each in state.items() if isinstance(each, Tensor))
    states[weight] = {
        key: cut(key, state[key])
        for key in shaped
        if key == "step" or key.endswith("_scales") or local(state[key]).shape == local(slot.parameter).shape
    }
    try:
        yield replace(slot, parameter=weight, in_model=weight, sharded=False, master=master, first_element=start)
        if "step" in state and start + size == local(slot.parameter).numel():
            state["step"].copy_(states[weight]["step"])
    finally:
        del states[weight]


def gradient_of(gradient: Tensor, piece: Piece) -> Tensor:
    """That stretch of a gradient in any format, in fp32. It must not be written."""
    return Sums([gradient]).load(Pack([piece._replace(tensor=0)], gradient.device)).view(-1)[: piece.size]
