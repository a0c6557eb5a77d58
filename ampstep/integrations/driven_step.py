"""A step whose windows, schedulers and checkpoints are a framework's to manage."""

import inspect
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ampstep._validation import Loss
from ampstep.checkpoint.section import Draft
from ampstep.compat import torch_internals
from ampstep.compat.inference import outside_inference_mode
from ampstep.errors import CheckpointError
from ampstep.hooks.base import Hook
from ampstep.result import StepResult
from ampstep.step import OptimizerStep
from ampstep.storage.compact import parse_storage
from ampstep.tensors.tables import BF16
from ampstep.tensors.transfers import sendable
from ampstep.weights import low_bits
from ampstep.weights.optimizer_files import OptimizerFiles, without_masters


def checked_options(options: object, owned: Mapping[str, str]) -> dict[str, Any]:
    """Checks arguments for the step. `owned` names those that the framework sets, and where to set each instead."""
    if not isinstance(options, Mapping):
        raise TypeError(f"step_options must be a dict of OptimizerStep's keyword arguments, got {options!r}.")
    parameters = inspect.signature(OptimizerStep).parameters.values()
    known = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY and each.name not in owned]
    for name in options:
        if name in owned:
            raise ValueError(f"{name} is the framework's to set, not the step's. Use {owned[name]}.")
        if name not in known:
            raise TypeError(f"The step has no option {name!r}. It has {', '.join(known)}.")
    parse_storage(options.get("storage"))
    hooks = options.get("hooks", ())
    return {**options, "hooks": list(hooks) if isinstance(hooks, Iterable) else [hooks]}


def has_own_clipping(options: Mapping[str, Any]) -> bool:
    return "clip" in options or "max_grad_norm" in options


def overrides(value: object, base: type, method: str) -> bool:
    found = getattr(value, method, None)
    return found is not None and getattr(found, "__func__", found) is not getattr(base, method)


class BeforeUpdate(Hook):
    """Calls a function while the true gradients are on `.grad`."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def before_update(self, step: OptimizerStep) -> None:
        self._function()


class DrivenStep(OptimizerStep):
    """A step with further methods, which are for the integrations and are not public."""

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self._inner.parameters.optimizers

    @property
    def reevaluates(self) -> bool:
        return self._inner.state.reevaluates

    @property
    def is_compact(self) -> bool:
        return bool(self._inner.parameters.storages or self._inner.parameters.state_host)

    @property
    def has_masters(self) -> bool:
        return self._inner.parameters.any_master()

    def close_after_next(self, closes: bool | None) -> None:
        """Says whether the next micro-batch closes the window, so that DDP's reduction can overlap its backward pass.

        With `None`, only `flush()` closes it.
        """
        self.accumulation_steps = None if closes is None else self.pending + (1 if closes else 2)

    def feed(self, loss: Loss, closes: bool, weight: float | Tensor = 1.0) -> StepResult:
        self.close_after_next(closes)
        return self(loss, weight=weight)

    @outside_inference_mode
    def follow_model(self) -> None:
        """The run is over. Brings all that the step keeps to where the model is, and drops what it can make again."""
        inner = self._inner
        if inner.state.busy or not inner.weights.is_at_rest:
            return
        inner.engines.release_memory()
        inner.weights.publish_edits()
        # After training, a model may be cast to a dtype that the step would refuse, so those weights are left out.
        placed = inner.parameters.slots_with_masters()
        inner.weights.refresh([slot for slot in placed if slot.parameter.dtype is inner.precision.compute_dtype])
        for slot in inner.parameters.slots:
            slot.buffer = None
        if inner.parameters.sum_host is not None:
            inner.parameters.sum_host.release()
        inner.state.window.follow_parameters(torch_internals.local(inner.parameters.sources[0]).device)
        inner.micro_batches.buffers.follow_model()
        inner.hooks.call_moved()

    def let_go_of_ddp(self) -> None:
        """The framework has unwrapped the model. DDP's buckets are freed only when nothing refers to it."""
        inner = self._inner
        if isinstance(wrapper := inner.parameters.model, DistributedDataParallel):
            from ampstep.distributed.ddp import DataParallel

            assert isinstance(inner.ranks, DataParallel)
            inner.ranks.let_go()
            inner.parameters.model = self._arguments["model"] = wrapper.module
            self._follows_casts = False
            inner.micro_batches.watchdog.watch_model()

    @property
    def saves_collectively(self) -> bool:
        return self._inner.parameters.any_sharded

    @contextmanager
    def saving_in(self, folder: str | os.PathLike[str] | None) -> Iterator[None]:
        """For a save that is complete before training goes on. Inside, saving takes next to no memory.

        `optimizer.state_dict()` gives compact moments in bf16, which is exact and which the stock classes load. Those
        that are 8-bit and on the CPU are widened into a temporary file in `folder`, which must exist, or with `None`
        into memory. It leaves the masters to `state_beside_optimizer()`, which then copies nothing on the CPU.
        """
        without_state = [each for each in self.optimizers if not each.state]
        try:
            with without_masters(self.optimizers, BF16, folder):
                yield
        finally:
            # Under FSDP, torch lets them make an update of zeros to have state to save. Adam must not count that.
            for optimizer in without_state:
                optimizer.state.clear()

    def check_loadable(self) -> None:
        self._check_free("load_state()", CheckpointError)

    def start_anew(self) -> None:
        """A checkpoint is about to be loaded. If it has no low bits, the weights are to have none of this run's."""
        self.discard()
        for slot in self._inner.parameters.slots_with_masters():
            low_bits.drop_low_bits(slot.parameter)

    @outside_inference_mode
    def state_beside_optimizer(self) -> dict[str, Any]:
        """The state to save beside the optimizer's own `state_dict()`. Rank 0's loads on any number of ranks."""
        inner = self._current()
        # For a sharded optimizer that has no state yet, frameworks save that of a made-up update.
        is_needed = inner.parameters.any_sharded and not all(each.state for each in inner.parameters.optimizers)
        is_saving = not OptimizerFiles.of(inner.parameters.optimizers[0]).form.has_masters
        state = self._save(Draft(False, is_needed, has_window=inner.ranks.size == 1, is_written_at_once=is_saving))
        return _whole(state, keeps=inner.ranks.rank == 0) if inner.parameters.any_sharded else state

    @outside_inference_mode
    def load_beside_optimizer(self, state: Mapping[str, Any]) -> None:
        self._load(state, strict=False, has_optimizer_state=isinstance(state, Mapping) and "optimizer_state" in state)


def _whole(state: Any, keeps: bool) -> Any:
    """Gathers the sharded tensors of `state` one at a time. Only the rank that `keeps` them holds them all."""
    if isinstance(state, dict):
        return {key: _whole(value, keeps) for key, value in state.items()}
    if not torch_internals.is_dtensor(state):
        return state
    whole = torch_internals.gathered(sendable(state).to(state.device_mesh.device_type))
    return whole.to("cpu", state.dtype) if keeps else None
