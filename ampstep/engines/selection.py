"""Which engine does the work. It is chosen for each optimizer at each update, since the user may change anything."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim import Optimizer

from ampstep._log import Log, add_note
from ampstep.compat import torch_internals
from ampstep.engines.base import ENGINE_VARIABLE, TrialFailed, Update
from ampstep.engines.choice import EngineChoice
from ampstep.engines.compact_optimizers import warn_of_default_storage
from ampstep.engines.fused import FusedEngine
from ampstep.engines.rules import RULE_OF
from ampstep.engines.torch import engine as torch_engine
from ampstep.errors import UnsupportedError
from ampstep.gradients.closed_window import Gradients
from ampstep.gradients.norms import as_tensor
from ampstep.storage import conversions, sums
from ampstep.tensors.merging import Merge
from ampstep.tensors.transfers import Measured
from ampstep.weights.parameters import ParameterSet, Slot, sharing_memory, sparse_weights

# torch and Triton begin the message of an error from the device with these words.
_CUDA_ERROR = re.compile(r"CUDA error|Triton Error")


class Engines:
    """Gives each piece of work to a fused engine where one fits, and the rest to the torch engine.

    `veto` is a reason why every optimizer must run its own `step()`. Measuring and summing need no optimizer.
    """

    some_rank_has_code_around_step = False
    """If this is true, all ranks call `optimizer.step()`, since the kernels differ from it in the last bits."""

    def __init__(self, requested: str, parameters: ParameterSet, veto: str | None, log: Log) -> None:
        self._requested, self._parameters, self._veto, self._log = requested, parameters, veto, log
        self.choice = EngineChoice(requested, parameters, log)
        self._reasons: dict[Optimizer, str | None] = {}
        """For each optimizer, why its last update fell to the torch engine, or its first is going to."""
        for optimizer in parameters.optimizers:
            self._record(optimizer, self._why_own_step(optimizer) or self._foresee(optimizer))
        warn_of_default_storage(parameters, log)

    @property
    def fused(self) -> FusedEngine | None:
        return self.choice.fused

    @property
    def name(self) -> str:
        """The name of the fused engine if it serves any optimizer, and otherwise "torch"."""
        return "torch" if self.fused is None or all(self._reasons.values()) else self.fused.name

    @property
    def decides_on_device(self) -> bool:
        choice = self.choice
        return choice.fused is not None and choice.fused.decides_on(choice.device)

    @property
    def why_not_faster(self) -> str | None:
        reasons = {optimizer: why for optimizer, why in self._reasons.items() if why}
        if not reasons:
            return self.choice.why_not_own_kernels
        if len(reasons) == len(self._reasons):
            return "; ".join(dict.fromkeys(reasons.values()))
        return "; ".join(f"{type(each).__name__} runs on torch: {why}" for each, why in reasons.items())

    def measure(self, gradients: Gradients, peaks: bool) -> Measured:
        if (fused := self.choice.for_update()) is not None:
            try:
                return self._measure_on(fused, gradients, peaks)
            except TrialFailed as failure:
                self.choice.leave(failure)
                gradients.described = None
        return torch_engine.measure(gradients, peaks)

    @staticmethod
    def _measure_on(fused: FusedEngine, gradients: Gradients, peaks: bool) -> Measured:
        if (measured := fused.measure(gradients, peaks)) is not None:
            return measured
        # One sparse or fp64 gradient must not slow down all the others.
        device = gradients.tensors[0].device
        covered = [not fused.why_unsupported_tensor("", tensor, device) for tensor in gradients.tensors]
        if not any(covered) or (measured := fused.measure(gradients.select(covered), peaks)) is None:
            return torch_engine.measure(gradients, peaks)
        rest = torch_engine.measure(gradients.select([not each for each in covered]), peaks)
        indices = [[index for index, each in enumerate(covered) if each is wanted] for wanted in (True, False)]
        return torch_engine.interleave([as_tensor(measured, device), rest], indices, device)

    def release_memory(self) -> None:
        """Drops the fused engine's tables and scratch buffers, which the next update makes again."""
        if self.fused is not None:
            self.choice.fused = type(self.fused)()

    def forget_weights(self) -> None:
        if self.fused is not None:
            self.fused.forget_weights()

    def merge(self, how: Merge, wide: Sequence[Tensor], narrow: Sequence[Tensor], batch: object = None) -> None:
        if wide and not self._runs_fused(lambda fused: fused.merge(how, wide, narrow, batch)):
            torch_engine.merge(how, wide, narrow)

    def add(self, addition: sums.Addition, batch: object = None) -> None:
        if not self._runs_fused(lambda fused: fused.add(addition, batch)):
            sums.add(addition)

    def convert(self, conversion: conversions.Conversion, batch: object, small: conversions.SmallBatch | None) -> None:
        if conversion.variant.is_paired or not self._runs_fused(lambda fused: fused.convert(conversion, batch)):
            conversions.convert(conversion, small)

    def _runs_fused(self, work: Callable[[FusedEngine], bool]) -> bool:
        try:
            return self.fused is not None and work(self.fused)
        except TrialFailed as failure:
            self.choice.leave(failure)
            return False

    def explain(self, error: BaseException) -> None:
        """Adds a note to a CUDA error on how to rule out our kernels. CUDA reports a fault only at some later call."""
        is_fault = isinstance(error, RuntimeError) and not isinstance(error, torch.OutOfMemoryError)
        if is_fault and self.fused is not None and self.fused.has_trial and _CUDA_ERROR.search(str(error)):
            add_note(
                error,
                "This step runs ampstep's triton kernels. To rule them out, start again with the environment "
                f"variable {ENGINE_VARIABLE}=torch-fused, which engine='auto' obeys.",
            )

    def assign(
        self, update: Update, refresh_masters: Callable[[Sequence[Slot]], bool]
    ) -> tuple[list[Update], Update | None]:
        """Splits `update` into parts that the fused engine is ready for, and the rest. It changes no weight.

        `refresh_masters` returns whether it has replaced one.
        """
        parts, pending, vetoed = self._split(update)
        if not (pending or vetoed):
            return parts, None
        # A master may serve several parameters, so a new one can spoil another optimizer's plan.
        if refresh_masters(update.only([*vetoed, *(part.optimizers[0] for part in pending)]).gradients.slots):
            pending = parts
        try:
            for part in pending:
                assert self.fused is not None
                self._record(part.optimizers[0], self.fused.prepare(part))
        except TrialFailed as failure:
            self.choice.leave(failure)
            update.gradients.described = None
            return self.assign(update, refresh_masters)
        left = [optimizer for optimizer in update.optimizers if self._reasons[optimizer] or optimizer in vetoed]
        return [part for part in parts if part.optimizers[0] not in left], update.only(left) if left else None

    def batched_parts(self, rest: Update) -> tuple[list[Update], Update | None]:
        """Splits the rest that `assign` returned into parts that can run in batches, and what needs one `step()`."""
        is_offloaded = self._parameters.slots[0].is_offloaded
        compact = [each for each in rest.optimizers if is_offloaded or self._is_compact(each)]
        # A hook on `step()` expects one call for each update, and may look at all gradients.
        if not compact or self.code_around_step() or self.some_rank_has_code_around_step:
            return [], rest
        parameters, slots = self._parameters, rest.gradients.slots
        shared = {slot for members in sharing_memory(parameters, slots) for slot in members}
        # Only an optimizer that has a rule is known to bear a further call for the weights that share memory.
        sharers = {parameters.owners[slot.group] for slot in shared}
        compact = [each for each in compact if type(each) in RULE_OF or each not in sharers]
        parts = []
        for optimizer in compact:
            gradients = rest.gradients.select(
                [parameters.owners[s.group] is optimizer and s not in shared for s in slots]
            )
            # Each part frees its gradients by emptying its list, so the parts must not share one.
            gradients = replace(gradients, tensors=list(gradients.tensors))
            parts.append(replace(rest, optimizers=[optimizer], gradients=gradients))
        if not (left := [each for each in rest.optimizers if each not in compact or each in sharers]):
            return parts, None
        is_left = [parameters.owners[slot.group] not in compact or slot in shared for slot in slots]
        return parts, replace(rest, optimizers=left, gradients=rest.gradients.select(is_left))

    def _is_compact(self, optimizer: Optimizer) -> bool:
        """Whether `storage=` makes any of this optimizer's masters, state or gradients compact."""
        return optimizer in self._parameters.storages and any(
            storage.state_bits < 32 or storage.grad_bits < 32 or slot.parameter.dtype is torch.bfloat16
            for slot in self._parameters.slots_of([optimizer])
            if (storage := slot.storage) is not None
        )

    def _is_beyond_kernels(self, optimizer: Optimizer, update: Update) -> bool:
        """Whether the fused engine passes this work on to the torch engine as a matter of course."""
        if (fused := self.fused) is None:
            return False
        return (update.is_huge and not fused.bears_huge_norms) or (not fused.is_compact and self._is_compact(optimizer))

    def ready_parts(self, update: Update) -> list[Update] | None:
        """Splits `update` by optimizer if the fused engine has a current plan for each. Otherwise it returns `None`."""
        if any(self._why_own_step(each) or self._is_beyond_kernels(each, update) for each in update.optimizers):
            return None
        parts, pending, _ = self._split(update)
        return parts if parts and not pending else None

    def _split(self, update: Update) -> tuple[list[Update], list[Update], list[Optimizer]]:
        """Splits `update` into a part for each optimizer that has gradients and that the kernels can stand in for.

        Returns those parts, the ones among them that need a new plan, and the optimizers that the kernels cannot serve.
        """
        fused = self.choice.fused
        if fused is not None and fused.writes_gradients:
            # This covers all optimizers at once, since the gradients of two of them may share memory.
            update.gradients.own_fp32()
        parts, pending, vetoed = [], [], []
        for optimizer in update.optimizers:
            if (why := self._why_own_step(optimizer)) or self._is_beyond_kernels(optimizer, update):
                self._record(optimizer, why)
                vetoed.append(optimizer)
            elif (part := update.only([optimizer])).gradients.slots:
                parts.append(part)
                if fused is not None and fused.is_ready(part):
                    self._reasons[optimizer] = None
                else:
                    pending.append(part)
            else:
                torch_internals.mark_stepped(optimizer)
        return parts, pending, vetoed

    def _record(self, optimizer: Optimizer, why: str | None) -> None:
        if why and self._requested not in ("auto", "torch"):
            raise UnsupportedError(f"engine={self._requested!r} cannot serve: {why}. Use engine='auto'.")
        self._reasons[optimizer] = why

    def _why_own_step(self, optimizer: Optimizer) -> str | None:
        """Why no kernel can stand in for `optimizer.step()`, whatever its tensors are."""
        choice = self.choice
        if self._requested != "torch" and (why := self._why_not_rule(optimizer)):
            return why
        if choice.fused is None:
            return choice.why_not_own_kernels
        return choice.fused.why_unsupported_rule(RULE_OF[type(optimizer)], choice.device)

    def _why_not_rule(self, optimizer: Optimizer) -> str | None:
        """Why the optimizer's rule cannot stand in for its `step()` on any engine, or `None` if it can."""
        if self._veto:
            return self._veto
        if type(optimizer) not in RULE_OF:
            names = ", ".join(kind.__name__ for kind in RULE_OF)
            return f"the kernels run exactly torch.optim's {names}, not {type(optimizer).__name__}"
        if why := self.code_around_step():
            return why
        if self.some_rank_has_code_around_step:
            return "another rank has hooks on optimizer.step, or has replaced it"
        for group in optimizer.param_groups:
            if group.get("differentiable"):
                return "the optimizer is differentiable"
        return None

    def code_around_step(self) -> str | None:
        """Describes any hook or wrapper on an optimizer's `step`. Such code may use the gradients of all optimizers."""
        for each in self._parameters.optimizers:
            if torch_internals.has_step_hooks(each):
                return "an optimizer has step hooks, which only optimizer.step() calls"
            if torch_internals.step_is_replaced(each):
                return "optimizer.step was replaced"
            kind = type(each)
            is_bypassed = kind in RULE_OF or each in self._parameters.storages
            if is_bypassed and torch_internals.is_foreign(kind.step, kind.__module__.partition(".")[0]):
                return f"{kind.__name__}.step was replaced"
        return None

    def _foresee(self, optimizer: Optimizer) -> str | None:
        """Why the fused engine will not serve this optimizer, as far as its parameters show before any gradient."""
        assert self.fused is not None
        parameters = self._parameters
        trainable = [
            slot for slot in parameters.slots_of([optimizer]) if slot.in_model.requires_grad and not slot.is_placeholder
        ]
        sparse = sparse_weights(parameters.model)
        for slot in trainable:
            if slot.in_model in sparse:
                return f"the gradient of {slot.name} is sparse"
        return self.fused.why_unsupported_weights(trainable, parameters)
