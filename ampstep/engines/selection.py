"""Which engine does the work. It is chosen for each optimizer at each update, since the user may change anything."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ampstep._log import Log, add_note
from ampstep.compat import torch_internals
from ampstep.engines.base import ENGINE_VARIABLE, TrialFailed, Update
from ampstep.engines.choice import EngineChoice, Largest
from ampstep.engines.compact_optimizers import warn_of_default_storage
from ampstep.engines.fused import FusedEngine
from ampstep.engines.plan import formulas_of
from ampstep.engines.rules import RULE_OF
from ampstep.engines.torch import batched
from ampstep.engines.torch import compact as torch_compact
from ampstep.engines.torch import engine as torch_engine
from ampstep.errors import UnsupportedError
from ampstep.gradients.closed_window import Gradients
from ampstep.gradients.norms import as_tensor
from ampstep.storage import conversions, sums
from ampstep.tensors.merging import Merge
from ampstep.tensors.transfers import Measured
from ampstep.weights.parameters import ParameterSet, Slot, sparse_weights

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
        self._compared_kinds: set[object] = set()
        """The kinds of update whose kernels all ranks have tried."""
        self._reasons: dict[Optimizer, str | None] = {}
        """For each optimizer, why its last update fell to the torch engine, or its first is going to."""
        for optimizer in parameters.optimizers:
            self._record(optimizer, self._why_own_step(optimizer) or self._foresee(optimizer))
        warn_of_default_storage(parameters, log)

    @cached_property
    def choice(self) -> EngineChoice:
        return EngineChoice(self._requested, self._parameters, self._log)

    def __getstate__(self) -> dict[str, Any]:
        # A copy chooses its engine again, since it may be opened on a machine that lacks this engine's package.
        return {name: value for name, value in vars(self).items() if name != "choice"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_log": Log(), "_compared_kinds": set()} | state)  # An earlier release's pickle lacks these.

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
                self.choice.note_failure(failure)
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

    def convert(self, conversion: conversions.Conversion, batch: object = None) -> None:
        if not self._runs_fused(lambda fused: fused.convert(conversion, batch)):
            conversions.convert(conversion)

    def _runs_fused(self, work: Callable[[FusedEngine], bool]) -> bool:
        """Gives the fused engine work that has the same bits on all engines, so one rank may fall back by itself."""
        choice = self.choice
        try:
            return choice.fused is not None and not choice.failure and work(choice.fused)
        except TrialFailed as failure:
            choice.note_failure(failure)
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
        self, update: Update, refresh_masters: Callable[[Sequence[Slot]], bool], largest: Largest | None
    ) -> tuple[list[Update], Update | None]:
        """Splits `update` into parts that the fused engine is ready for, and the rest. It changes no weight.

        `refresh_masters` returns whether it has replaced one. `largest` is `None` on one process.
        """
        parts, pending, vetoed = self._split(update)
        if not (pending or vetoed):
            return parts, None
        # A master may serve several parameters, so a new one can spoil another optimizer's plan.
        if refresh_masters(update.only([*vetoed, *(part.optimizers[0] for part in pending)]).gradients.slots):
            pending = parts
        fused = self.fused
        try:
            for part in pending:
                assert fused is not None
                self._record(part.optimizers[0], fused.prepare(part))
        except TrialFailed as failure:
            self.choice.note_failure(failure)
            self.choice.fall_back()
        if largest is None:
            self.choice.compare(None)
        elif fused is not None and fused.has_trial and self.choice.is_shared:
            self._compare_trials(
                [*pending, *(update.only([each]) for each in vetoed if type(each) in RULE_OF)], largest
            )
        if self.fused is not fused:
            update.gradients.described = None
            return self.assign(update, refresh_masters, largest)
        left = [optimizer for optimizer in update.optimizers if self._reasons[optimizer] or optimizer in vetoed]
        return [part for part in parts if part.optimizers[0] not in left], update.only(left) if left else None

    def follow_trials(self, largest: Largest | None, some_rank_failed: bool) -> bool:
        """After an update's read, leaves an engine that has failed a trial. Returns whether any rank has left one."""
        choice = self.choice
        if largest is None:
            return choice.failure is not None and choice.compare(None)
        # The kernel that measures has its trial after the first window's reports were sent, so the ranks ask again.
        is_first = "measure" not in self._compared_kinds
        self._compared_kinds.add("measure")
        is_on_trial = is_first and choice.is_shared and choice.fused is not None and choice.fused.has_trial
        return (some_rank_failed or is_on_trial) and choice.compare(largest)

    def _compare_trials(self, parts: Sequence[Update], largest: Largest) -> None:
        """Before a new kernel writes on any rank, all hear whether it has passed on the others.

        That is a collective, so what counts as new must be the same on all ranks. It goes by the rules and the weights'
        dtypes, and not by what this rank has compiled or leaves to `optimizer.step()`.
        """
        kinds: set[object] = set()
        for part in parts:
            formulas = formulas_of(part)
            kinds.update((formulas[slot.group], slot.parameter.dtype) for slot in part.gradients.slots)
        if not kinds <= self._compared_kinds:
            self._compared_kinds |= kinds
            self.choice.compare(largest)

    def compact_parts(self, rest: Update) -> tuple[list[Update], Update | None]:
        """Splits the rest that `assign` returned into parts for `torch.compact`, and what needs `optimizer.step()`."""
        compact = [each for each in rest.optimizers if self._is_compact(each) and not self._why_not_rule(each)]
        if not compact:
            return [], rest
        parts = []
        for optimizer in compact:
            part = rest.only([optimizer])
            parts.append(replace(part, gradients=part.gradients.select(torch_compact.covered(part))))
        taken = {slot for part in parts for slot in part.gradients.slots}
        left = rest.gradients.select([slot not in taken for slot in rest.gradients.slots])
        owners = {self._parameters.owners[slot.group] for slot in left.slots}
        optimizers = [each for each in rest.optimizers if each in owners or each not in compact]
        return parts, replace(rest, optimizers=optimizers, gradients=left) if optimizers else None

    def batched_parts(self, rest: Update) -> tuple[list[Update], Update | None]:
        """Splits the rest that `compact_parts` returned into parts for `torch.batched`, and what needs one `step()`."""
        others = [each for each in rest.optimizers if type(each) not in RULE_OF and self._is_compact(each)]
        # A hook on `step()` expects one call for each update, and may look at all gradients.
        if not others or self.code_around_step() or self.some_rank_has_code_around_step:
            return [], rest
        parts = [rest.only([each]) for each in others]
        parts = [part for part in parts if not batched.shares_memory(self._parameters, part.gradients.slots)]
        left = [each for each in rest.optimizers if not any(each is part.optimizers[0] for part in parts)]
        remainder = rest.only(left) if left else None
        # Each part gets a list of its own, since it empties that.
        return [replace(p, gradients=replace(p.gradients, tensors=list(p.gradients.tensors))) for p in parts], remainder

    def _is_compact(self, optimizer: Optimizer) -> bool:
        """Whether `storage=` makes any of this optimizer's masters, state or gradients compact."""
        return optimizer in self._parameters.storages and any(
            storage.state_bits < 32 or storage.grad_bits < 32 or slot.parameter.dtype is torch.bfloat16
            for slot in self._parameters.slots_of([optimizer])
            if (storage := slot.storage) is not None
        )

    def _lacks_formats_for(self, optimizer: Optimizer) -> bool:
        fused = self.choice.fused
        return fused is not None and not fused.is_compact and self._is_compact(optimizer)

    def ready_parts(self, update: Update) -> list[Update] | None:
        """Splits `update` by optimizer if the fused engine has a current plan for each. Otherwise it returns `None`."""
        if any(self._why_own_step(each) or self._lacks_formats_for(each) for each in update.optimizers):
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
            if (why := self._why_own_step(optimizer)) or self._lacks_formats_for(optimizer):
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
        return None

    def _foresee(self, optimizer: Optimizer) -> str | None:
        """Why the fused engine will not serve this optimizer, as far as its parameters show before any gradient."""
        assert self.fused is not None
        parameters = self._parameters
        trainable = [
            slot for slot in parameters.slots_of([optimizer]) if slot.source.requires_grad and not slot.is_placeholder
        ]
        sparse = sparse_weights(parameters.model)
        for slot in trainable:
            if slot.source in sparse:
                return f"the gradient of {slot.name} is sparse"
        return self.fused.why_unsupported_weights(trainable, parameters)
