"""Compact checkpoints: exact within a storage, and able to move between all."""

import copy
from functools import partial

import pytest
import torch
from torch.optim import SGD, AdamW

from ampstep import AmpStepError, CheckpointError, Compact, OptimizerStep
from ampstep.checkpoint.outline import seal
from tests.compact.support import FORMATS, STEP, Run, name_of, random_values
from tests.support import assert_same, through_a_file

STORAGES = [None, *FORMATS]


def saved(run):
    return through_a_file({"model": run.model.state_dict(), "step": run.step.state_dict()})


def loaded(run, checkpoint, order=("model", "step")):
    for part in order:
        getattr(run, part).load_state_dict(checkpoint[part])
        run.masters()
    return run


each_order = pytest.mark.parametrize("order", [("model", "step"), ("step", "model")], ids="-".join)


@pytest.mark.parametrize("bits", FORMATS, ids=name_of)
@pytest.mark.parametrize("stop", [0, 1, 4, 5])
@each_order
def test_resume_is_exact(bits, stop, order, engine):
    shapes, options = [(130, 130), (5,), ()], {"engine": engine, "accumulation_steps": 2, "max_grad_norm": 1.0}
    run = Run(random_values(shapes), bits, **options)
    run.set_masters(*random_values(shapes))
    resumed = loaded(Run(list(map(torch.zeros, shapes)), bits, **options), saved(run.train(0, stop)), order)
    for each in (run, resumed):
        each.step.flush()
    assert_same(resumed.train(stop, 9).everything(), run.train(stop, 9).everything())


@pytest.mark.parametrize(("bits", "size"), list(zip(FORMATS, (10, 6, 4, 3), strict=True)), ids=str)
def test_the_checkpoint_is_compact_and_says_so(bits, size, tmp_path):
    state = Run(random_values([(256, 512)]), bits).train(0, 1).step.state_dict()
    torch.save(state, tmp_path / "step.pt")
    assert (tmp_path / "step.pt").stat().st_size / 2**17 == pytest.approx(size, abs=0.1)
    assert state["version"] == 3 and state["run"][1]["parameters"][0]["master_bits"] == bits[0]


def with_ties(run):
    """Half of the masters lie halfway between two weights, which the storages round in different ways."""
    masters = run.masters()
    masters[0][::2] = ((masters[0][::2].view(torch.int32) & -(2**16)) | 2**15).view(torch.float32)
    run.set_masters(*masters)
    return run


@pytest.mark.parametrize("source", STORAGES, ids=name_of)
@pytest.mark.parametrize("target", STORAGES, ids=name_of)
@each_order
@pytest.mark.every_case
def test_a_checkpoint_moves_between_storages_and_loses_only_what_does_not_fit(source, target, order):
    run = with_ties(Run(random_values(), source, engine="torch").train(0, 2))
    moved = loaded(Run(random_values(seed=1), target, engine="torch"), saved(run), order)
    (master_bits, state_bits), had = target or (32, 32), source or (32, 32)
    torch.testing.assert_close(moved.masters(), run.masters(), rtol=STEP[master_bits] * (master_bits < had[0]), atol=0)
    for key in ("exp_avg", "exp_avg_sq"):
        loses = state_bits < had[1]
        torch.testing.assert_close(
            moved.moments(key), run.moments(key), rtol=STEP[state_bits] / 2 * loses, atol=1e-5 * loses
        )
    # A weight that is not its master's rounding would now be taken for an edit.
    before, moved.optimizer.param_groups[0]["lr"] = moved.masters(), 0.0
    assert_same(moved.train(2, 3).masters(), before)


@pytest.mark.parametrize("source", [(32, 32), (24, 16)], ids=name_of)
@pytest.mark.parametrize("how", ["load_state_dict", "in_place"])
@pytest.mark.parametrize("looks", [False, True])
def test_halfway_masters_load_over_weights_that_are_close_to_the_saved_ones(source, how, looks, engine):
    """As in fine-tuning, where the step may be loaded while the model still has its pretrained weights."""
    cases = torch.cartesian_prod(torch.tensor([1.0, -1.0]), torch.arange(144.5, 148), torch.arange(143.0, 150))
    masters, pretrained = (cases[:, 0] * cases[:, column] / 128 for column in (1, 2))
    run = Run([pretrained], source, partial(SGD, lr=0.0))
    run.set_masters(masters)
    checkpoint, moved = saved(run), Run([pretrained], None, partial(SGD, lr=0.0), engine=engine)
    moved.step.load_state_dict(checkpoint["step"])
    if looks:
        moved.masters()
    if how == "in_place":
        moved.parameters[0].data.copy_(run.parameters[0].data)
    else:
        moved.model.load_state_dict(checkpoint["model"])
    assert_same(moved.masters(), [masters])
    moved.model.load_state_dict(through_a_file(moved.model.state_dict()))
    assert_same(moved.train(0, 1).masters(), [masters])


