"""Turning the constructor's arguments into the objects that a step is made of, or refusing them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from ampstep._log import Log
from ampstep._validation import one_of
from ampstep.checkpoint import fabric
from ampstep.checkpoint.checkpointer import Checkpointer
from ampstep.checkpoint.masters import MasterSection
from ampstep.checkpoint.open_window import WindowSection
from ampstep.checkpoint.optimizer_state import OptimizerSection
from ampstep.checkpoint.progress import ProgressSection
from ampstep.checkpoint.stateful import StatefulSection
from ampstep.compat import apex, frameworks, torch_internals
from ampstep.compat.frameworks import Framework
from ampstep.compat.optimizers import checked_optimizers, listed_optimizers
from ampstep.diagnostics.diagnosis import Diagnoser
from ampstep.diagnostics.watchdog import Watchdog
from ampstep.distributed.base import Common, Ranks
from ampstep.distributed.detect import Wrappers, ranks_of_a_loop
from ampstep.distributed.totals import TotalsTable
from ampstep.engines.choice import ENGINES
from ampstep.engines.compact_optimizers import check_offload, checked_storages
from ampstep.engines.selection import Engines
from ampstep.engines.state_formats import StateFormats
from ampstep.errors import UnsupportedError
from ampstep.gradients import hogwild
from ampstep.gradients.accumulator import Accumulator
from ampstep.gradients.apex import ApexBackend
from ampstep.gradients.backend import Backend
from ampstep.gradients.compact_sums import CompactSums
from ampstep.gradients.native import NativeBackend
from ampstep.gradients.norms import NormMeter
from ampstep.gradients.step_state import StepState
from ampstep.hooks.attached import HookContext, StepParts
from ampstep.hooks.base import Hook
from ampstep.hooks.calling import HookList
from ampstep.policies.apex_scale import ApexScale
from ampstep.policies.clipping import make_clipper
from ampstep.policies.decay import Decay
from ampstep.policies.loss_scale import LoopsScale, LossScale, Scale, make_scale
from ampstep.policies.schedulers import Schedulers
from ampstep.policies.skipping import SkipPolicy
from ampstep.policies.stray_gradients import StrayGradients
from ampstep.storage.compact import parse_storage
from ampstep.storage.salt import Salt
from ampstep.tensors.offload import check_device
from ampstep.tensors.precision import Precision, parse_precision, resolve_precision
from ampstep.update.agreement import Agreement, as_setting
from ampstep.update.closures import checked_reevaluation
from ampstep.update.micro_batches import MicroBatches
from ampstep.update.pipeline import Pipeline
from ampstep.update.updater import Updater
from ampstep.weights.apex import ApexWeights
from ampstep.weights.buffer_guard import BufferGuard
from ampstep.weights.outside_calls import pass_modes_on
from ampstep.weights.parameters import ParameterSet
from ampstep.weights.step_weights import StepWeights, check_masters


@dataclass(frozen=True, eq=False)
class Components:
    """The objects that the step's own methods call. No other object is given this one."""

    precision: Precision
    state: StepState
    parameters: ParameterSet
    weights: StepWeights
    engines: Engines
    ranks: Ranks
    scale: Scale
    skips: SkipPolicy
    salt: Salt
    hooks: HookList
    micro_batches: MicroBatches
    pipeline: Pipeline
    checkpointer: Checkpointer
    diagnoser: Diagnoser
    has_other_precision: Callable[[], bool]
    """Whether `precision="auto"` would now resolve to another mode."""
    framework: Framework


