"""What a step must do, in float64 and numpy. It shares no code with the package, nor with torch.

An update turns a weight and its optimizer state into intervals. The machine checks that the real values lie inside and
then writes them here. So no error builds up, and whatever an action must not touch is compared bit for bit.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from tests.oracle.formulas import FORMULAS
from tests.oracle.intervals import RELATIVE, Interval, around, interval, norm, rounded, spacing
from tests.oracle.storage import nearest_bf16_with_ties_away, step_of_sum, with_low_bits_of


@dataclass
class Weight:
    value: object  # The master, where there is one.
    storage: str  # The number format of the model's own parameter.
    exempt: bool  # From the step's decay, if the recipe has `no_decay`.
    state: dict = field(default_factory=dict)
    edited: bool = False  # The master need not show an edit until the next update.
    master_bits: int = 0  # Above 0 if the master is split.

    _rounding = (None, None, None)  # Of which value and bits. No value is ever changed in place.

    def in_model(self):
        value, bits = self.value, self.master_bits
        if self._rounding[0] is not value or self._rounding[1] != bits:
            in_model = nearest_bf16_with_ties_away(value) if bits else rounded(value, self.storage)
            self._rounding = value, bits, np.asarray(in_model)
        return self._rounding[2]

    def load(self, new):
        """Other values replace the whole master."""
        if (new != self.in_model()).any():
            self.value, self.edited = np.array(new), True

    def edit(self, new):
        old = self.in_model()
        self.value = (
            with_low_bits_of(self.value, old, new) if self.master_bits else np.where(new == old, self.value, new)
        )
        self.edited = True


class Alias(Weight):
    """Another view of a weight's memory, with optimizer state of its own."""

    def __init__(self, original, transposed):
        self.original, self.transposed = original, transposed
        self.storage, self.exempt, self.state = original.storage, original.exempt, {}

    def _turned(self, x):
        if not self.transposed:
            return x
        return Interval(x.low.T, x.high.T) if isinstance(x, Interval) else x.T

    value = property(
        lambda self: self._turned(self.original.value), lambda self, x: setattr(self.original, "value", self._turned(x))
    )
    edited = property(lambda self: self.original.edited, lambda self, x: setattr(self.original, "edited", x))

    def on_its_own(self):
        return Weight(self.value, self.storage, self.exempt, self.state, self.edited)


@dataclass
class Group:
    optimizer: str
    options: dict
    names: list


@dataclass
class MicroBatch:
    weight: float
    loss: Interval
    gradients: dict
    fault: str | None
    grad_bits: int


@dataclass
class Outcome:
    """What the `StepResult` must say. `clipped` holds every answer that rounding allows."""

    updated: bool = False
    reason: str | None = None
    loss: Interval | None = None
    grad_norm: Interval | None = None
    clipped: frozenset = frozenset([False])
    loss_scale: float = 1.0
    weight: float | None = None
    incurable: bool = False
    gradients: dict = field(default_factory=dict)


class Scale:
    def __init__(self, settings):
        self.in_use = bool(settings)
        self.settings = {"hysteresis": 1, "min_scale": 1.0, "max_scale": 2.0**32, **settings}  # Also for a GradScaler.
        self.value = settings.get("init_scale", 1.0)
        self.dynamic = "growth_interval" in settings
        self.updates = self.overflows = 0

    def can_fall(self):
        return self.dynamic and self.value > self.settings["min_scale"]

    def after_update(self):
        self.updates, self.overflows = self.updates + 1, 0
        if self.dynamic and self.updates == self.settings["growth_interval"]:
            self.updates = 0
            self._move(self.settings["growth_factor"])

    def after_overflow(self):
        self.updates, self.overflows = 0, self.overflows + 1
        if self.dynamic and self.overflows >= self.settings["hysteresis"]:
            self._move(self.settings["backoff_factor"])

    def _move(self, factor):
        value = float(rounded(self.value * factor, "fp32"))
        self.value = min(max(value, self.settings["min_scale"]), self.settings["max_scale"])


