"""Showing true gradients to code that knows only the model, and not the masters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ampstep.core.log import add_note
from ampstep.core.parameters import ParameterSet, Slot
from ampstep.core.torch_internals import get_data, set_data


@contextmanager
def gradients_on_model(parameters: ParameterSet, slots: Sequence[Slot]) -> Iterator[None]:
    """Inside, a weight's `.grad` is the very tensor that its master has. What is put there instead counts."""
    shown = {slot: slot.target.grad for slot in slots if slot.source is not slot.target}
    shown = {slot: grad for slot, grad in shown.items() if slot.source.device == slot.target.device}
    for slot, grad in shown.items():
        # torch checks a gradient's dtype only when it is assigned.
        weight = get_data(slot.source)
        set_data(slot.source, slot.target)
        try:
            parameters.set_grad(slot.source, grad)
        finally:
            set_data(slot.source, weight)
    try:
        yield
    except RuntimeError as error:
        if shown and "assign a gradient" in str(error):
            add_note(error, "A 16-bit weight's .grad is fp32 here. Edit it in place, or assign to its master's.")
        raise
    for slot, grad in shown.items():
        if (now := slot.source.grad) is not grad:
            slot.target.grad = None if now is None else now.to(slot.target.dtype)
        slot.source.grad = None