def build(
    step: object,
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
    on_stray_grad: str,
    storage: object,
    offload: str | None = None,
    is_copy: bool = False,
    is_for_loop: bool = False,
) -> Components:
    """With `is_copy`, the arguments are an unpickled step's. Its mode stands, and its hooks are left as they are.

    With `is_for_loop` the step is a drop-in optimizer's, and the user's loop scales and reduces the gradients.
    """
    # Everything that can be refused comes first, so that a refusal changes nothing.
    given = listed_optimizers(optimizer)
    frameworks.refuse_unsupported(given, model)
    optimizers = checked_optimizers(list(map(frameworks.bare_optimizer, given)))
    framework, model = Framework(given, model), frameworks.bare_model(model)
    for options in (each.options for each in framework.drop_ins):  # They serve where the step has not been told.
        storage, offload = storage or options["storage"], offload or options["offload"]
        engine = options["engine"] if engine == "auto" else engine
        max_grad_norm = options["max_grad_norm"] if max_grad_norm is None and clip is None else max_grad_norm
    for name, module in (("model", model), ("shared_model", shared_model)):
        if module is not None and not isinstance(module, nn.Module):
            raise TypeError(f"{name} must be a torch.nn.Module or None, got {type(module).__name__}.")
    requested = parse_precision(precision)
    one_of("engine", engine, ENGINES)
    clipper = make_clipper(clip, max_grad_norm)
    decay = Decay(weight_decay, no_decay, [group for each in optimizers for group in each.param_groups])
    hook_list, log = HookList(hooks), Log()
    schedulers = Schedulers(scheduler, optimizers)
    clips = clip is not None or max_grad_norm is not None
    reevaluates = checked_reevaluation(optimizers, reevaluate, clips=clips, shared=shared_model is not None)
    state, wrappers = StepState(accumulation_steps, reevaluates), Wrappers(model, () if is_for_loop else optimizers)
    if shared_model is not None and wrappers.any:
        raise UnsupportedError("shared_model cannot be combined with a DDP or FSDP model. Use one or the other.")
    pairs = {} if shared_model is None else hogwild.pair_up(shared_model, model)
    veto = "the optimizer re-evaluates the loss" if reevaluates else None
    expects_fp16 = wrappers.computes_in_fp16 or (isinstance(loss_scale, GradScaler) and loss_scale.is_enabled())
    under_apex = apex.uses_apex(optimizers, None if requested is None else requested.value)
    if under_apex:
        veto = "apex runs the optimizer"
    storage = parse_storage(storage)
    why_not_moved = "Hogwild's workers write to the same weights" if pairs else veto
    storages = checked_storages(storage, optimizers, why_not_moved)
    check_offload(offload, optimizers, why_not_moved)
    scale: Scale
    if under_apex:
        apex.check_options(optimizers, loss_scale, engine, shared=shared_model is not None)
        apex.make_masters(optimizers, reevaluates)
        parameters = ParameterSet(optimizers, model, no_decay, partial(apex.model_weights, optimizers))
        mode, scale = Precision.APEX, ApexScale(parameters)
    else:
        parameters = ParameterSet(optimizers, model, no_decay, pairs.copy, storages, is_for_loop, offload)
        for device in {torch_internals.local(each).device for each in parameters.sources if offload}:
            check_device(device)
        if shared_model is not None:
            hogwild.check_pairs(parameters, pairs)
        mode = requested if is_copy and requested else _resolve(requested, parameters, expects_fp16=expects_fp16)
        is_fp16 = mode.compute_dtype is torch.float16 or wrappers.computes_in_fp16
        scale = LoopsScale() if is_for_loop else make_scale(loss_scale, computes_in_fp16=is_fp16)
    if not is_for_loop:
        wrappers.check(parameters)
    framework.refuse_other_window(state.accumulation_steps)
    if not under_apex:
        check_masters(parameters)
    skips = SkipPolicy(on_nonfinite, max_consecutive_skips, scale, log)
    engines = Engines(engine, parameters, veto, log)
    strays = StrayGradients(parameters, on_stray_grad, log)
    if not is_copy:
        hook_list.check(parameters)

    # From here on the user's objects are touched.
    parameters.announce()
    for each in framework.drop_ins:
        each.is_under_a_step = True
        torch_internals.move_step_hooks(each, each.plain)
    salt = Salt(parameters)
    compact_sums = (
        CompactSums(engines, partial(_seed_for_sums, salt, skips), log) if storages or offload == "all" else None
    )
    accumulator = Accumulator(parameters, engines, compact_sums)
    weights = (ApexWeights if mode is Precision.APEX else StepWeights)(parameters, engines, mode, log)
    meter = NormMeter(engines.measure, clipper.norm_type, clipper.complex_as_pairs)
    common = Common(parameters, meter, TotalsTable(parameters, scale, skips, engines, weights), log)
    ranks = (
        ranks_of_a_loop(common)
        if is_for_loop
        else wrappers.take_over(common, accumulator if scale.in_gradients else None)
    )
    weights.before_change = ranks.before_weights_change
    weights.take_over()
    for wrapper, strategy in framework.fabrics_optimizers:
        pass_modes_on(wrapper, frameworks.bare_optimizer(wrapper))
        fabric.watch_strategy(strategy)
    compact = StateFormats(parameters, log, salt)
    compact.fit(parameters.slots)
    backend = _backend(mode, parameters, accumulator, pairs)
    hook_list.attach(HookContext(step, StepParts(parameters, weights, ranks, state)), is_copy)

    watchdog = Watchdog(parameters, log, scale, has_chosen_scale=loss_scale is not None, ranks=ranks.size)
    micro_batches = MicroBatches(
        state, parameters, backend, ranks, scale, hook_list, strays, watchdog, BufferGuard(model)
    )
    if ranks.size > 1:
        arguments = {
            "precision": mode.value,
            "storage": "a function" if callable(storage) else storage,
            "weight_decay": as_setting(weight_decay),
            "on_nonfinite": on_nonfinite,
            "max_consecutive_skips": max_consecutive_skips,
            "reevaluate": reevaluates,
        }
        micro_batches.agreement = Agreement(
            arguments, state, parameters, ranks, scale, skips, clipper, schedulers, hook_list
        )
    updater = Updater(parameters, engines, weights, compact, backend, decay, skips)
    sections = [
        ProgressSection(state, skips, scale, salt),
        MasterSection(parameters, weights, mode, engines),
        OptimizerSection(parameters, weights, compact, log),
        WindowSection(parameters, micro_batches, ranks, mode, log),
    ]
    stateful = StatefulSection(parameters, schedulers, clip, hook_list.all, log)
    return Components(
        precision=mode,
        state=state,
        parameters=parameters,
        weights=weights,
        engines=engines,
        ranks=ranks,
        scale=scale,
        skips=skips,
        salt=salt,
        hooks=hook_list,
        micro_batches=micro_batches,
        pipeline=Pipeline(micro_batches, ranks, skips, hook_list, clipper, updater, schedulers, cuda_sync, framework),
        checkpointer=Checkpointer(parameters, sections, stateful, log),
        diagnoser=Diagnoser(parameters, backend, scale, mode),
        has_other_precision=partial(_has_other_precision, parameters, mode, expects_fp16),
        framework=framework,
    )