@pytest.mark.parametrize("target", [None, (32, 16), (16, 16)], ids=str)
@each_order
def test_an_edit_just_before_the_save_is_in_the_checkpoint(target, order):
    run = Run([[0.0, 0.0]], None)
    run.set_masters(torch.full((2,), 1 + 2**-10))
    run.parameters[0].data[0] = 4.0
    moved = loaded(Run([[0.0, 0.0]], target), saved(run), order)
    assert moved.parameters[0].tolist() == [4.0, 1.0]
    assert moved.masters()[0].tolist() == [4.0, 1.0 if target == (16, 16) else 1 + 2**-10]


@pytest.mark.parametrize("updates_first", [False, True])
@each_order
def test_an_edit_after_a_move_to_whole_masters_is_an_ordinary_one(updates_first, order, engine):
    run = Run([[0.0, 0.0]], (24, 32), partial(SGD, lr=0.0))
    run.set_masters(torch.full((2,), 1 + 2**-10))
    moved = loaded(Run([[0.0, 0.0]], None, partial(SGD, lr=0.0), engine=engine), saved(run), order)
    moved.train(0, int(updates_first))
    moved.parameters[0].data[0] = 4.0
    assert moved.train(1, 2).parameters[0].tolist() == [4.0, 1.0]
    assert moved.masters()[0].tolist() == [4.0, 1 + 2**-10]


@pytest.mark.parametrize("mode", ["fp32", "fp16-master"])
@each_order
def test_it_moves_between_precisions(mode, order):
    compact = Run(random_values(), (32, 8)).train(0, 2)
    other = loaded(Run(random_values(seed=1), None, mode=mode), saved(compact), order)
    assert_same(other.everything()[1:], compact.everything()[1:])
    if mode != "fp32":  # Whose low bits are in the model's state.
        back = loaded(Run(random_values(seed=1), (32, 8)), saved(other), order)
        assert_same(back.everything()[1:], compact.everything()[1:])


@pytest.mark.parametrize("transposed", ["saved", "loaded", "both"])
def test_8_bit_state_moves_between_layouts(transposed):
    run, other = (Run(random_values(seed=seed), (24, 8)) for seed in (0, 1))
    for each in {"saved": [run], "loaded": [other], "both": [run, other]}[transposed]:
        each.parameters[0].data = each.parameters[0].data.t().contiguous().t()
    assert_same(loaded(other, saved(run.train(0, 2))).everything(), run.everything())


@pytest.mark.parametrize("bits", FORMATS, ids=name_of)
def test_a_run_arrives_from_a_plain_optimizer_and_leaves_to_one(bits, engine):
    weights = [each.requires_grad_() for each in random_values()]
    plain = AdamW(weights, lr=0.01)
    for weight in weights:
        weight.grad = torch.rand_like(weight) + 0.1
    plain.step()
    run = Run(weights, bits, engine=engine)
    run.optimizer.load_state_dict(plain.state_dict())
    for key in ("exp_avg", "exp_avg_sq"):
        expected = [state[key] for state in plain.state.values()]
        torch.testing.assert_close(run.moments(key), expected, rtol=STEP[bits[1]] / 2, atol=0)
    plain.load_state_dict(through_a_file(run.train(0, 2).optimizer.state_dict()))
    assert_same([state["exp_avg_sq"] for state in plain.state.values()], run.moments("exp_avg_sq"))
    plain.step()
    assert plain.state[weights[0]]["step"] == 4 and plain.param_groups[0]["lr"] == 0.01


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("source", FORMATS, ids=name_of)
@pytest.mark.parametrize("target", STORAGES, ids=name_of)
def test_a_moment_that_was_put_there_in_any_dtype_is_saved_and_loads(dtype, source, target):
    run = Run(random_values(), source).train(0, 1)
    values = [torch.full(p.shape, 0.375) for p in run.parameters]  # Every format holds it.
    for p, each in zip(run.parameters, values, strict=True):
        run.optimizer.state[p]["exp_avg"] = each.to(dtype)
    resumed = loaded(Run(random_values(seed=1), target), saved(run))
    assert_same(resumed.moments("exp_avg"), values)
    assert resumed.train(1, 2).step.updates == 2


@pytest.mark.parametrize("bits", [(32, 16), (24, 8)], ids=name_of)
def test_a_moment_of_another_shape_is_saved_as_it_is(bits):
    run, odd = Run(random_values(), bits).train(0, 1), torch.ones(3, dtype=torch.bfloat16)
    run.optimizer.state[run.parameters[0]]["exp_avg"] = odd
    resumed = loaded(Run(random_values(seed=1), bits), saved(run))
    assert_same(resumed.optimizer.state[resumed.parameters[0]]["exp_avg"].float(), odd.float())


