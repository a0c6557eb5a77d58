"""Showing true gradients to code that knows only the model, and not the masters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ampstep._log import add_note
from ampstep.weights.parameters import ParameterSet, Slot


@contextmanager
def gradients_on_model(parameters: ParameterSet, slots: Sequence[Slot]) -> Iterator[None]:
    """Inside, a weight's `.grad` is the very tensor that its master has. A new `.grad` replaces both."""
    shown = {
        slot: grad
        for slot in slots
        if slot.in_model is not slot.optimized and slot.in_model.device == slot.optimized.device
        if (grad := slot.optimized.grad) is not None
    }
    for slot, grad in shown.items():
        parameters.set_grad(slot.in_model, grad)
    try:
        yield
    except RuntimeError as error:
        if shown and "assign a gradient" in str(error):
            add_note(error, "A 16-bit weight's .grad is fp32 here. Edit it in place, or assign to its master's.")
        raise
    for slot, grad in shown.items():
        if (now := slot.in_model.grad) is not grad:
            slot.optimized.grad = None
            if now is not None:
                parameters.set_grad(slot.optimized, now.to(slot.exact_dtype))
        slot.in_model.grad = None