def build_for_loop(step: object, optimizer: object, options: Mapping[str, Any]) -> Components:
    """The components of a drop-in optimizer's step, which has `options` and otherwise the defaults."""
    unset: Any = dict.fromkeys(
        ("loss_scale", "clip", "weight_decay", "no_decay", "scheduler", "shared_model", "reevaluate")
    )
    fixed: Any = {
        "precision": "auto",
        "accumulation_steps": 1,
        "hooks": (),
        "cuda_sync": False,
        "on_stray_grad": "drop",
    }
    return build(
        step,
        optimizer,
        None,
        **unset,
        **fixed,
        **options,
        on_nonfinite="skip",
        max_consecutive_skips=100,
        is_for_loop=True,
    )


def _resolve(requested: Precision | None, parameters: ParameterSet, *, expects_fp16: bool) -> Precision:
    ours = [(slot.name, slot.in_model) for slot in parameters.slots]
    trainable = [(name, parameter) for name, parameter in ours if parameter.requires_grad]
    frozen = [(name, parameter) for name, parameter in ours + parameters.outsiders() if not parameter.requires_grad]
    return resolve_precision(requested, trainable, frozen, expects_fp16=expects_fp16)


def _has_other_precision(parameters: ParameterSet, mode: Precision, expects_fp16: bool) -> bool:
    return mode is not Precision.APEX and _resolve(None, parameters, expects_fp16=expects_fp16) is not mode


def _seed_for_sums(salt: Salt, skips: SkipPolicy) -> int:
    return salt.seed_for_sums(skips.updates)


def _backend(
    mode: Precision, parameters: ParameterSet, accumulator: Accumulator, pairs: dict[Tensor, Tensor]
) -> Backend:
    if mode is Precision.APEX:
        return ApexBackend(parameters, accumulator)
    return hogwild.HogwildBackend(parameters, accumulator, pairs) if pairs else NativeBackend(parameters, accumulator)
