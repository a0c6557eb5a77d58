"""Compares the real objects with the reference."""

import math

import numpy as np
import torch

from tests.oracle.intervals import Interval, interval, norm
from tests.oracle.storage import fits, stored, stored_state
from tests.oracle.subject import DTYPES


def array(tensor):
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True).astype(np.float64)


def check(what, actual, expected):
    """Inside an interval, or else equal. Returns the actual value, in float64."""
    actual = array(actual) if isinstance(actual, torch.Tensor) else np.asarray(actual, dtype=np.float64)
    if type(expected) is np.ndarray and actual.shape == expected.shape and actual.tobytes() == expected.tobytes():
        return expected  # Most actions change nothing.
    bounds = interval(expected)
    assert actual.shape == np.shape(bounds.low), f"{what} has the shape {actual.shape}"
    right = bounds.holds(actual)
    if not right.all():
        index = np.argmin(right)
        value, low, high = (float(np.ravel(x)[index]) for x in (actual, bounds.low, bounds.high))
        raise AssertionError(f"{what}, element {index}: {value!r} is not in [{low!r}, {high!r}]")
    return actual


def check_result(result, outcome):
    assert (result.updated, bool(result)) == (outcome.updated, outcome.updated), result
    assert (result.skipped, result.reason) == (outcome.reason is not None, outcome.reason), result
    assert result.loss_scale == outcome.loss_scale, result
    assert result.clipped in outcome.clipped, result
    if outcome.weight is None:
        assert (result.loss, result.grad_norm, result.weight) == (None, None, None), result
        return
    assert math.isclose(result.weight, outcome.weight, rel_tol=1e-12), result
    if outcome.loss is not None:
        check("result.loss", result.loss, outcome.loss)
    if outcome.reason == "nonfinite_loss":
        assert not math.isfinite(result.loss), result
    if outcome.grad_norm is not None:
        check("result.grad_norm", result.grad_norm, outcome.grad_norm)


def check_hooks(seen, outcome, recipe):
    """Each hook of the update ran if and only if there was one, and saw the true gradient."""
    for place in {"watch", "edit", "norms", "after"}.intersection(recipe.hooks):
        assert (place in seen) == outcome.updated, f"the {place} hook"
    if "after" in recipe.hooks:
        assert ("skip" in seen) == (outcome.reason is not None), "on_skip"
    if "optimizer" in recipe.hooks:
        first = {name for names, _ in recipe.optimizers[0].groups for name in names}
        assert "optimizer" in seen or not first & outcome.gradients.keys(), "the optimizer's hook did not run"
        assert "optimizer" not in seen or outcome.updated, "the optimizer's hook ran without an update"
    if "watch" in seen:
        assert seen["watch"].keys() == outcome.gradients.keys()
        for name, g in outcome.gradients.items():
            check(f"the gradient of {name} in before_update", seen["watch"][name], g)
    if "norms" in seen:
        expected = {f"grad_2.0_norm/{name}": norm([g]) for name, g in outcome.gradients.items()}
        expected["grad_2.0_norm_total"] = outcome.grad_norm
        assert seen["norms"].keys() == expected.keys()
        for key, value in expected.items():
            check(key, seen["norms"][key], value)


def check_counters(subject, reference):
    step = subject.step
    assert (step.updates, step.skips) == (reference.updates, reference.skips), "updates and skips"
    assert step.pending == len(reference.window), "pending"
    assert math.isclose(step.pending_weight, reference.pending_weight, rel_tol=1e-12), "pending_weight"
    assert step.accumulation_steps == reference.accumulation_steps, "accumulation_steps"
    assert step.precision == reference.recipe.mode
    assert step.loss_scale == reference.scale.value, f"the scale is {step.loss_scale}, not {reference.scale.value}"
    if reference.recipe.scale_kind == "scaler":
        state = subject.loss_scale.state_dict()
        assert (state["scale"], state["_growth_tracker"]) == (reference.scale.value, reference.scale.updates), state
    for real, group in zip(subject.param_groups(), reference.groups, strict=True):
        assert math.isclose(real["lr"], group.options["lr"], rel_tol=3e-7), f"lr is {real['lr']}, not {group.options}"
        group.options["lr"] = float(real["lr"])
        assert real["weight_decay"] == group.options["weight_decay"], "a group's weight_decay"


def check_tensors(subject, reference, masters):
    """Weights and optimizer state. What an update has just made an interval is settled at the real value."""
    updated = subject.masters() if masters else {}
    centred = {name for group in reference.groups if group.options.get("centered") for name in group.names}
    amsgrad = {name for group in reference.groups if group.options.get("amsgrad") for name in group.names}
    for name, weight in reference.weights.items():
        p, state = subject.parameters[name], subject.state_values(name)
        if isinstance(weight.value, Interval):
            assert updated[name].dtype == torch.float32 or not p.requires_grad, f"{name} is not in fp32"
            weight.value = stored(weight.value, weight.master_bits)
        if name in updated and (
            isinstance(weight.value, Interval) or (updated[name].dtype == torch.float32 and not weight.edited)
        ):
            weight.value = check(f"the fp32 weight of {name}", updated[name], weight.value)
            assert fits(weight.value, weight.master_bits), f"{name} has more than {weight.master_bits} bits"
        assert p.dtype == DTYPES[weight.storage], f"{name} is {p.dtype}"
        check(f"the model's {name}", p, weight.in_model())
        assert state.keys() == weight.state.keys(), f"the state of {name} has {list(state)}"
        for key, value in state.items():
            is_exact = key in ("step", "exp_inf") or (name in centred and key in ("square_avg", "grad_avg"))
            is_exact |= name in amsgrad and key in ("exp_avg_sq", "max_exp_avg_sq")
            bits, expected = 32 if is_exact else reference.recipe.bits(name)[1], weight.state[key]
            bits = max(bits, 16) if name in amsgrad or "exp_inf" in state else bits
            if isinstance(expected, Interval):
                expected = stored_state(expected, key, bits)
                assert bits == (8 * value.itemsize if torch.is_tensor(value) else 8), f"the format of {key} of {name}"
            weight.state[key] = check(f"{key} of {name}", value, expected)
