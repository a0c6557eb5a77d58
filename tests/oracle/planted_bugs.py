"""Bugs to plant in the package, one at a time, to show that the short run can fail.

Each is a function of pytest's `monkeypatch`. Unlike the tests that find them, they reach into the package's internals.
"""

import contextlib

import torch

from ampstep import OptimizerStep
from ampstep.engines.base import kept_share
from ampstep.engines.options import FACTOR, OPTION_COLUMNS, OWN
from ampstep.engines.plan import Plan
from ampstep.engines.selection import Engines
from ampstep.engines.torch import engine as torch_engine
from ampstep.gradients.accumulator import Accumulator
from ampstep.gradients.native import NativeBackend
from ampstep.gradients.window import Window
from ampstep.policies.loss_scale import DynamicScale
from ampstep.policies.skipping import SkipPolicy
from ampstep.policies.stray_gradients import StrayGradients
from ampstep.storage import split
from ampstep.storage.packs import Pack
from ampstep.tensors.merging import Merge
from ampstep.update.micro_batches import MicroBatches
from ampstep.update.pipeline import Pipeline
from ampstep.update.updater import Updater
from ampstep.weights import low_bits, masters, placement, wide_state
from ampstep.weights.step_weights import StepWeights

BUGS = {}


def planted(mode, engine):
    """Registers a bug with a mode and an engine in which it does harm."""

    def register(plant):
        BUGS[plant.__name__] = plant, mode, engine
        return plant

    return register


def around(patch, owner, name):
    """Replaces `owner.name` by a function that gets the original as its first argument."""
    original = getattr(owner, name)
    return lambda new: patch.setattr(owner, name, lambda *args, **kwargs: new(original, *args, **kwargs))


@planted("fp16", "numba")
def missed_unscale(patch):
    @around(patch, Updater, "prepare")
    def _(prepare, updater, update, largest):
        update.factors[:] = [factor / update.gradients.unscale for factor in update.factors]
        return prepare(updater, update, largest)


@planted("fp16-master", "torch")
def decay_on_a_skip(patch):
    @around(patch, Pipeline, "_conclude")
    def _(conclude, pipeline, step, decision):
        parameters = step._inner.parameters
        if decision.reason and (rates := pipeline.updater._decay.rates(parameters.groups)):
            for slot in parameters.slots:
                if slot.master is not None and not slot.split_bits:
                    share = 1 - kept_share(parameters.groups[slot.group], rates[slot.group])
                    slot.optimized.mul_(1 - share * 1e-3)  # Too little to show in 16 bits.
        return conclude(pipeline, step, decision)


def _overlook_moves(patch, of_weights):
    """A plan keeps alive all that it points to, so that no freed memory is written."""

    @around(patch, Plan, "__init__")
    def _(init, plan, *others):
        init(plan, *others)
        plan.kept = [tensor.data for tensor in plan._written()[0]]

    @around(patch, Plan, "is_current")
    def _(is_current, plan, *others):
        part = slice(len(plan.weights)) if of_weights else slice(len(plan.weights), len(plan.kept))
        with contextlib.suppress(KeyError, TypeError, AttributeError):
            plan._addresses[part] = [tensor.data_ptr() for tensor in plan._written()[0][part]]
        return is_current(plan, *others)


@planted("bf16-master", "numba")
def stale_weight_pointer(patch):
    _overlook_moves(patch, of_weights=True)


@planted("fp32", "numba")
def stale_state_pointer(patch):
    _overlook_moves(patch, of_weights=False)


@planted("fp16-master", "numba")
def sums_in_16_bits(patch):
    @around(patch, Engines, "merge")
    def _(merge, engines, how, wide, narrow, batch=None):
        merge(engines, how, wide, narrow, batch)
        for total, addition in zip(wide, narrow, strict=True) if how is Merge.ADD else ():
            total.copy_(total.to(addition.dtype))


@planted("fp32", "torch")
def mean_of_means(patch):
    @around(patch, Window, "add")
    def _(add, window, weight, reference):
        before = window.weight
        share = add(window, float(weight > 0), 1.0)
        window.weight = before + weight
        return share


@planted("bf16", "torch")
def sums_not_rescaled_for_a_larger_weight(patch):
    patch.setattr(Accumulator, "rescale", lambda accumulator, window, factor: None)


@planted("fp16", "torch")
def scheduler_moves_on_a_skip(patch):
    @around(patch, Pipeline, "_conclude")
    def _(conclude, pipeline, step, decision):
        if decision.reason:
            pipeline.schedulers.advance(step.updates + 1)
        return conclude(pipeline, step, decision)


@planted("bf16-master", "torch")
def edit_misses_the_master(patch):
    patch.setattr(StepWeights, "_adopt_edits", lambda owner, *_: None)


@planted("fp16-master", "torch")
def edit_wipes_the_low_bits_of_other_elements(patch):
    @around(patch, Engines, "merge")
    def _(merge, engines, how, wide, narrow, batch=None):
        for fp32, weight in zip(wide, narrow, strict=True) if how is Merge.EDITS else ():
            if not torch.equal(fp32.to(weight.dtype), weight):
                fp32.copy_(weight)
        merge(engines, how, wide, narrow, batch)