@pytest.mark.parametrize("name", ["exp_avg_codes", "exp_avg_scales"])
def test_codes_that_would_not_load_are_refused_when_saving(name):
    run = Run(random_values(), (24, 8)).train(0, 1)
    state = run.optimizer.state[run.parameters[0]]
    state[name] = state[name][1:]
    with pytest.raises(AmpStepError, match="8-bit exp_avg for 0 no longer fits"):
        run.step.state_dict()


def _resealed(container, key, change):
    change(value := container[key][1])
    container[key] = seal(value, key, None)


def _rest(change):
    return lambda state: _resealed(state["optimizer_state"]["0"], "rest", change)


def _run(**fields):
    return lambda state: _resealed(state, "run", lambda run: run.update(fields))


DAMAGE = {
    "low bits missing": lambda state: state["masters"].pop("0"),
    "low bits cut": lambda state: state["masters"].update({"0": state["masters"]["0"][1:]}),
    "low bits unsigned": lambda state: state["masters"].update({"0": state["masters"]["0"].byte()}),
    "unknown bits": lambda state: _resealed(state, "run", lambda run: run["parameters"][0].update(master_bits=20)),
    "salt missing": lambda state: state["run"][1].pop("salt"),
    "salt negative": _run(salt=-1),
    "salt too large": _run(salt=2**32),
    "salt float": _run(salt=1.0),
    "previous salt none": _run(previous_salt=None),
    "previous salt missing": lambda state: _resealed(state, "run", lambda run: run.pop("previous_salt")),
    "codes unsigned": lambda state: state["optimizer_state"]["0"]["tensors"].update(exp_avg=torch.ones(20, 13).byte()),
    "scales missing": _rest(lambda rest: rest.pop("scales")),
    "scales none": _rest(lambda rest: rest["scales"].update(exp_avg=None)),
    "scales cut": _rest(lambda rest: rest["scales"].update(exp_avg=rest["scales"]["exp_avg"][1:])),
    "scales float": _rest(lambda rest: rest["scales"].update(exp_avg=rest["scales"]["exp_avg"].float())),
    "scales of nothing": _rest(lambda rest: rest["scales"].update(other=None)),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("bits", [None, (24, 8)], ids=name_of)
@pytest.mark.every_case
def test_damage_is_refused_and_changes_nothing(damage, bits):
    state = Run(random_values(), (24, 8), engine="torch").train(0, 1).step.state_dict()
    DAMAGE[damage](state)
    run = Run(random_values(seed=1), bits, engine="torch").train(0, 1)
    before = run.everything(), run.step.state_dict()
    with pytest.raises(CheckpointError, match="damaged|and was saved as"):
        run.step.load_state_dict(state)
    assert_same((run.everything(), run.step.state_dict()), before)


@pytest.mark.parametrize("loads_model", [False, True])
def test_edits_and_saves_inside_fp32_weights_before_the_first_update_after_a_load(loads_model):
    run = Run(random_values(), (32, 16)).train(0, 2)
    checkpoint, expected = saved(run), run.masters()
    run.step.load_state_dict(checkpoint["step"])
    with run.step.fp32_weights():
        if loads_model:
            run.model.load_state_dict(checkpoint["model"])
        expected[0] = run.parameters[0].data.fill_(1 + 2.0**-20 * loads_model).clone()
        inside = run.step.state_dict()
    assert_same(run.masters(), expected)
    resumed = loaded(Run(random_values(seed=1), (32, 16)), {"model": run.model.state_dict(), "step": inside})
    assert_same(resumed.masters(), expected)


def test_the_state_of_a_copied_optimizer_loads():
    run, other = (Run(random_values(), (24, 8)).train(0, stop) for stop in (2, 1))
    other.optimizer.load_state_dict(copy.deepcopy(run.optimizer).state_dict())
    assert_same(other.everything()[2], run.everything()[2])


def test_an_optimizer_on_lazy_modules_is_loaded_before_the_model():
    def build():
        model = torch.nn.LazyLinear(3, dtype=torch.bfloat16)
        optimizer = AdamW(model.parameters())
        return model, optimizer, OptimizerStep(optimizer, model, storage=Compact(16, 8))

    (model, optimizer, step), resumed = build(), build()
    x = torch.ones(2, 4, dtype=torch.bfloat16)
    step(model(x).float().sum())
    resumed[1].load_state_dict(through_a_file(optimizer.state_dict()))
    resumed[0].load_state_dict(model.state_dict())
    found, expected = (each.state_dict()["state"] for each in (resumed[1], optimizer))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)
    assert resumed[2](resumed[0](x).float().sum()).updated
    assert resumed[1].state[resumed[0].weight]["exp_avg_codes"].dtype is torch.int8
