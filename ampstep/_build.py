"""Turning the constructor's arguments into the objects that a step is made of, or refusing them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import LBFGS, Optimizer

from ampstep.backends import apex
from ampstep.backends.accumulator import Accumulator
from ampstep.backends.base import Backend
from ampstep.backends.hogwild import HogwildBackend, check_pairs, pair_up
from ampstep.backends.native import NativeBackend
from ampstep.backends.weights import ModelWeights
from ampstep.core.log import Log
from ampstep.core.norms import NormMeter
from ampstep.core.optimizers import checked_optimizers, needs_closure
from ampstep.core.parameters import ParameterSet
from ampstep.core.precision import Precision, parse_precision, resolve_precision
from ampstep.core.state import StepState
from ampstep.core.validation import one_of, whole_number
from ampstep.distributed.base import Ranks
from ampstep.distributed.detect import Wrappers
from ampstep.distributed.totals import TotalsTable
from ampstep.engines.selection import ENGINES, Engines
from ampstep.errors import AmpStepError, UnsupportedError
from ampstep.hooks.base import Hook, HookList
from ampstep.policies.clipping import make_clipper
from ampstep.policies.decay import Decay
from ampstep.policies.loss_scale import LossScale, Scale, make_scale
from ampstep.policies.schedulers import Scheduler, checked_schedulers
from ampstep.policies.skipping import SkipPolicy
from ampstep.update.micro_batches import MicroBatches
from ampstep.update.pipeline import Pipeline
from ampstep.update.updater import Updater


@dataclass(eq=False)
class Parts:
    mode: Precision
    parameters: ParameterSet
    backend: Backend
    weights: ModelWeights
    accumulator: Accumulator
    updater: Updater
    engines: Engines
    ranks: Ranks
    scale: Scale
    clip: object
    micro_batches: MicroBatches
    pipeline: Pipeline
    schedulers: list[Scheduler]
    hooks: HookList
    tally: SkipPolicy
    log: Log
    access: StepState
    reevaluates: bool
    accumulation_steps: int | None
    built_with_accumulation_steps: int | None

    def check_free(self, action: str, error: type[AmpStepError] = AmpStepError) -> None:
        self.access.check_not_busy(action, error)
        self.weights.check_trainable(action, error)


def checked_accumulation(steps: int | None, reevaluates: bool) -> int | None:
    steps = None if steps is None else whole_number("accumulation_steps", steps)
    if reevaluates and steps != 1:
        raise ValueError(
            f"accumulation_steps={steps} cannot work with an optimizer that re-evaluates the loss. Use "
            "accumulation_steps=1, and sum the micro-batches inside the closure."
        )
    return steps


def assemble(
    optimizer: object,
    model: nn.Module | None,
    *,
    precision: str | torch.dtype,
    loss_scale: float | LossScale | GradScaler | None,
    accumulation_steps: int | None,
    max_grad_norm: float | None,
    clip: object,
    weight_decay: float | str | None,
    no_decay: Callable[[str, Tensor], bool] | None,
    scheduler: object,
    hooks: Hook | Iterable[Hook],
    on_nonfinite: str,
    max_consecutive_skips: int | None,
    shared_model: nn.Module | None,
    reevaluate: bool | None,
    cuda_sync: bool,
    engine: str,
) -> Parts:
    # First everything that can be refused without touching the user's objects.
    optimizers = checked_optimizers(optimizer)
    for name, module in (("model", model), ("shared_model", shared_model)):
        if module is not None and not isinstance(module, nn.Module):
            raise TypeError(f"{name} must be a torch.nn.Module or None, got {type(module).__name__}.")
    mode = parse_precision(precision)
    one_of("engine", engine, ENGINES)
    clipper = make_clipper(clip, max_grad_norm)
    decay = Decay(weight_decay, no_decay, [group for each in optimizers for group in each.param_groups])
    schedulers, hook_lists, log = checked_schedulers(scheduler), HookList(hooks), Log()
    reevaluates = any(map(needs_closure, optimizers)) if reevaluate is None else bool(reevaluate)
    accumulation_steps = checked_accumulation(accumulation_steps, reevaluates)
    _check_reevaluation(optimizers, reevaluates, clip is not None or max_grad_norm is not None, shared_model)
    wrappers = Wrappers(model)
    if shared_model is not None and wrappers.any:
        raise UnsupportedError("shared_model cannot be combined with a DDP or FSDP model. Use one or the other.")
    veto = "the optimizer re-evaluates the loss" if reevaluates else None

    backend: Backend
    if apex.uses_apex(optimizers, mode):
        apex.check_optimizers(optimizers)
        mode = Precision.APEX
        _check_apex(loss_scale, shared_model, engine)
        apex.make_masters(optimizers)
        if reevaluates and apex.has_masters(optimizers):
            raise UnsupportedError("apex's O2 refuses closures, which this optimizer needs. Use 'fp16-master' instead.")
        parameters = ParameterSet(optimizers, model, no_decay, partial(apex.model_weights, optimizers))
        wrappers.check(parameters)
        scale: Scale = apex.ApexScale(parameters)
        engines = Engines(engine, parameters, "apex runs the optimizer")
        accumulator = Accumulator(parameters, engines)
        backend = apex.ApexBackend(parameters, accumulator)
    else:
        pairs = {} if shared_model is None else pair_up(shared_model, model)
        parameters = ParameterSet(optimizers, model, no_decay, pairs.copy)
        if shared_model is not None:
            check_pairs(parameters, pairs)
        wrappers.check(parameters)
        scaler_enabled = isinstance(loss_scale, GradScaler) and loss_scale.is_enabled()
        mode = _resolve_mode(mode, parameters, expects_fp16=scaler_enabled or wrappers.computes_in_fp16)
        scale = make_scale(
            loss_scale, computes_in_fp16=mode.compute_dtype is torch.float16 or wrappers.computes_in_fp16
        )
        engines = Engines(engine, parameters, veto)
        accumulator = Accumulator(parameters, engines)
        if shared_model is None:
            backend = NativeBackend(parameters, accumulator)
        else:
            backend = HogwildBackend(parameters, accumulator, pairs)

    tally = SkipPolicy(on_nonfinite, max_consecutive_skips, scale, log)
    meter = NormMeter(engines.measure, clipper.norm_type, clipper.complex_as_pairs)
    ranks = wrappers.take_over(
        parameters,
        meter,
        TotalsTable(scale, tally),
        log,
        computes_in_fp16=mode.compute_dtype is torch.float16,
        accumulator=accumulator if scale.in_gradients else None,
    )
    owner = apex.ApexWeights if mode is Precision.APEX else ModelWeights
    weights = owner(parameters, engines, mode, log, ranks.before_weights_change)
    state, updater = StepState(), Updater(parameters, engines, weights, backend, decay)
    micro_batches = MicroBatches(state, backend, ranks, scale, hook_lists)
    parts = Parts(
        weights=weights,
        accumulator=accumulator,
        updater=updater,
        mode=mode,
        parameters=parameters,
        backend=backend,
        engines=engines,
        ranks=ranks,
        scale=scale,
        clip=clip,
        micro_batches=micro_batches,
        pipeline=Pipeline(micro_batches, ranks, tally, hook_lists, clipper, updater, schedulers, cuda_sync),
        schedulers=schedulers,
        hooks=hook_lists,
        tally=tally,
        log=log,
        access=state,
        reevaluates=reevaluates,
        accumulation_steps=accumulation_steps,
        built_with_accumulation_steps=accumulation_steps,
    )
    hook_lists.attach(parts)
    return parts


def _resolve_mode(mode: Precision | None, parameters: ParameterSet, *, expects_fp16: bool) -> Precision:
    ours = [(slot.name, slot.source) for slot in parameters.slots]
    trainable = [(name, parameter) for name, parameter in ours if parameter.requires_grad]
    frozen = [(name, parameter) for name, parameter in ours + parameters.outsiders() if not parameter.requires_grad]
    return resolve_precision(mode, trainable, frozen, expects_fp16=expects_fp16)


def _check_reevaluation(optimizers: list[Optimizer], reevaluates: bool, clips: bool, shared_model: object) -> None:
    if clips and any(isinstance(optimizer, LBFGS) for optimizer in optimizers):
        raise ValueError(
            "LBFGS cannot be combined with clipping, which breaks its line search. Drop clip and max_grad_norm."
        )
    if not reevaluates and any(isinstance(optimizer, LBFGS) for optimizer in optimizers):
        raise ValueError("reevaluate=False cannot work with LBFGS, which must call the closure. Leave it out.")
    if reevaluates and len(optimizers) > 1:
        raise ValueError("An optimizer that re-evaluates the loss cannot share a step. Give each optimizer its own.")
    if reevaluates and shared_model is not None:
        raise ValueError(
            "shared_model cannot work with an optimizer that re-evaluates: other workers would see its trial weights."
        )


def _check_apex(loss_scale: object, shared_model: object, engine: str) -> None:
    if loss_scale is not None and not (isinstance(loss_scale, GradScaler) and not loss_scale.is_enabled()):
        raise ValueError("loss_scale cannot be combined with apex, which has its own. Give it to amp.initialize.")
    if shared_model is not None:
        raise UnsupportedError("shared_model cannot be combined with apex. Use precision='fp16' instead.")
    if engine not in ("auto", "torch"):
        raise UnsupportedError(f"engine={engine!r} cannot serve: apex runs the optimizer. Use engine='auto'.")
