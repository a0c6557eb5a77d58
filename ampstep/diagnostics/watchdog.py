"""Warnings of silent mistakes that the step can see. Each is given once, with the names and the fix."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from ampstep._log import Log
from ampstep.compat import torch_internals
from ampstep.compat.graph import nodes_of
from ampstep.compat.optimizers import STEPS_IN_BACKWARD
from ampstep.diagnostics.model_changes import ModelChanges
from ampstep.errors import UnsupportedError, list_names
from ampstep.tensors.precision import Precision
from ampstep.weights.names import model_names
from ampstep.weights.parameters import ParameterSet, Slot

_NOTHING = nullcontext()


class Watchdog:
    """Looks for lost gradients and for parameters that will never train, at moments when that costs almost nothing."""

    def __init__(self, parameters: ParameterSet, log: Log, *, is_scaled: bool, ranks: int) -> None:
        self._parameters, self._log, self._is_scaled, self._ranks = parameters, log, is_scaled, ranks
        self._is_first_backward, self._has_checked_storage = True, False
        self._changes = ModelChanges(parameters.model)
        self._generation = parameters.generation
        self._reported: set[str] = set()

    def watch_model(self) -> None:
        """Starts to watch the step's model anew, after it has been replaced by another object."""
        self._changes = ModelChanges(self._parameters.model)

    def check_first_loss(self, loss: Tensor, precision: Precision) -> None:
        """Refuses a bf16 loss if an `nn.DataParallel` that the step was not given ran its replicas in fp16."""
        if not self._is_first_backward or precision.compute_dtype is not torch.bfloat16:
            return
        model = self._parameters.model
        if model is not None and any(isinstance(module, nn.DataParallel) for module in model.modules()):
            return
        if any(map(torch_internals.copies_to_replicas, nodes_of(loss))) and _computed_in_fp16(loss):
            raise UnsupportedError(
                "The replicas of nn.DataParallel ran in fp16, not in bf16, so small gradients would become 0. Pass the "
                "nn.DataParallel module to the step as its model."
            )

    def around_backward(self, loss: Tensor | None) -> AbstractContextManager[None]:
        return self._first_backward(loss) if self._is_first_backward else _NOTHING

    @contextmanager
    def _first_backward(self, loss: Tensor | None) -> Iterator[None]:
        if loss is not None and not self._is_scaled and _computed_in_fp16(loss):
            self._log.warn_once(
                "unscaled fp16",
                "The forward pass ran in fp16 with no loss scale, so small gradients become 0. Pass precision='fp16' "
                "and leave loss_scale at its default. A GradScaler() is disabled where there is no CUDA.",
            )
        # This waits for the first backward pass, since add_param_group and freezing often follow the constructor.
        self._report_untrained(dict(self._parameters.outsiders()))
        with ExitStack() as stack:
            for optimizer in filter(torch_internals.takes_hooks, self._parameters.optimizers):
                stack.enter_context(optimizer.register_step_pre_hook(_refuse_step))
            yield
        self._is_first_backward = False

    def after_update(self, used: Sequence[Slot]) -> None:
        """Warns of new parameters that will never train, and of a window that gave no gradient at all.

        `used` has the slots that had a gradient. It is ordinary for some to have none, such as an idle expert's.
        """
        if self._changes.happened() or self._generation != self._parameters.generation:
            self._generation = self._parameters.generation
            ours = set(self._parameters.sources)
            names = model_names(self._parameters.model).items()
            outsiders = {name: parameter for parameter, name in names if parameter not in ours}
            self._changes.remember(frozen=[each for each in outsiders.values() if not each.requires_grad])
            self._report_untrained(outsiders)
        if used and not self._has_checked_storage:  # This waits for an update, since the model may yet be cast.
            self._has_checked_storage = True
            self._report_idle_storage()
        if not used and "replaced" not in self._log:
            slots = self._parameters.slots
            names_of_all = [slot.name for slot in slots if slot.in_model.requires_grad] or [slot.name for slot in slots]
            self._log.warn_once(
                "no gradient",
                f"A whole window gave no gradient to any of {list_names(names_of_all)}, so its update changed nothing. "
                "Look for a detach() or frozen parameters. If the model was rebuilt, or loaded with assign=True, build "
                "the optimizer and the step again on its new parameters.",
            )

    def _report_idle_storage(self) -> None:
        """Warns of a `Compact` that asks for smaller masters where no weight is bf16, since only those are split."""
        asked = {slot: slot.storage for slot in self._parameters.slots if slot.storage and slot.in_model.requires_grad}
        if not asked or any(slot.in_model.dtype is torch.bfloat16 for slot in asked):
            return
        saves_nothing = all(each.state_bits == each.grad_bits == 32 for each in asked.values())
        if saves_nothing or any(each.master_bits < 32 for each in asked.values()):
            slot, storage = next(iter(asked.items()))
            self._log.warn_once(
                "idle storage",
                f"storage={storage} saves nothing{'' if saves_nothing else ' on the weights'}: they are "
                f"{slot.in_model.dtype}, and master_bits applies only to bfloat16. Cast the model first, with "
                "ampstep.cast_model(model, torch.bfloat16), or load it with dtype=torch.bfloat16.",
            )

    def _report_untrained(self, outsiders: dict[str, Tensor]) -> None:
        names = [name for name, each in outsiders.items() if each.requires_grad and name not in self._reported]
        self._reported.update(names)
        ours = {slot.name for slot in self._parameters.slots}
        if replaced := [name for name in names if name in ours]:
            self._log.warn(
                "replaced",
                f"The model's {list_names(replaced)} were replaced by new parameters, which will never train: the "
                "optimizer has the old ones. Build the optimizer and the step again, or keep the parameters, as "
                "load_state_dict does without assign=True.",
            )
        if forgotten := [name for name in names if name not in ours]:
            self._log.warn(
                "no optimizer",
                f"Trainable parameters of the model are in no optimizer of this step: {list_names(forgotten)}. It does "
                f"not update them{', nor reduce their gradients across ranks' if self._ranks > 1 else ''}. Add them to "
                "the optimizer or freeze them, unless another step has them.",
            )

    def after_drop(self, pending: int) -> None:
        """Warns if the step is being deleted with `pending` micro-batches that were never applied."""
        if pending:
            self._log.warn_once(
                "open window",
                f"A step was dropped with a window still open: {pending} micro-batch(es) were never applied. Call "
                "flush() after the loop, or discard().",
            )


def _refuse_step(*_: object) -> None:
    raise UnsupportedError(
        f"optimizer.step() was called during the backward pass. {STEPS_IN_BACKWARD} Remove that call."
    )


def _computed_in_fp16(loss: Tensor) -> bool:
    return any(torch.float16 in torch_internals.output_dtypes(node) for node in nodes_of(loss))
