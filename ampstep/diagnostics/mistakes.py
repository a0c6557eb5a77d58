"""Silent mistakes that can be seen from inside the step. Each is a warning, once."""

from typing import Any

import torch
from torch import Tensor

from ampstep.core import torch_internals
from ampstep.core.log import Log
from ampstep.core.parameters import ParameterSet
from ampstep.errors import list_names


class Mistakes:
    """Looks for them where that costs the rest of the run nothing."""

    def __init__(self, parameters: ParameterSet, log: Log, *, is_scaled: bool, ranks: int) -> None:
        self._parameters, self._log, self._is_scaled, self._ranks = parameters, log, is_scaled, ranks

    def check_first_loss(self, loss: Tensor) -> None:
        if not self._is_scaled and _computed_in_fp16(loss):
            self._log.warn_once(
                "unscaled fp16",
                "The forward pass ran in fp16 with no loss scale, so small gradients become 0. Pass precision='fp16' "
                "and leave loss_scale at its default. A GradScaler() is disabled where there is no CUDA.",
            )
        # Not at construction: add_param_group and freezing often come just after it.
        if forgotten := [name for name, parameter in self._parameters.outsiders() if parameter.requires_grad]:
            self._log.warn_once(
                "no optimizer",
                f"Trainable parameters of the model are in no optimizer of this step: {list_names(forgotten)}. It does "
                f"not update them{', nor reduce their gradients across ranks' if self._ranks > 1 else ''}. Add them to "
                "the optimizer or freeze them, unless another step has them.",
            )

    def check_dropped(self, pending: int) -> None:
        if pending:
            self._log.warn_once(
                "open window",
                f"A step was dropped with a window still open: {pending} micro-batch(es) were never applied. Call "
                "flush() after the loop, or discard().",
            )


def _computed_in_fp16(loss: Tensor) -> bool:
    waiting: list[Any] = [loss.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if node is None:
            continue
        if torch.float16 in torch_internals.output_dtypes(node):
            return True
        fresh = {earlier for earlier, _ in node.next_functions} - seen
        seen |= fresh
        waiting.extend(fresh)
    return False
