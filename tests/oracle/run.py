"""One run: each action is done to the real objects and to the reference, and then the two are compared."""

import collections
import contextlib
import copy
import dataclasses
import functools
import math

import numpy as np
import torch

from ampstep import BackwardError, NonFiniteError, StalledError
from tests.engines.twin import serves
from tests.oracle import comparison
from tests.oracle.intervals import Interval, interval, rounded, spacing
from tests.oracle.recipes import SECOND_STEPS, SPARES
from tests.oracle.reference import Alias, Group, Reference, Weight
from tests.oracle.subject import EMA_DECAY, SECOND_RATE, InjectedError, Subject, set_option, shapes
from tests.support import through_a_file

LAYOUTS = ["same_strides", "other_strides", "gaps"]
UPDATE_HOOKS = ("watch", "edit", "norms")


def action(method):
    @functools.wraps(method)
    def compared(self, *args, **kwargs):
        before = self.reference.updates
        method(self, *args, **kwargs)
        self.counts["actions"] += 1
        self.counts[method.__name__] += 1
        self.counts["actions on compact sums"] += self.recipe.grad_bits < 32
        self.counts["actions on compact storage"] += self.recipe.compact is not None
        self.compare(updated=self.reference.updates > before)

    return compared


class Run:
    subject_class = Subject

    def __init__(self, recipe, engine, counts):
        self.recipe = recipe
        self.counts = counts
        self.random = np.random.default_rng(recipe.seed)
        self.shapes = shapes(recipe)
        self.frozen = set(recipe.frozen)
        self.added_groups = []
        self.averages = {}
        self.just_resumed = self.just_moved = False  # Until the next update. The second: into another storage.
        # Replaced tensors stay alive, so that a write through a stale pointer is a missed update and not a crash.
        self.replaced = []
        self.reference = Reference(recipe)
        for name, value in self._initial_values().items():
            self.reference.weights[name] = Weight(value, recipe.storage(name), exempt=value.ndim < 2)
            self.reference.weights[name].master_bits = recipe.bits(name)[0]
        if recipe.alias:
            self.reference.weights["alias"] = Alias(self.reference.weights["matrix"], recipe.alias == "transposed")
        for spec in recipe.optimizers:
            for names, options in spec.groups:
                self.reference.groups.append(Group(spec.kind, dict(options), names))
                for name in names if spec.kind == "Adagrad" else ():  # Its constructor makes the state.
                    initial = np.full(self.shapes[name], spec.initial_sum)
                    self.reference.weights[name].state = {"step": 0.0, "sum": initial}
        values = {name: weight.value for name, weight in self.reference.weights.items()}
        self.subject = self.subject_class(recipe, self._serving(engine), values, self.frozen)
        self.compare(updated=False)

    @property
    def aliased(self):
        return isinstance(self.reference.weights.get("alias"), Alias)

    def compare(self, updated):
        # Asking for the masters makes the step look for edits and new tensors, which would hide an update that does
        # not look. So most runs ask only after an update.
        comparison.check_counters(self.subject, self.reference)
        comparison.check_tensors(self.subject, self.reference, masters=updated or self.recipe.watch_masters)

    # Calls of the step.

    @action
    def micro_batch(self, weight=1.0, unused=(), size=1.0, form="tensor", fault=None):
        """`fault` is a value for the loss or for one gradient element, or a place that raises."""
        reference, subject = self.reference, self.subject
        place, value = fault or (None, None)
        if place == "fp16_range" and self.recipe.compute != "fp16":
            place, value = "gradient", math.inf
        weight *= self.recipe.weight_unit
        if place in ("backward", "hook", "fp16_range"):  # Only a weight that counts is sure to get that far.
            weight = max(reference.largest_weight, weight) or self.recipe.weight_unit
        gradients = self._gradients(unused, size)
        victims = [name for name, g in gradients.items() if g.size]
        victim = victims[self.random.integers(len(victims))]
        index = self.random.integers(gradients[victim].size)
        if place == "fp16_range":
            gradients[victim].flat[index] = 2.0**18 / reference.scale.value

        def losses():
            terms = subject.loss_terms(gradients)
            if place == "loss":
                terms[0] = terms[0] * value if math.isnan(value) else terms[0] + value
            elif place == "gradient":
                terms.append(_poison(subject.parameters[victim], index, value))
            elif place == "backward":
                terms.insert(0, _failure(subject.parameters[victim]))  # After the others have left their gradients.
            return terms

        def custom(scale):
            """In pieces, the gradient goes back in halves."""
            loss = sum(losses())
            for share in (0.5, 0.5) if form == "custom_in_pieces" else (1.0,):
                (scale * share * loss).backward(retain_graph=True)
            return loss

        def call():
            given = torch.tensor(weight, dtype=torch.float64) if form == "tensor_weight" else weight
            if form.startswith("custom"):
                return subject.step.custom_backward(custom, weight=given)
            if form == "closure":
                return subject.step(lambda: sum(losses()), weight=given)
            with subject.step.autocast() if form == "in_autocast" else contextlib.nullcontext():
                return subject.step(losses() if form == "list" else sum(losses()), weight=given)

        closes = reference.closes_next()
        assert subject.step.will_update == closes
        self._meet_strays(call)
        reference.add(gradients, weight, {"loss": "loss", "gradient": "gradient", "fp16_range": "gradient"}.get(place))
        self._call(call, closes, place, has_backward=True)

    @action
    def flush(self, fault=None):
        if self.reference.window:
            self._meet_strays(self.subject.step.flush)
            self._call(self.subject.step.flush, True, fault, has_backward=False)
        else:
            comparison.check_result(self.subject.step.flush(), self.reference.unchanged())

    @action
    def discard(self):
        self.subject.step.discard()
        self.reference.discard()

    @action
    def second_steps_update(self):
        if self.recipe.second_step is None:
            return
        gradients = {name: g for name, g in self._gradients((), 1.0).items() if name in SECOND_STEPS}
        assert self.subject.second_step(self.subject.loss_terms(gradients)).updated
        for name, g in gradients.items():
            # It has no loss scale, so a gradient that is sized for the first step's may be subnormal in fp16.
            weight, arrived = self.reference.weights[name], Interval(rounded(g, self.recipe.compute))
            weight.value, weight.edited = interval(weight.value) - SECOND_RATE * arrived, False
        self.counts["updates of a second step"] += 1
        self.compare(updated=True)

    def _meet_strays(self, call):
        """Under "raise", a call that finds a stray gradient is refused and changes nothing. The next one works."""
        grads = [self.subject.parameters[name].grad for name in self.subject.owner]
        if any(grad is not None and grad.any() for grad in grads):
            self.counts[f"stray gradients: {self.recipe.on_stray_grad}"] += 1
            if self.recipe.on_stray_grad == "raise":
                try:
                    call()
                except BackwardError:
                    return self.compare(updated=False)
                raise AssertionError("a stray gradient was not refused")

    def _call(self, call, closes, fault, has_backward):
        reference, probe = self.reference, self.subject.probe
        updates = closes and reference.reason_to_skip() is None
        probe.seen, probe.fail_in = {}, self._failing_place(has_backward, updates) if fault == "hook" else None
        result = error = None
        try:
            result = call()
        except (InjectedError, NonFiniteError, StalledError) as caught:
            error = type(caught)
        assert all(p.grad is None for name, p in self.subject.parameters.items() if name in self.subject.owner)
        if fault == "backward" or probe.fail_in:
            assert error is InjectedError, f"the exception did not propagate: {error or result}"
            self.counts["exceptions"] += 1
            return reference.discard()
        outcome = reference.close() if closes else reference.unchanged()
        assert error in self._errors_allowed(outcome), f"{error} after {outcome}"
        if error is None:
            comparison.check_result(result, outcome)
            comparison.check_hooks(probe.seen, outcome, self.recipe)
        if outcome.reason:
            self.counts[f"skips: {outcome.reason}"] += 1
        if outcome.updated:
            self.just_resumed = self.just_moved = False
            self.counts[f"updates on {self.subject.step.engine}"] += 1
            self._follow_average()

    def _failing_place(self, has_backward, updates):
        places = [place for place in self.recipe.hooks if place in UPDATE_HOOKS and updates]
        places += ["backward"] * (has_backward and "backward" in self.recipe.hooks)
        places += ["clip"] * (updates and self.recipe.clip[0] == "function")
        return places[self.random.integers(len(places))] if places else None

    def _errors_allowed(self, outcome):
        errors = {NonFiniteError} if outcome.incurable and self.recipe.on_nonfinite == "raise" else set()
        limit, in_a_row = self.recipe.max_consecutive_skips or math.inf, self.reference.skips_in_a_row
        if outcome.reason and in_a_row >= limit:
            # Whether the count starts again after the error is left open.
            errors |= {StalledError} if in_a_row == limit or errors else {StalledError, None}
        return errors or {None}

    def _follow_average(self):
        if self.subject.ema is None:
            return
        self.compare(updated=True)
        real = self.subject.ema.state_dict()["parameters"]
        for name in self.subject.owner.keys() & real.keys():
            now = self.reference.weights[name].value
            if name in self.averages:
                old = self.averages[name]
                expected = EMA_DECAY * Interval(old) + (1 - EMA_DECAY) * Interval(now)
            else:
                expected = now
            self.averages[name] = comparison.check(f"the average of {name}", real[name], expected)

    # What a user does between calls.

    @action
    def set_accumulation_steps(self, steps):
        self.subject.step.accumulation_steps = self.reference.accumulation_steps = steps

    @action
    def set_option(self, index, key, value):
        index %= len(self.reference.groups)
        options = self.reference.groups[index].options
        refused = key == "weight_decay" and isinstance(self.recipe.weight_decay, float)
        if key in options and not refused and not (key in ("momentum", "dampening") and options.get("nesterov")):
            if key == "momentum" and self.reference.groups[index].optimizer == "RMSprop":
                return  # It makes its buffer at the first step or never.
            options[key] = value
            set_option(self.subject.param_groups()[index], key, value)

    @action
    def edit_weight(self, name, how, amount):
        """Raises some elements. An edit that was undone might or might not have been seen, so none goes down."""
        weight, p = self.reference.weights[name], self.subject.parameters[name]
        old = weight.in_model()
        # After a move, both neighbours of a halfway master count as the weight that was saved.
        raised = old + (spacing(old, weight.storage) * (1 + self.just_moved) if amount == "one_bit" else amount)
        if how == "load_state_dict" and self.just_resumed:
            how = "data"  # That would be a load of other weights, after which the whole tensor has no low bits.
        new = np.where(self.random.random(old.shape) < 0.5, rounded(raised, weight.storage), old)
        if self.recipe.compact and how in LAYOUTS and (how == "gaps" or (name == "matrix" and self.recipe.alias)):
            how = "data"  # A master would go from whole to split, or back, at a moment that is left open.
        if weight.master_bits:
            new = np.where(new == 0, old, new)  # Whether low bits outlast a weight of 0 is left open.
        if name == "matrix" and how in LAYOUTS and self.aliased:  # New `.data` parts the two.
            self.reference.weights["alias"] = self.reference.weights["alias"].on_its_own()
        (weight.load if how == "load_state_dict" else weight.edit)(new)
        if how == "gaps" and self.subject.engine not in ("auto", "torch"):
            how = "other_strides"
        tensor = torch.tensor(new, dtype=p.dtype)
        if how == "in_place":
            with torch.no_grad():
                p.copy_(tensor)
        elif how == "data":
            p.data.copy_(tensor)
        elif how == "fp32_weights":
            with self.subject.step.fp32_weights(), torch.no_grad():
                p.copy_(torch.tensor(weight.value))
        elif how == "load_state_dict":
            changes = dict.fromkeys([name, "tied"] if name == "matrix" else [name], tensor)
            self.subject.model.load_state_dict(changes, strict=False)
        else:
            self.replaced.append(p.data)
            p.data = _laid_out(tensor, how, like=p)

    @action
    def toggle_frozen(self, name):
        if name == "matrix" and self.recipe.alias:
            return  # `fp32_weights()` would leave it in 16 bits after a resume, beside its alias in fp32.
        self.frozen ^= {name}
        self.subject.parameters[name].requires_grad_(name not in self.frozen)

    @action
    def add_param_group(self, lr):
        spec = self.recipe.optimizers[0]
        spare = [name for name in SPARES if name not in self.subject.owner]
        if spare and spec.kind != "Adagrad":  # In older torch it makes no state for a later group.
            options = {**spec.groups[-1][1], "lr": lr}
            self.subject.add_group(spare[0], options)
            self.added_groups.append((spare[0], options))
            self.reference.groups.append(Group(spec.kind, dict(options), spare[:1]))

    @action
    def replace_state(self, name, how):
        if name not in self.subject.owner:
            return
        optimizer, p = self.subject.owner[name], self.subject.parameters[name]
        self.replaced += [value.data for key in self.subject.owner for value in self.subject.state(key).values()]
        state, expected = self.subject.state(name), self.reference.weights[name].state
        if how == "reload":
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        elif how == "new_dicts":
            states = {key: copy.deepcopy(value) for key, value in optimizer.state.items()}
            optimizer.state = collections.defaultdict(dict, states)
        elif how == "delete":
            if not isinstance(optimizer, torch.optim.Adagrad):
                optimizer.state.pop(p, None)
                expected.clear()
        elif how == "count":
            if "step" in state:
                state["step"] += 3
                expected["step"] = expected["step"] + 3
        elif keys := sorted(expected.keys() - {"step"}):
            key = keys[self.random.integers(len(keys))]
            factor = 0 if key == "grad_avg" else 2  # A larger mean would make RMSprop's variance negative.
            expected[key] = expected[key] * factor
            if key not in state:  # It is in 8 bits. Values that are put beside the codes come first.
                optimizer.state[p][key] = _laid_out(torch.tensor(expected[key], dtype=torch.float32), how, like=p)
            elif how == "data":
                state[key].data = state[key] * factor
            else:
                optimizer.state[p][key] = _laid_out(state[key] * factor, how, like=state[key])

    @action
    def stray(self, what):
        if what == "backward":
            sum(self.subject.loss_terms(self._gradients((), 1.0))).backward()
        elif what == "nan":
            for name in self.subject.owner:
                self.subject.parameters[name].grad = torch.full_like(self.subject.parameters[name], math.nan)
        else:
            for optimizer in self.subject.optimizers:
                optimizer.zero_grad(set_to_none=what == "zero_grad")

    @action
    def look(self, what):
        """None of these may change the run."""
        subject, step = self.subject, self.subject.step
        if what == "validation":
            with subject.ema.applied() if subject.ema and step.updates else contextlib.nullcontext(), step.autocast():
                subject.loss_terms(self._gradients((), 1.0))
        elif what == "diagnose":
            step.diagnose(subject.loss_terms(self._gradients((), 1.0)))
        elif what == "state_dict":
            step.state_dict()
        elif what == "fp32_weights":
            with step.fp32_weights():
                for name in subject.owner:
                    comparison.check(f"{name} in fp32", subject.parameters[name], self.reference.weights[name].value)
        elif self.reference.reason_to_skip() is None:
            expected = self.reference.true_gradients()
            for name in subject.owner:
                real = step.gradient(subject.parameters[name])
                assert (real is not None) == (name in expected), f"the gradient of {name} so far"
                if real is not None:
                    comparison.check(f"the gradient of {name} so far", real, expected[name])

    @action
    def resume(self, engine, model_first, add_before_step, between, saved_in_fp32, storage="same"):
        """Saves, and goes on with new objects that start from other weights. `between` the loads, it makes calls."""
        old = self.subject
        moves = storage not in ("same", self.recipe.compact)
        moves = moves and (self.aliased or not self.recipe.alias)  # `Recipe.bits` does not know that they have parted.
        if moves:
            # Where a master lies halfway between two weights, these would keep the low bits but not the weight's last.
            saved_in_fp32, between = False, [call for call in between if "reload" not in call]
        saved = through_a_file({"model": old.model.state_dict(), "step": None})
        with old.step.fp32_weights() if saved_in_fp32 else contextlib.nullcontext():
            saved["step"] = through_a_file(old.step.state_dict())
        self.just_resumed, self.just_moved = True, moves
        values = self._values_to_load_over()
        if moves:
            self._move_to(storage)
        engine = self._serving(engine)
        new = Subject(self.recipe, engine, values, self.frozen, self.added_groups, add_before_step, self.aliased)
        first, second = ("model", "step") if model_first else ("step", "model")
        self.subject = new
        getattr(new, first).load_state_dict(saved[first])
        for call in between:
            self._call_between_loads(call)
        inside = second == "model" and "load_in_fp32" in between
        with new.step.fp32_weights() if inside else contextlib.nullcontext():
            getattr(new, second).load_state_dict(saved[second])
        if moves:
            self.compare(updated=True)

    def _move_to(self, storage):
        """What no longer fits is rounded."""
        self.counts["moves between storages"] += 1
        self.recipe = self.reference.recipe = dataclasses.replace(self.recipe, compact=storage)
        for name, weight in self.reference.weights.items():
            weight.state = {key: value if key == "step" else Interval(value) for key, value in weight.state.items()}
            if name != "alias":
                weight.master_bits = self.recipe.bits(name)[0]
            if weight.master_bits and name in self.subject.owner:
                weight.value = Interval(weight.value)

    def _call_between_loads(self, call):
        subject, step = self.subject, self.subject.step
        if call.startswith("second_"):
            if self.recipe.second_step is None:
                return
            step, call = subject.second_step, call.removeprefix("second_")
        if call in ("fp32_weights", "autocast", "average"):
            with (
                getattr(step, call)()
                if call != "average"
                else subject.ema.applied()
                if subject.ema
                else step.autocast()
            ):
                list(step.named_parameters())
        elif call in ("named_parameters", "state_dict") or (call in ("flush", "discard") and not step.pending):
            getattr(step, call)()
        elif call == "reload":
            step.load_state_dict(step.state_dict())
        elif call == "gradient":
            step.gradient(subject.parameters["row"])
        elif call in ("diagnose", "grad"):
            loss = sum(subject.loss_terms(self._gradients((), 1.0)))
            step.diagnose(loss) if call == "diagnose" else step.grad(loss, subject.parameters["row"])

    # Data.

    def _serving(self, engine):
        """A named engine refuses what it does not cover, while "auto" moves between the engines as needed."""
        covered = all(
            spec.kind != "Adamax" and serves(engine, getattr(torch.optim, spec.kind)) for spec in self.recipe.optimizers
        )
        named = (
            covered
            and not self.recipe.alias
            and "optimizer" not in self.recipe.hooks
            and (engine == "triton" or self.recipe.seed % 2)
        )
        return engine if named or engine == "torch" else "auto"

    def _initial_values(self):
        draws = {name: self.random.normal(size=shape) for name, shape in self.shapes.items()}
        return {name: np.asarray(rounded(value, self.recipe.storage(name))) for name, value in draws.items()}

    def _values_to_load_over(self):
        """Unrelated ones, or as in fine-tuning, ones within a few steps of the run's. Some then match by chance."""
        values = self._initial_values()
        if self.recipe.seed // 2 % 2:
            for name, weight in self.reference.weights.items():
                now = weight.in_model()
                near = now + np.round(values[name]) * spacing(now, weight.storage)
                values[name] = np.asarray(rounded(near, weight.storage))
        return values

    def _gradients(self, unused, size):
        """Random gradients that use every bit of the mode's format, and fit it at the current scale."""
        trainable = [name for name in self.shapes if name in self.subject.owner and name not in self.frozen]
        used = [name for name in trainable if name not in unused or name == "row"]
        if size > 1 and (self.recipe.compute == "fp16" or self.recipe.clip[0] is None):
            size = 1.0
        if self.recipe.compute == "fp16":
            size = min(size, 2.0 ** math.floor(math.log2(4096 / self.reference.scale.value)))
        draws = {name: self.random.normal(size=self.shapes[name]) for name in used}
        return {name: np.asarray(rounded(value, self.recipe.compute) * size) for name, value in draws.items()}


def _laid_out(tensor, how, like):
    """A copy with the strides of `like`, with the dimensions in reverse order, or with gaps."""
    if how == "same_strides" or tensor.ndim == 0:
        return torch.empty_like(like, dtype=tensor.dtype).copy_(tensor)
    if how == "gaps":
        return tensor.new_zeros(*tensor.shape, 2)[..., 1].copy_(tensor)
    if not like.is_contiguous():
        return tensor.contiguous()
    backwards = list(reversed(range(tensor.ndim)))
    return tensor.permute(backwards).contiguous().permute(backwards)


def _poison(p, index, value):
    """A loss of zero that puts `value` into one element of `p`'s gradient."""
    alias = p.float().clone()
    poison = torch.zeros(p.shape)
    poison.view(-1)[index] = value
    alias.register_hook(lambda _: poison)
    return (alias * 0).sum()


def _failure(p):
    """A loss of zero whose backward pass raises."""

    def fail(_):
        raise InjectedError("backward")

    alias = p.float().clone()
    alias.register_hook(fail)
    return (alias * 0).sum()