class Reference:
    def __init__(self, recipe):
        self.recipe = recipe
        self.weights = {}
        self.groups = []
        self.window = []
        self.scale = Scale(recipe.scale_settings)
        self.accumulation_steps = recipe.accumulation_steps
        self.updates = self.skips = self.skips_in_a_row = 0

    @property
    def pending_weight(self):
        return sum(batch.weight for batch in self.window)

    @property
    def largest_weight(self):
        return max((batch.weight for batch in self.window), default=0.0)

    def closes_next(self):
        return self.accumulation_steps is not None and len(self.window) + 1 >= self.accumulation_steps

    def add(self, gradients, weight, fault=None):
        """A micro-batch whose loss is `sum(parameter * gradient)`, the parameters rounded to the mode's format."""
        terms = [rounded(self.weights[name].in_model(), self.recipe.compute) * g for name, g in gradients.items()]
        loss = around(sum(np.sum(term) for term in terms), 8 * RELATIVE * sum(np.sum(np.abs(term)) for term in terms))
        arrived = {name: self._after_backward(g, weight) for name, g in gradients.items()} if weight else {}
        self.window.append(MicroBatch(weight, loss, arrived, fault if weight else None, self.recipe.grad_bits))

    def _after_backward(self, g, weight):
        """The backward pass rounds the scaled gradient to the mode's format. Mostly it is exact there."""
        factor = self.scale.value * (weight / max(weight, self.largest_weight))
        scaled, compute = g * factor, self.recipe.compute
        exact = np.abs(rounded(scaled, compute) - scaled) <= np.abs(scaled) * 1e-12
        if compute == "fp16":
            exact &= np.abs(scaled) >= 2.0**-13  # A hook that backpropagates two halves would underflow.
        return around(g, np.where(exact, 0.0, spacing(scaled, compute) / factor))

    def discard(self):
        self.window = []

    def unchanged(self):
        return Outcome(loss_scale=self.scale.value)

    def reason_to_skip(self):
        faults = {batch.fault for batch in self.window}
        if not self.pending_weight:
            return "zero_weight"
        if "loss" in faults:
            return "nonfinite_loss"
        if "gradient" in faults:
            return "overflow" if self.scale.in_use else "nonfinite_grad"
        return None

    def true_gradients(self):
        gradients, sizes, total = {}, {}, self.pending_weight
        for batch in self.window:
            for name, g in batch.gradients.items():
                gradients[name] = gradients.get(name, 0.0) + g * (batch.weight / total)
                sizes[name] = sizes.get(name, 0.0) + abs(g).high * (batch.weight / total)
            for name in gradients if batch.grad_bits < 32 else ():
                # A micro-batch rounds a sum once for a larger weight, and once for each of up to two backward passes.
                error = 3 * step_of_sum(sizes[name], batch.grad_bits)
                gradients[name], sizes[name] = gradients[name] + around(0.0, error), sizes[name] + error
        return gradients

    def close(self):
        total = self.pending_weight
        outcome = Outcome(reason=self.reason_to_skip(), loss_scale=self.scale.value, weight=total)
        if outcome.reason not in ("zero_weight", "nonfinite_loss"):
            outcome.loss = sum(batch.loss * (batch.weight / total) for batch in self.window)
        if outcome.reason is None:
            outcome.gradients = self.true_gradients()
        self.window = []
        if outcome.reason:
            self._skip(outcome)
            return outcome
        gradients = outcome.gradients
        if "edit" in self.recipe.hooks:
            gradients = {name: g * -0.5 for name, g in gradients.items()}
        outcome.grad_norm = norm(gradients.values())
        gradients, outcome.clipped = self._clip(gradients)
        self._update(gradients)
        outcome.updated = True
        return outcome

    def _skip(self, outcome):
        self.skips += 1
        self.skips_in_a_row += 1
        curable = outcome.reason == "zero_weight" or (outcome.reason == "overflow" and self.scale.can_fall())
        outcome.incurable = not curable
        if outcome.reason == "overflow":
            self.scale.after_overflow()

    def _clip(self, gradients):
        kind, limit, order = self.recipe.clip
        if kind is None or not gradients:
            return gradients, {False}
        if kind in ("value", "function"):
            largest = norm(gradients.values(), math.inf)
            clamped = {name: g.at_least(-limit).at_most(limit) for name, g in gradients.items()}
            return clamped, {bool(largest.low > limit), bool(largest.high > limit)}
        clipped, surely, perhaps = {}, False, False
        for names in [group.names for group in self.groups] if kind == "per_group" else [list(gradients)]:
            part = {name: gradients[name] for name in names if name in gradients}
            factor = (Interval(limit) / (norm(part.values(), order) + 1e-6)).at_most(1.0)
            clipped.update({name: g * factor for name, g in part.items()})
            surely, perhaps = surely or bool(factor.high < 1), perhaps or bool(factor.low < 1)
        return clipped, {surely, perhaps}

    def _update(self, gradients):
        decay = self.recipe.weight_decay
        used = [(group, name, self.weights[name]) for group in self.groups for name in group.names if name in gradients]
        for group, _, weight in used:  # All decay comes before any optimizer, which shows where memory is shared.
            rate = group.options["weight_decay"] if decay == "decouple" else decay
            weight.value, weight.edited = interval(weight.value), False
            if rate and not (self.recipe.no_decay and weight.exempt):
                weight.value = weight.value * (1 - group.options["lr"] * rate)
        for group, name, weight in used:
            options = {**group.options, "weight_decay": 0.0} if decay == "decouple" else group.options
            weight.value = FORMULAS[group.optimizer](weight.value, gradients[name], weight.state, options)
        self.updates += 1
        self.skips_in_a_row = 0
        self.scale.after_update()
        for group in self.groups:
            if self.recipe.scheduler == "exponential":
                group.options["lr"] *= 0.9
            elif self.recipe.scheduler == "function":
                group.options["lr"] = 0.1 / (1 + self.updates)
