"""The Hypothesis state machine: draws a recipe, and then actions in any order."""

import collections
import contextlib
import importlib.util
import math
from unittest import mock

import hypothesis
import torch
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st
from hypothesis.internal.conjecture.providers import HypothesisProvider
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from tests.oracle.recipes import BETAS, DECAYS, EPSILONS, RATES, STORAGES, one_of, recipes
from tests.oracle.run import LAYOUTS, Run

DEFAULT_RUNS = 10  # For each mode and engine.
RULES_PER_RUN = 25

# "row" is always trained, so that there is a loss.
names = one_of("matrix", "kernel", "bias", "norm", "scalar", "head")
EDITS = ["data", "in_place", "load_state_dict", "fp32_weights"]
CALLS_BETWEEN_LOADS = [
    *("fp32_weights", "load_in_fp32", "named_parameters", "autocast", "average", "state_dict", "reload", "gradient"),
    *("grad", "diagnose", "flush", "discard", "second_fp32_weights", "second_named_parameters", "second_reload"),
]
batch_options = {
    "weight": one_of(1.0, 1.0, 1.0, 2.0, 4.0, 0.5, 3.0, 0.0, 1e9, 1e-9),
    "unused": one_of((), (), (), ("matrix",), ("bias", "norm"), ("kernel", "scalar", "head"), ("matrix", "kernel")),
    "size": one_of(1.0, 1.0, 1.0, 1.0, 0.125, 2.0**-10, 0.0, 2.0**66),
    "form": one_of("tensor", "list", "closure", "in_autocast", "tensor_weight", "custom", "custom_in_pieces"),
}
batches = st.fixed_dictionaries(batch_options)
# Any other action can go wrong only through a later update, so most are followed by a few micro-batches. Or one comes
# between two updates that are alike, where an engine is tempted to reuse what it has cached.
then = st.one_of(st.just("steady"), *(st.tuples(*[batches] * count) for count in (1, 2, 3)), st.just(()))
OPTION_CHANGES = [
    *(("lr", lr) for lr in RATES * 2),
    *(("weight_decay", decay) for decay in DECAYS),
    *(("betas", betas) for betas in BETAS),
    *(("eps", eps) for eps in EPSILONS),
    *(("momentum", momentum) for momentum in (0.0, 0.7)),
    ("dampening", 0.5),
    ("maximize", True),
]


