"""The inside of a drop-in optimizer: a step without backward passes, which hands `.grad` to an update's stages."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ampstep._build import build_for_loop
from ampstep._validation import checked_loss
from ampstep.compat.autocast import autocast
from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.torch_internals import is_any_autocast_enabled, local
from ampstep.distributed.detect import has_several_ranks
from ampstep.gradients.accumulator import local_shard
from ampstep.optim.options import without_grad_bits
from ampstep.optim.ranks import Replicas, refuse_norm_of_a_part
from ampstep.optim.stand_ins import standing_in
from ampstep.result import StepResult
from ampstep.storage.compact import parse_storage
from ampstep.tensors.devices import widest_float
from ampstep.tensors.transfers import read
from ampstep.weights import low_bits
from ampstep.weights.kept import kept_with

_grad = attrgetter("grad")
_NO_SALT = -1


@dataclass
class Progress:
    """What passes to a step that is built anew, or to a copy of the optimizer."""

    updates: int = 0
    skips: int = 0
    skips_in_a_row: int = 0
    salt: int | None = None
    grad_norm: float | None = None

    @property
    def noise(self) -> tuple[int, int]:
        """What the rounding noise goes by. A distributed checkpoint keeps a tuple whole."""
        return self.updates, _NO_SALT if self.salt is None else self.salt


class LoopStep:
    """Is built for one precision mode, and for parameters that are either sharded or not."""

    @outside_inference_mode
    def __init__(self, plain: Optimizer, options: Mapping[str, Any], progress: Progress) -> None:
        self._plain, self._clips = plain, options["max_grad_norm"] is not None
        self._has_several_ranks = has_several_ranks()
        # DDP sends rank 0's weights to the others, but not what a cast has rounded away. So no rank may take that.
        for weight in (each for group in plain.param_groups for each in group["params"] if self._has_several_ranks):
            if (kept := kept_with(weight)) is not None:
                kept.unrounded = None
        storage = without_grad_bits(parse_storage(options["storage"]))
        inner = self._inner = build_for_loop(self, plain, {**options, "storage": storage})
        inner.weights.around_swap = partial(standing_in, plain)
        inner.skips.skips, inner.skips.skips_in_a_row = progress.skips, progress.skips_in_a_row
        self.resume(progress.noise)
        self._grad_norm, self._was_sharded = progress.grad_norm, inner.parameters.any_sharded
        self._layouts, self._replicas = inner.parameters.layouts, Replicas(inner)
        self._checked_generation: int | None = None
        self._no_loss: Tensor | None = None

    @property
    def progress(self) -> Progress:
        skips = self._inner.skips
        return Progress(skips.updates, skips.skips, skips.skips_in_a_row, self._inner.salt.value, self._grad_norm)

    def resume(self, noise: tuple[int, int] | None) -> None:
        updates, salt = noise or (0, _NO_SALT)
        self._inner.skips.updates = updates
        self._inner.salt.restore(None if salt == _NO_SALT else salt, 0)
        self._inner.engines.forget_weights()

    def publish_edits(self) -> None:
        self._inner.weights.publish_edits()

    def fits(self) -> bool:
        """Follows changes to the parameters. Returns false if they call for a new step."""
        parameters = self._inner.parameters
        if self._inner.state.busy or not self._inner.weights.is_at_rest:
            return True
        parameters.refresh()
        parameters.refuse_resized(())
        if self._layouts == parameters.layouts:
            return True
        self._layouts, self._no_loss = parameters.layouts, None
        return parameters.any_sharded == self._was_sharded and not self._inner.has_other_precision()

    def update(self, closure: Callable[[], Any] | None, grad_scale: Tensor | None, found_inf: Tensor | None) -> Any:
        """`grad_scale` and `found_inf` are those that a GradScaler has set."""
        inner = self._inner
        inner.state.check_not_busy("optimizer.step()")
        inner.weights.check_trainable("optimizer.step()")
        if inner.state.reevaluates:
            return self._reevaluate(closure)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        grads, was_fresh = list(map(_grad, inner.parameters.sources)), not self._plain.state
        if all(each is None for each in grads):
            return loss
        scale, overflowed = _read_scaler(grad_scale, found_inf)

        def close() -> StepResult:
            self._open_window(grads, None, scale, overflowed)
            return inner.pipeline.close(self)

        result = self._protected(close, grads)
        if was_fresh and result.grad_norm == 0 and all(each.get("lr") == 0 for each in self._plain.param_groups):
            # torch's helpers for distributed checkpoints want state to load into, under torch's own keys.
            self._plain.state.clear()
            self._plain.step()
        return loss

    def _reevaluate(self, closure: Callable[[], Any] | None) -> Any:
        if closure is None:
            raise TypeError(f"{type(self._plain).__name__} re-evaluates the loss, so step() needs a closure.")
        inner, losses, grads = self._inner, [], list(map(_grad, self._inner.parameters.sources))

        def evaluate() -> None:
            with torch.enable_grad():
                losses.append(closure())
            grads[:] = map(_grad, inner.parameters.sources)
            self._open_window(grads, checked_loss(losses[-1], may_be_constant=True), 1.0, False)

        self._protected(lambda: inner.pipeline.reevaluate(self, evaluate, inner.weights), grads)
        return losses[0]

    def _open_window(self, grads: list[Tensor | None], loss: Tensor | None, scale: float, overflowed: bool) -> None:
        """Makes the loop's gradients a window of one micro-batch, whose sums must not be written."""
        window, parameters = self._inner.state.window, self._inner.parameters
        window.open(scale, in_gradients=True)
        window.add(1.0, 1.0)
        window.is_lent, window.overflowed = True, overflowed
        window.sums = {slot: grad for slot, grad in zip(parameters.slots, grads, strict=True) if grad is not None}
        for slot in [each for each in window.sums if each.sharded] if parameters.any_sharded else ():
            window.sums[slot] = local_shard(window.sums[slot], slot.parameter)
        if loss is not None:
            window.add_loss(loss, 1.0)
            return
        if self._no_loss is None:
            device = local(next(iter(window.sums)).parameter).device
            self._no_loss = torch.zeros(1, dtype=widest_float(device), device=device)
        window.loss_sum = self._no_loss

    def _protected(self, run: Callable[[], StepResult], grads: list[Tensor | None]) -> StepResult:
        """Runs an update. An optimizer's own `step()` is given other gradients, so `grads` are put back after it."""
        inner, sources = self._inner, self._inner.parameters.sources
        if self._checked_generation != inner.parameters.generation:
            self._look_at_ranks()
        inner.state.busy = True
        try:
            if is_any_autocast_enabled() and not inner.state.reevaluates:
                with autocast(inner.parameters.device_types(), None):
                    result = run()
            else:
                result = run()
        except BaseException as error:
            inner.engines.explain(error)
            if inner.state.busy:
                inner.micro_batches.drop()
            raise
        finally:
            inner.state.busy = False
            if not all(map(is_, map(_grad, sources), grads)):
                _set_grads(sources, grads)
        self._grad_norm = result.grad_norm
        self._replicas.after_update()
        return result

    def _look_at_ranks(self) -> None:
        inner = self._inner
        if self._clips:
            refuse_norm_of_a_part(self._plain, inner.parameters, inner.ranks)
        if not self._has_several_ranks and has_several_ranks() and not inner.skips.updates:
            for slot in inner.parameters.slots_with_masters():  # They have taken a cast's bits meanwhile.
                low_bits.drop_low_bits(slot.parameter)
        self._has_several_ranks, self._checked_generation = has_several_ranks(), inner.parameters.generation


def _read_scaler(grad_scale: Tensor | None, found_inf: Tensor | None) -> tuple[float, bool]:
    if not isinstance(found_inf, Tensor):
        return 1.0, False
    overflowed, *scale = read(*(each.reshape(1) for each in (found_inf, grad_scale) if each is not None))
    return scale[0] if scale else 1.0, bool(overflowed)


def _set_grads(weights: list[Tensor], grads: list[Tensor | None]) -> None:
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = grad


@contextmanager
def keeping_grads(optimizer: Optimizer) -> Iterator[None]:
    """Swapping masters in clears `.grad`, where the loop may be accumulating."""
    weights = [each for group in optimizer.param_groups for each in group["params"]]
    grads = list(map(_grad, weights))
    try:
        yield
    finally:
        _set_grads(weights, grads)
