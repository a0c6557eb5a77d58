"""Mistakes that would spoil a run in silence. Those that may be intended are warnings, and the others errors."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor

from ampstep._log import Log
from ampstep.compat import distributed_internals, torch_internals
from ampstep.compat.graph import nodes_of
from ampstep.compat.optimizers import STEPS_IN_BACKWARD
from ampstep.compat.torch_internals import version
from ampstep.diagnostics.model_changes import ModelChanges
from ampstep.errors import UnsupportedError, list_names
from ampstep.policies.loss_scale import Scale
from ampstep.tensors.precision import Precision
from ampstep.weights.names import model_names
from ampstep.weights.parameters import ParameterSet, Slot

_NOTHING = nullcontext()


class Watchdog:
    """Looks for lost gradients and for parameters that will never train, at moments when that costs almost nothing."""

    def __init__(self, parameters: ParameterSet, log: Log, scale: Scale, *, has_chosen_scale: bool, ranks: int) -> None:
        self._parameters, self._log, self._ranks = parameters, log, ranks
        self._is_scaled, self._has_chosen_scale = scale.in_use, has_chosen_scale
        self._is_first_backward, self._has_checked_storage = True, False
        self._changes = ModelChanges(parameters.model)
        self._generation = parameters.generation
        self._reported: set[str] = set()
        self._untrained: dict[str, Tensor] = {}
        """The model's trainable parameters that are in no optimizer, if their gradients are not true ones."""
        self._versions: dict[str, int] = {}

    def watch_model(self) -> None:
        """Starts to watch the step's model anew, after it has been replaced by another object."""
        self._changes = ModelChanges(self._parameters.model)

    def check_first_loss(self, loss: Tensor, precision: Precision) -> None:
        """Refuses a forward pass that has run in fp16 although the step has no loss scale."""
        if not self._is_first_backward or self._is_scaled or not _computed_in_fp16(loss):
            return
        if self._has_chosen_scale:
            self._log.warn_once(
                "unscaled fp16",
                "The forward pass ran in fp16, and the GradScaler is disabled, so small gradients become 0. A "
                "GradScaler() is disabled where there is no CUDA. Leave loss_scale out to get a scale.",
            )
        elif precision.compute_dtype is torch.bfloat16 and any(map(torch_internals.copies_to_replicas, nodes_of(loss))):
            raise UnsupportedError(
                "The replicas of nn.DataParallel ran in fp16, not in bf16, so small gradients would become 0. Pass the "
                "nn.DataParallel module to the step as its model."
            )
        else:
            raise UnsupportedError(
                "The forward pass ran in fp16, and the step has no loss scale, so small gradients would become 0. Pass "
                "precision='fp16'. If only a part of the model is fp16, pass loss_scale=ampstep.LossScale(), or "
                "loss_scale=1 to go on without a scale."
            )

    def around_backward(self) -> AbstractContextManager[None]:
        return self._first_backward() if self._is_first_backward else _NOTHING

    @contextmanager
    def _first_backward(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in filter(torch_internals.takes_hooks, self._parameters.optimizers):
                stack.enter_context(optimizer.register_step_pre_hook(_refuse_step))
            yield
        self._is_first_backward = False

    def before_window(self) -> None:
        """Looks for parameters that have replaced the optimizer's, and for those that something else trains."""
        if self._changes.happened() or self._generation != self._parameters.generation:
            self._look_at_model()
        if edited := [name for name, seen in self._versions.items() if version(self._untrained[name]) != seen]:
            self._versions = {}
            if edited := [name for name in edited if not self._has_another_step(self._untrained[name])]:
                flaw = "are not reduced across the ranks" if self._ranks > 1 else "still have the loss scale"
                raise UnsupportedError(
                    f"Something outside the step has changed {list_names(edited)}, whose gradients {flaw}. Give the "
                    "step their optimizer too, as in OptimizerStep([first, second], model). If they are not meant to "
                    "train, freeze them."
                )

    def _look_at_model(self) -> None:
        model, slots = self._parameters.model, {slot.name for slot in self._parameters.slots}
        sharded = [] if model is None else list(filter(distributed_internals.is_fsdp2, model.modules()))
        # After a forward pass, FSDP shows whole tensors in place of the optimizer's shards.
        ours, whole = set(self._parameters.sources), set(distributed_internals.fsdp_unsharded_parameters(sharded))
        outsiders = {
            name: each
            for each, name in model_names(model).items()
            if each not in ours and not (name in slots and each in whole)
        }
        untrained = {name: each for name, each in outsiders.items() if each.requires_grad}
        if untrained and self._parameters.of_other_steps():
            theirs = {each for other in self._parameters.of_other_steps() for each in other.sources}
            untrained = {name: each for name, each in untrained.items() if each not in theirs}
        if replaced := [name for name in untrained if name in slots]:
            raise UnsupportedError(
                f"The model's {list_names(replaced)} were replaced by new parameters, which would never train: the "
                "optimizer has the old ones. Build the optimizer and the step again, or keep the parameters, as "
                "load_state_dict does without assign=True."
            )
        self._generation = self._parameters.generation
        self._changes.remember(frozen=[each for each in outsiders.values() if not each.requires_grad])
        self._untrained, self._versions = untrained if self._is_scaled or self._ranks > 1 else {}, {}
        if forgotten := [name for name in untrained if name not in self._reported]:
            self._reported.update(forgotten)
            self._log.warn(
                "no optimizer",
                f"Trainable parameters of the model are in no optimizer of this step: {list_names(forgotten)}. It does "
                f"not update them{', nor reduce their gradients across ranks' if self._ranks > 1 else ''}. Add them to "
                "the optimizer, or freeze them.",
            )

    def _has_another_step(self, parameter: Tensor) -> bool:
        return any(parameter is each for other in self._parameters.of_other_steps() for each in other.sources)

    def after_update(self, used: Sequence[Slot]) -> None:
        """`used` has the slots that had a gradient. It is ordinary for some to have none, such as an idle expert's."""
        self._versions = {name: version(each) for name, each in self._untrained.items() if each.grad is not None}
        if used and not self._has_checked_storage:  # This waits for an update, since the model may yet be cast.
            self._has_checked_storage = True
            self._report_idle_storage()
        if not used:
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
    found = (torch_internals.output_dtypes(node) + torch_internals.saved_dtypes(node) for node in nodes_of(loss))
    return any(torch.float16 in dtypes for dtypes in found)
