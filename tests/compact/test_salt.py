"""A new step does not replay an earlier one's rounding noise, and a run is still the same every time."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import SGD, AdamW

from ampstep import Compact, OptimizerStep
from ampstep.storage import packs
from tests.compact.support import STEP, Run, name_of, random_values
from tests.compact.test_checkpoints import each_order, loaded, saved
from tests.support import assert_same, parameter, poisoned

OPTIMIZERS = {"adamw": partial(AdamW, weight_decay=0.0), "sgd": SGD}


def salt_of(step):
    return step.state_dict()["run"][1]["salt"]


def first_salt(values, bits=(16, 16), **options):
    run = Run(values, bits, **options)
    run.feed(*[1.0] * len(values))
    return salt_of(run.step)


def renew(run, bits, **options):
    run.step = OptimizerStep(run.optimizer, run.model, storage=Compact(*bits), **options)
    return run


@pytest.mark.parametrize(
    ("bits", "lr", "kind", "optimizer_is_new"),
    [*((16, 2e-4, kind, is_new) for kind in OPTIMIZERS for is_new in (False, True)), (24, 7 * 2.0**-23, "sgd", True)],
)
def test_small_updates_add_up_over_many_short_lived_steps(bits, lr, kind, optimizer_is_new, engine):
    """Under a steady gradient of 1, both optimizers move a weight by `lr`."""
    chance, size = lr / STEP[bits], 2048
    make = partial(OPTIMIZERS[kind], lr=lr)
    run = Run([torch.full((size,), 1.5)], (bits, 16), make, engine=engine)
    for _ in range(40):
        run.optimizer = make(run.parameters) if optimizer_is_new else run.optimizer
        renew(run, (bits, 16), engine=engine)
        for _ in range(5):
            run.feed(1.0)
    # Each element's number of steps is binomial, so under 1% stay. With the same noise in each step, 87% would.
    steps = (1.5 - run.masters()[0].double()) / STEP[bits]
    assert (steps == 0).double().mean() < 0.02
    assert steps.mean().item() == pytest.approx(200 * chance, rel=0.05)
    assert steps.var().item() == pytest.approx(200 * chance * (1 - chance), rel=0.2)


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("mode", ["fp32", "fp16-master"])
def test_moments_decay_over_many_short_lived_steps(bits, mode, engine):
    """The weights never move, and each update takes 1/32 of a step from a momentum of 1.875."""
    make = partial(SGD, lr=0.0, momentum=1 - STEP[bits] / 60)
    run = Run([torch.zeros(2048)], (32, bits), make, mode, engine=engine)
    run.feed(1.875)
    for _ in range(32):
        renew(run, (32, bits), engine=engine, loss_scale=1.0).feed(0.0)
    stayed = (run.moments("momentum_buffer")[0] == 1.875).double().mean().item()
    assert stayed == pytest.approx((31 / 32) ** 32, abs=0.05)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_single_weight_does_not_get_stuck(kind):
    """Most of these steps find it where the last one did."""
    run = Run([[1.875]], (16, 32), partial(OPTIMIZERS[kind], lr=STEP[16] / 4))
    for _ in range(160):
        renew(run, (16, 32)).feed(1.0)
    assert (1.875 - run.parameters[0].item()) / STEP[16] == pytest.approx(40, abs=4 * math.sqrt(30))


@pytest.mark.parametrize("fused", [None, True])
def test_step_counts_tell_apart_new_optimizers_that_load_the_last_ones_state(fused):
    state, salts = None, set()
    for _ in range(3):
        run = Run([[1.5]], (16, 16), partial(AdamW, lr=0.0, fused=fused))
        run.optimizer.load_state_dict(state or run.optimizer.state_dict())
        run.feed(1.0)
        state = run.optimizer.state_dict()
        salts.add(salt_of(run.step))
    assert len(salts) == 3


@pytest.mark.parametrize("mode", ["fp32", "fp16-master", "bf16-master"])
def test_it_follows_every_element_and_its_place_but_not_the_order_of_parameters(mode, monkeypatch):
    values = random_values([(700,), (5,), (), (0, 3)])
    salt, edited = first_salt(values, mode=mode), values[0].clone()
    edited[-1] *= -1
    assert salt != first_salt([edited, *values[1:]], mode=mode)
    assert salt != first_salt([values[0].flip(0), *values[1:]], mode=mode)
    monkeypatch.setattr(packs, "CAPACITY", {"cpu": 256, "other": 256})
    assert salt == first_salt(values[::-1], mode=mode)
    on_the_host = [each.cpu() for each in values]
    with torch.device("cpu"):
        assert salt == first_salt(on_the_host, mode=mode)


def test_weights_that_have_gaps_or_cannot_be_compact_do_no_harm():
    def salt_with(value):
        ours = [nn.Parameter(torch.full((8,), value, dtype=torch.bfloat16)[::2]), parameter([1.0], "bf16-master")]
        ours += [nn.Parameter(torch.ones(2, dtype=dtype)) for dtype in (torch.float64, torch.complex64)]
        step = OptimizerStep(SGD(ours, lr=0.25), storage=Compact(16, 16), precision="bf16-master")
        assert step(sum(each.abs().sum().float() for each in ours)).updated
        assert [each.abs().unique().item() for each in ours] == [value - 0.25, 0.75, 0.75, 0.75]
        return salt_of(step)

    assert salt_with(1.0) != salt_with(2.0)


def test_it_is_settled_once_by_the_first_update_that_is_applied(engine):
    run = Run(random_values(seed=1), (16, 16), engine=engine)
    assert run.step(poisoned(run.parameters[1].sum(), run.parameters[0])).skipped and salt_of(run.step) is None
    run.model.load_state_dict(Run(random_values(), None).model.state_dict())
    assert run.step(lambda: sum(map(torch.sum, run.parameters))).updated
    assert salt_of(run.step) == first_salt(random_values()) == salt_of(run.train(1, 3).step)


def test_the_default_storage_has_none(monkeypatch):
    monkeypatch.setattr("ampstep.storage.salt.checksum_terms", None)
    state = Run(random_values(), None).train(0, 2).step.state_dict()
    assert "salt" not in state["run"][1]


def a_second_step(bits, stop, **options):
    """On an optimizer that another step has used, and after a skip."""
    sgd = partial(SGD, lr=0.01, momentum=0.9)
    run = renew(Run(random_values(), bits, sgd, **options).train(0, 4), bits, **options)
    run.step(poisoned(run.parameters[1].sum(), run.parameters[0]))
    assert run.step.flush().skipped
    return run.train(0, stop), Run(random_values(seed=1), bits, sgd, **options)


@pytest.mark.parametrize("bits", [(16, 16), (24, 8)], ids=name_of)
@pytest.mark.parametrize("stop", [0, 1, 2, 3])
@pytest.mark.parametrize("has_trained", [False, True])
@each_order
def test_resume_is_exact_before_and_after_it_is_settled(bits, stop, has_trained, order, engine):
    """A step that has trained has a salt of its own, and plans with which a device could decide the next update."""
    options = {"engine": engine, "accumulation_steps": 2}
    run, resumed = a_second_step(bits, stop, **options)
    loaded(resumed.train(0, 4 * has_trained), saved(run), order)
    assert_same(resumed.train(stop, 6).everything(), run.train(stop, 6).everything())
    assert_same(*(renew(each, bits, **options).train(6, 8).everything() for each in (resumed, run)))


@pytest.mark.all_engines
def test_a_device_does_not_decide_an_update_before_it_is_settled(engine):
    run = Run(random_values(), (16, 16), partial(SGD, lr=0.01), engine=engine)
    start = saved(run)
    expected = run.train(0, 2).everything()
    assert_same(loaded(run, start).train(0, 2).everything(), expected)


@pytest.mark.parametrize("stop", [0, 2])
@pytest.mark.parametrize("way", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))], ids=["copy", "pickle"])
def test_a_copy_has_it(stop, way):
    run, _ = a_second_step((16, 16), stop, accumulation_steps=2)
    assert_same(way(run).train(stop, 6).everything(), run.train(stop, 6).everything())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("stop", [0, 2])
def test_a_distributed_checkpoint_has_it(stop, tmp_path):
    run, resumed = a_second_step((16, 16), stop, accumulation_steps=2)
    dcp.save({"model": run.model, "step": run.step}, checkpoint_id=tmp_path)
    dcp.load({"model": resumed.model, "step": resumed.step}, checkpoint_id=tmp_path)
    assert_same(resumed.train(stop, 6).everything(), run.train(stop, 6).everything())


def test_a_run_that_arrives_from_the_default_storage_gets_one():
    moved = loaded(Run(random_values(), (16, 16)), saved(Run(random_values(), None).train(0, 2)))
    assert salt_of(moved.step) is None and salt_of(moved.train(2, 3).step) > 0