class Machine(RuleBasedStateMachine):
    def __init__(self, mode, engine, counts):
        super().__init__()
        self.mode, self.engine, self.counts = mode, engine, counts

    @initialize(data=st.data())
    def start(self, data):
        self.run = Run(data.draw(recipes(self.mode)), self.engine, self.counts)
        self.counts["runs"] += 1

    @contextlib.contextmanager
    def training(self, then):
        if then == "steady":
            self.plain_update()
        yield
        if then == "steady":
            self.plain_update()
        else:
            for batch in then:
                self.run.micro_batch(**batch)

    def plain_update(self):
        self.run.micro_batch()
        if self.run.reference.window:
            self.run.flush()

    @rule(batch=batches, then=then)
    def micro_batch(self, batch, then):
        with self.training(then):
            self.run.micro_batch(**batch)

    @rule(batch=batches, value=one_of(math.nan, math.inf, -math.inf), then=then)
    def nonfinite_loss(self, batch, value, then):
        with self.training(then):
            self.run.micro_batch(**batch, fault=("loss", value))

    @rule(batch=batches, place=one_of("gradient", "fp16_range"), value=one_of(math.inf, -math.inf, math.nan), then=then)
    def nonfinite_gradient(self, batch, place, value, then):
        with self.training(then):
            self.run.micro_batch(**batch, fault=(place, value))

    @rule(batch=batches, place=one_of("backward", "hook"), then=then)
    def exception(self, batch, place, then):
        with self.training(then):
            self.run.micro_batch(**batch, fault=(place, None))

    @rule(fault=one_of(None, None, "hook"), then=then)
    def flush(self, fault, then):
        with self.training(then):
            self.run.flush(fault)

    @rule(then=then)
    def discard(self, then):
        with self.training(then):
            # Left to chance, the window is mostly empty, and there is nothing to leak.
            steps = self.run.reference.accumulation_steps
            self.run.set_accumulation_steps(None)
            self.run.micro_batch()
            self.run.set_accumulation_steps(steps)
            self.run.discard()

    @rule(then=then)
    def second_steps_update(self, then):
        with self.training(then):
            self.run.second_steps_update()

    @rule(steps=one_of(1, 2, 3, 5, None), then=then)
    def set_accumulation_steps(self, steps, then):
        with self.training(then):
            self.run.set_accumulation_steps(steps)

    @rule(group=one_of(*range(6)), change=one_of(*OPTION_CHANGES), then=then)
    def set_option(self, group, change, then):
        with self.training(then):
            self.run.set_option(group, *change)

    @rule(name=names, how=one_of(*EDITS), amount=one_of(0.25, "one_bit"), then=then)
    def edit_weight(self, name, how, amount, then):
        with self.training(then):
            self.run.edit_weight(name, how, amount)

    @rule(name=names, layout=one_of(*LAYOUTS), amount=one_of(0.0, 0.25), then=then)
    def replace_data(self, name, layout, amount, then):
        with self.training(then):
            self.run.edit_weight(name, layout, amount)

    @rule(name=names, how=one_of(*LAYOUTS, "data", "reload", "new_dicts", "delete", "count"), then=then)
    def replace_state(self, name, how, then):
        with self.training(then):
            self.run.replace_state(name, how)

    @rule(name=names, then=then)
    def toggle_frozen(self, name, then):
        with self.training(then):
            self.run.toggle_frozen(name)

    @rule(lr=one_of(*RATES), then=then)
    def add_param_group(self, lr, then):
        with self.training(then):
            self.run.add_param_group(lr)

    @rule(what=one_of("backward", "nan", "zero_grad", "zero_grad_in_place"), then=then)
    def stray(self, what, then):
        with self.training(then):
            self.run.stray(what)

    @rule(what=one_of("validation", "state_dict", "gradient", "diagnose", "fp32_weights"), then=then)
    def look(self, what, then):
        with self.training(then):
            self.run.look(what)

    @rule(
        switch=one_of(False, False, True),
        model_first=one_of(False, False, True),
        add_before_step=st.booleans(),
        between=st.lists(one_of(*CALLS_BETWEEN_LOADS), max_size=4),
        saved_in_fp32=one_of(False, False, True),
        storage=st.one_of(st.just("same"), st.just("same"), one_of(*STORAGES)),
        then=then,
    )
    def resume(self, switch, then, **how):
        with self.training(then):
            self.run.resume(other_engine(self.engine) if switch else self.engine, **how)


def other_engine(engine):
    fast = "numba" if torch.get_default_device().type == "cpu" else "torch-fused"
    return fast if engine == "torch" and importlib.util.find_spec(fast.removesuffix("-fused")) else "torch"


def explore(mode, engine, runs=DEFAULT_RUNS, seed=0, shrink=True, machine=Machine):
    """Raises at a difference from the reference. Otherwise returns counts of what was done."""
    counts = collections.Counter()
    settings = hypothesis.settings(
        max_examples=runs,
        stateful_step_count=RULES_PER_RUN,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
    )
    seeded = hypothesis.seed(f"{mode} {engine} {seed}")(lambda: machine(mode, engine, counts))
    # Hypothesis mixes in the literals of whatever is imported, so the runs would depend on the tests before them.
    with mock.patch.object(HypothesisProvider, "_maybe_draw_constant", lambda *_, **__: None):
        run_state_machine_as_test(seeded, settings=settings)
    return counts
