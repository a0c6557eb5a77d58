"""The same random runs, with a loop that calls `backward()` and a drop-in optimizer's `step()` itself."""

import collections
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import ampstep
from tests.oracle import comparison
from tests.oracle.machine import OPTION_CHANGES, batch_options, explore, names
from tests.oracle.recipes import RATES, one_of, recipes
from tests.oracle.run import LAYOUTS, Run, action
from tests.oracle.subject import Subject
from tests.support import through_a_file

pytestmark = pytest.mark.filterwarnings("ignore:grad and param do not obey the gradient layout contract")


def for_a_loop(recipe):
    """Leaves out what only a step has. The seed is one that gives the sums 32 bits."""
    clip = recipe.clip if recipe.clip[0] == "max_grad_norm" else (None, None, None)
    unset = dict.fromkeys(("weight_decay", "scheduler", "second_step"))
    fixed = {"accumulation_steps": 1, "hooks": (), "scale_kind": "none", "scale_settings": {}, "no_decay": False}
    return replace(recipe, clip=clip, seed=recipe.seed * 16 + recipe.seed % 2, **unset, **fixed)


class LoopSubject(Subject):
    def _optimizer(self, kind, groups, flags):
        options = {"storage": self.storage, "max_grad_norm": self.recipe.clip[1], "engine": self.engine}
        if hasattr(ampstep.optim, kind):
            return getattr(ampstep.optim, kind)(groups, **flags, **options)
        return ampstep.optim.wrap(getattr(torch.optim, kind)(groups, **flags), **options)

    def _step(self, schedulers):
        return SimpleNamespace(fp32_weights=self.optimizers[0].fp32_weights)

    def masters(self):
        with self.step.fp32_weights():
            return {name: self.parameters[name].detach() for name in self.owner}


class LoopRun(Run):
    subject_class = LoopSubject
    saved_frozen = frozenset()

    def edit_weight(self, name, how, amount):
        """A frozen weight's master is saved whole. Whether an edited element then keeps its low bits is left open."""
        super().edit_weight(name, "fp32_weights" if self.recipe.compact and name in self.saved_frozen else how, amount)

    def compare(self, updated):
        assert self.subject.optimizers[0].skips == self.reference.skips
        comparison.check_tensors(self.subject, self.reference, masters=updated or self.recipe.watch_masters)

    @action
    def update(self, unused=(), size=1.0, poison=None):
        subject, gradients = self.subject, self._gradients(unused, size)
        self.reference.add(gradients, 1.0, poison and "gradient")
        subject.model.zero_grad()
        sum(subject.loss_terms(gradients)).backward()
        if poison:
            subject.parameters["row"].grad[0, 3] = poison
        grads = {name: (p.grad, p.grad.clone()) for name, p in subject.parameters.items() if p.grad is not None}
        subject.optimizers[0].step()
        for name, (grad, before) in grads.items():
            assert subject.parameters[name].grad is grad and grad.nan_to_num().equal(before.nan_to_num()), name
        if (outcome := self.reference.close()).updated:
            self.just_resumed = False
            self.counts["updates"] += 1
            comparison.check("grad_norm", subject.optimizers[0].grad_norm, outcome.grad_norm)

    @action
    def resume(self, model_first):
        old, self.saved_frozen = self.subject, self.saved_frozen | self.frozen
        saved = through_a_file([old.model.state_dict(), old.optimizers[0].state_dict()])
        values, self.just_resumed, self.reference.skips = self._values_to_load_over(), True, 0
        new = LoopSubject(self.recipe, old.engine, values, self.frozen, self.added_groups, True, self.aliased)
        for owner, state in [*zip((new.model, new.optimizers[0]), saved, strict=True)][:: 1 if model_first else -1]:
            owner.load_state_dict(state)
        self.subject = new
        self.compare(updated=True)  # Without the model it cannot see a load, so it looks when it is next used.


ACTIONS = st.one_of(
    st.tuples(st.just("update"), st.just(()), st.just(1.0), one_of(math.inf, math.nan)),
    st.builds(lambda group, change: ("set_option", group, *change), one_of(*range(6)), one_of(*OPTION_CHANGES)),
    st.tuples(
        st.just("edit_weight"), names, one_of("data", "in_place", "fp32_weights", *LAYOUTS), one_of(0.25, "one_bit")
    ),
    st.tuples(st.just("replace_state"), names, one_of(*LAYOUTS, "data", "reload", "new_dicts", "delete", "count")),
    st.tuples(st.just("toggle_frozen"), names),
    st.tuples(st.just("add_param_group"), one_of(*RATES)),
    st.tuples(st.just("look"), st.just("fp32_weights")),
    st.tuples(st.just("resume"), st.booleans()),
)


class LoopMachine(RuleBasedStateMachine):
    def __init__(self, mode, engine, counts):
        super().__init__()
        self.mode, self.engine, self.counts = mode, engine, counts

    @initialize(data=st.data())
    def start(self, data):
        whole = recipes(self.mode).filter(lambda recipe: len(recipe.optimizers) == 1)
        self.run = LoopRun(for_a_loop(data.draw(whole)), self.engine, self.counts)
        self.counts["runs"] += 1

    @rule(call=ACTIONS, then=st.lists(st.tuples(batch_options["unused"], batch_options["size"]), max_size=2))
    def act(self, call, then):
        getattr(self.run, call[0])(*call[1:])
        for unused, size in then:
            self.run.update(unused, size)


each_dtype = pytest.mark.parametrize("mode", ["fp32", "fp16-master", "bf16-master"])


@each_dtype
def test_random_runs_agree_with_the_reference(mode, engine):
    assert explore(mode, engine, machine=LoopMachine)["updates"] >= 30


@each_dtype
@pytest.mark.long
def test_many_random_runs_agree_with_the_reference(mode, engine, capsys):
    counts = collections.Counter()
    while counts["actions"] < 8000:
        counts += explore(mode, engine, runs=100, seed=counts["runs"], machine=LoopMachine)
    with capsys.disabled():
        print(f"\n{mode}, {engine}:", ", ".join(f"{count} {what}" for what, count in counts.most_common()))
    assert counts["updates"] >= 500, counts
