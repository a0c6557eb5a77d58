"""Backward passes under `apex.amp`, which scales the loss and unscales the gradients by itself."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ampstep.compat import apex
from ampstep.errors import UnsupportedError
from ampstep.gradients.arrival import EarlyBuckets
from ampstep.gradients.backend import Backend
from ampstep.gradients.window import Window
from ampstep.tensors.precision import at_least_fp32


class ApexBackend(Backend):
    """Runs each backward pass inside `amp.scale_loss`, and takes the unscaled gradients from there."""

    def check(self) -> None:
        known = apex.prepared_parameters(self._parameters.optimizers)
        for slot in self._parameters.slots:
            if slot.in_model.requires_grad and id(slot.in_model) not in known:
                raise UnsupportedError(
                    f"{slot.name} was unfrozen after apex made its masters, so apex would leave its gradient scaled. "
                    "Keep it out of the optimizer while it is frozen, and add it with add_param_group."
                )

    def own_arithmetic(self) -> AbstractContextManager[None]:
        return apex.without_casts()

    def check_custom_backward(self) -> None:
        raise UnsupportedError(
            "custom_backward cannot work with apex, which must scale each backward pass itself. Use an on_backward "
            "hook, or precision='fp16'."
        )

    def backward(
        self, loss: Tensor, factor: float, window: Window, retain_graph: bool, buckets: EarlyBuckets | None = None
    ) -> None:
        self._accumulator.make_editable(window)
        self._parameters.clear_grads()
        # This must be a list, because apex counts the gradients twice if it is given a tuple.
        optimizers = list(self._parameters.optimizers)
        with torch.enable_grad(), apex.amp().scale_loss(loss.float() * factor, optimizers) as scaled:
            scaled.backward(retain_graph=retain_graph)
        patched = [optimizer for optimizer in optimizers if apex.will_skip(optimizer)]
        for optimizer in patched:
            optimizer.step()  # This call uses up apex's pending skip, which would swallow the next good update.
        window.overflowed |= bool(patched)
        for slot in self._parameters.slots:
            # After an overflow the masters' gradients are garbage, but the model's still show where it happened.
            grad = (slot.in_model if patched else slot.parameter).grad
            if grad is not None:
                total = window.sums.get(slot)
                grad = grad.detach().to(at_least_fp32(grad.dtype), copy=total is None)
                window.sums[slot] = grad if total is None else grad + total if total.is_sparse else total.add_(grad)
        self._parameters.clear_grads()