@planted("bf16-master", "torch")
def aliases_have_a_master_each(patch):
    patch.setattr(placement, "overlapping", lambda tensors: [])


@planted("fp16-master", "numba")
def steps_have_a_master_each(patch):
    patch.setattr(masters, "keep", lambda weight: masters.Kept())


@planted("bf16-master", "numba")
def a_call_between_the_loads_loses_the_low_bits(patch):
    @around(patch, StepWeights, "hand_out_masters")
    def _(hand_out_masters, owner):
        hand_out_masters(owner)
        for slot in owner._parameters.slots:
            low_bits.before_update(slot.parameter)


@planted("fp16-master", "numba")
def masters_rebuilt_from_16_bits_on_load(patch):
    @around(patch, StepWeights, "load_masters")
    def _(load_masters, owner, saved):
        for each in filter(None, saved.values()):
            each.values = each.values.to(each.dtype).float()
        load_masters(owner, saved)


@planted("bf16-master", "torch")
def optimizer_state_rounded_on_load(patch):
    patch.setattr(wide_state, "_unround", lambda loaded, saved, dtype: None)


@planted("fp16", "numba")
def growth_count_lost_on_load(patch):
    @around(patch, DynamicScale, "load_state_dict")
    def _(load_state_dict, scale, state):
        load_state_dict(scale, {**state, "good_updates": 0})


@planted("bf16", "numba")
def discard_leaks_gradients(patch):
    @around(patch, OptimizerStep, "discard")
    def _(discard, step):
        step.leaked = step._inner.state.window.sums
        discard(step)

    @around(patch, MicroBatches, "add")
    def _(add, micro_batches, step, plan, *others):
        if plan.weight and not step.pending:
            micro_batches.window.sums = vars(step).pop("leaked", {})
        return add(micro_batches, step, plan, *others)


@planted("fp32", "torch")
def failed_backward_leaves_the_window_open(patch):
    @around(patch, MicroBatches, "drop")
    def _(drop, micro_batches):
        window, failed = micro_batches.window, micro_batches.state.busy
        drop(micro_batches)
        if failed:
            micro_batches.state.window = window


@planted("fp16", "torch")
def nan_loss_lowers_the_scale(patch):
    @around(patch, SkipPolicy, "count_skip")
    def _(count_skip, skips, result):
        if result.reason == "nonfinite_loss":
            skips._scale.record_overflow(result.loss_scale)
        return count_skip(skips, result)


@planted("fp32", "numba")
def stray_gradients_count(patch):
    patch.setattr(StrayGradients, "drop", lambda strays: None)


@planted("bf16-master", "torch")
def custom_backward_misses_the_weight(patch):
    @around(patch, NativeBackend, "custom_backward")
    def _(custom_backward, backend, function, factor, window):
        return custom_backward(backend, function, window.scale, window)


@planted("bf16", "torch")
def unused_parameters_decay(patch):
    @around(patch, torch_engine, "decay")
    def _(decay, update):
        decay(update)
        for slot in update.parameters.slots if update.decay else ():
            if slot.decays and slot.parameter.requires_grad and slot not in update.gradients.slots:
                slot.parameter.data.mul_(kept_share(update.parameters.groups[slot.group], update.decay[slot.group]))


def _wrong_option(patch, column, change, rule_name=None):
    from ampstep.engines.numba import engine as numba_engine

    @around(patch, numba_engine, "option_table")
    def _(option_table, update, rule):
        table = option_table(update, rule)
        if rule_name in (None, rule.name):
            table[column::OPTION_COLUMNS] = map(change, table[column::OPTION_COLUMNS])
        return table


@planted("bf16-master", "numba")
def maximize_is_ignored(patch):
    _wrong_option(patch, FACTOR, abs)


@planted("fp16", "numba")
def nesterov_is_ignored(patch):
    _wrong_option(patch, OWN + 3, lambda _: 0, "sgd")


@planted("bf16", "numba")
def rmsprop_forgets_its_momentum(patch):
    _wrong_option(patch, OWN + 3, lambda _: 0, "rmsprop")


@planted("fp32", "numba")
def adagrad_ignores_lr_decay(patch):
    _wrong_option(patch, OWN + 1, lambda _: 0, "adagrad")


@planted("fp32", "numba")
def gradient_is_off_by_one_part_in_50000(patch):
    _wrong_option(patch, FACTOR, lambda factor: factor * 1.00002)


@planted("bf16-master", "numba")
def low_bits_not_loaded(patch):
    patch.setattr(split, "copy_low_bits", lambda target, source: target.zero_())


@planted("fp32", "torch")
def scales_one_step_too_large(patch):
    @around(patch, Pack, "write_scales")
    def _(write_scales, pack, scales, column):
        write_scales(pack, scales, column + 1)
