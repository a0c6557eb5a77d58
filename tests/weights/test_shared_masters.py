"""One piece of memory has one master, whether it is reached through two parameters or trained by two steps."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

from ampstep import EMA
from tests.support import (
    MASTER_MODES,
    Looking,
    assert_same,
    gradient,
    make_step,
    parameter,
    through_a_file,
    weight_dtype,
    weights,
)

pytestmark = pytest.mark.parametrize("mode", MASTER_MODES)

LOW_BIT = 2.0**-14


def any_engine(engine):
    """The kernels leave parameters that share memory to torch, and would refuse them by name."""
    return "torch" if engine == "torch" else "auto"


def test_tied_weights_that_were_loaded_with_assign(mode, engine):
    model = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(2))
    model.load_state_dict(dict.fromkeys(model.state_dict(), parameter([[0.0]], mode).detach()), assign=True)
    a, b = model.parameters()
    step = make_step(SGD([a, b], lr=1), model, mode=mode, engine=any_engine(engine))
    for _ in range(4):
        step(gradient(a, 8) + gradient(b, 1))
    assert [each.item() for each in (a, b, *weights(step))] == [-36] * 4


def test_tied_weights_under_an_optimizer_that_assigns_to_data(mode):
    class Assigning(SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.data = p.data - p.grad

    a = parameter([0.0], mode)
    b = nn.Parameter(a.detach())
    step = make_step(Assigning([a, b]), mode=mode)
    for _ in range(4):
        step(gradient(a, 8) + gradient(b, 1))
    assert a.item() == b.item() == -36


VIEWS = {
    "the same": lambda flat: (flat, flat),
    "transposed": lambda flat: (flat.view(2, 3), flat.view(2, 3).t()),
    "overlapping": lambda flat: (flat[:4], flat[2:]),
    "a chain": lambda flat: (flat[:3], flat[4:], flat[2:5]),
    "interleaved": lambda flat: (flat[::2], flat[1::2]),
    "side by side": lambda flat: (flat[:3], flat[3:]),
}


@pytest.mark.parametrize("views", VIEWS)
@pytest.mark.parametrize("trained_by", ["one optimizer", "an optimizer each", "a step each"])
def test_views_of_one_memory_train_as_in_fp32(mode, engine, views, trained_by):
    """The updates are too small for 16 bits. The middle one leaves the first view idle, and the run is resumed."""

    def build(dtype):
        flat = torch.ones(6, dtype=dtype)
        ps = [nn.Parameter(view) for view in VIEWS[views](flat)]
        shares = [ps] if trained_by == "one optimizer" else [[p] for p in ps]
        return flat, ps, [AdamW(share, lr=1e-4, weight_decay=0.5, foreach=False) for share in shares]

    def steps_of(optimizers):
        owners = optimizers if trained_by == "a step each" else [optimizers]
        return [make_step(each, mode=mode, engine=any_engine(engine), hooks=[Looking()]) for each in owners]

    (flat, ps, optimizers), (_, plain, references) = build(weight_dtype(mode)), build(torch.float32)
    steps = steps_of(optimizers)
    for update in range(5):
        if update == 3:
            saved = through_a_file([flat, [step.state_dict() for step in steps]])
            flat, ps, optimizers = build(weight_dtype(mode))
            steps = steps_of(optimizers)
            for step, state in zip(steps, saved[1], strict=True):
                step.load_state_dict(state)
            flat.copy_(saved[0])
        used = range(update == 2, len(ps))
        for index in used:
            plain[index].grad = torch.randint(1, 9, ps[index].shape) / 8
        for step in steps:
            step(sum(gradient(ps[index], plain[index].grad) for index in used))
        for reference in references:
            reference.step()
            reference.zero_grad()
    masters = [master for step in steps for master in weights(step)]
    torch.testing.assert_close(masters, [p.detach() for p in plain], rtol=0, atol=5e-7)
    assert_same([p.detach() for p in ps], [master.to(flat.dtype) for master in masters])


def test_parameters_that_are_tied_and_untied_in_mid_run(mode, engine):
    a, b = parameter([1.0], mode), parameter([5.0], mode)
    step = make_step(SGD([a, b], lr=LOW_BIT, foreach=False), mode=mode, engine=any_engine(engine))

    def updated():
        step(gradient(a, 1) + gradient(b, 2))
        return [(1 - master.item()) / LOW_BIT for master in weights(step)]

    assert updated()[0] == 1
    b.data = a.data
    assert updated() == [4, 4]
    b.data = b.data.clone()
    assert updated() == [5, 6]


@pytest.mark.parametrize("trained_by", ["one optimizer", "an optimizer each", "a step each"])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("write", ["update", "update with a hook", "fp32_weights", "edit"])
def test_an_idle_parameter_that_was_untied_gets_nothing_more_of_the_other(mode, engine, trained_by, frozen, write):
    a = parameter([1.0], mode)
    b = nn.Parameter(a.detach())
    optimizers = [SGD(share, lr=LOW_BIT) for share in ([[a, b]] if trained_by == "one optimizer" else [[a], [b]])]
    steps = [
        make_step(
            each, mode=mode, engine=any_engine(engine), hooks=[Looking()] if write == "update with a hook" else []
        )
        for each in (optimizers if trained_by == "a step each" else [optimizers])
    ]
    b.requires_grad_(not frozen)
    steps[0](gradient(a, 1))
    b.data = b.data.clone()
    if write == "fp32_weights":
        with steps[0].fp32_weights():
            a.data -= 2 * LOW_BIT
    elif write == "edit":
        a.data.fill_(0.5)
    else:
        steps[0](gradient(a, 2))
    masters = [master.item() for step in steps for master in weights(step)]
    assert masters == [0.5 if write == "edit" else 1 - 3 * LOW_BIT, 1 - LOW_BIT]


def two_steps(mode, engine, **options):
    p = parameter([1.0], mode)
    first = make_step(SGD([p], lr=LOW_BIT), mode=mode, engine=engine, **options)
    first(gradient(p, 1))
    return p, first, make_step(SGD([p], lr=LOW_BIT), mode=mode, engine=engine)


def low_bits(step):
    return (1 - weights(step)[0].item()) / LOW_BIT


@pytest.mark.parametrize("moves", [False, True])
def test_two_steps_add_up_their_small_updates(mode, engine, moves):
    p, first, second = two_steps(mode, engine)
    for _ in range(100):
        if moves:
            p.data = p.data.clone()
        second(gradient(p, 2))
        first(gradient(p, 1))
    assert low_bits(first) == low_bits(second) == 301 and first.engine == second.engine == engine
    assert p.item() == torch.tensor(1 - 301 * LOW_BIT).to(p.dtype).item()


def test_a_master_lives_as_long_as_its_weight(mode, engine):
    p, first, second = two_steps(mode, engine)
    memory = weakref.ref(next(first.named_parameters())[1].untyped_storage())
    del first
    gc.collect()
    second(gradient(p, 1))
    assert low_bits(second) == 2
    del second
    assert (memory() is not None) == p.is_cpu
    assert low_bits(make_step(SGD([p]), mode=mode, engine=engine)) == 2
    del p
    assert memory() is None


def test_an_edit_of_one_steps_master_reaches_the_other(mode, engine):
    p, first, second = two_steps(mode, engine)
    master = next(first.named_parameters())[1]
    second(gradient(p, 1))
    master.fill_(3)
    second(gradient(p, 1))
    assert master.item() == 3 - LOW_BIT
    p.data.fill_(5)
    first(gradient(p, 1))
    assert master.item() == 5 - LOW_BIT


def test_one_step_is_used_inside_the_others_fp32_weights(mode, engine):
    p, first, second = two_steps(mode, engine)
    with first.fp32_weights():
        with second.fp32_weights():
            p.data -= LOW_BIT
        assert p.item() == 1 - 2 * LOW_BIT
        saved = second.state_dict()
        second(gradient(p, 1))
    assert p.dtype is weight_dtype(mode) and low_bits(first) == low_bits(second) == 3
    second.load_state_dict(saved)
    assert low_bits(first) == 2


@pytest.mark.all_engines
def test_an_update_inside_the_others_fp32_weights_starts_from_data_that_was_assigned(mode, engine):
    p, first, second = two_steps(mode, engine)
    with first.fp32_weights():
        for done in (1, 2, 3):
            p.data = p.data - 10 * LOW_BIT
            second(gradient(p, 1))
            assert p.item() == 1 - (1 + 11 * done) * LOW_BIT
    assert p.dtype is weight_dtype(mode) and low_bits(first) == low_bits(second) == 34


def test_one_steps_average_does_not_reach_the_others_masters(mode, engine):
    ema = EMA(0.5)
    p, first, second = two_steps(mode, engine, hooks=[ema])
    first(gradient(p, 2**-3) * 2**10)
    with ema.applied():
        weights(second), second.state_dict()
        with second.fp32_weights():
            averaged = p.item()
        second(gradient(p, 8))
        assert weights(second)[0].item() == averaged - 8 * LOW_BIT and averaged > 1 - 100 * LOW_BIT
    assert low_bits(first) == low_bits(second) == 129
    with second.fp32_weights(), ema.applied():
        saved = second.state_dict()
    assert saved["masters"]["group0.param0"].item() == 1 - 129 * LOW_BIT


def test_building_a_second_step_keeps_an_edit_of_the_firsts_master(mode, engine):
    p, first, _ = two_steps(mode, engine)
    next(first.named_parameters())[1].fill_(5)
    make_step(SGD([p]), mode=mode, engine=engine)
    first(gradient(p, 0))
    assert p.item() == 5


def test_a_step_that_only_its_hook_keeps_passes_its_masters_on(mode, engine):
    ema = EMA(0.5)
    p = two_steps(mode, engine, hooks=[ema])[0]
    gc.collect()
    assert low_bits(make_step(SGD([p]), mode=mode, engine=engine)) == 1


def test_an_edit_of_one_views_master_leaves_an_edit_of_the_other_view(mode):
    flat = torch.ones(2, 2, dtype=weight_dtype(mode))
    a, b = nn.Parameter(flat[:, 0]), nn.Parameter(flat[:, 1])
    step = make_step(SGD([a, b]), mode=mode)
    next(step.named_parameters())[1].mul_(2)
    b.data.fill_(7)
    step(gradient(a, 0))
    assert flat.tolist() == [[2, 7], [2, 7]]
