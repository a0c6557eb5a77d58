"""A weight's low bits last as long as it does: through a cast, any number of steps, loads and copies."""

import copy
import gc
import io
import pickle
import pickletools
import weakref
import zipfile

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

from ampstep import EMA, AssertTrained, History, OptimizerStep, RestoreBuffers, cast_model, fp32_state_dict
from tests.support import assert_same, gradient, parameter, through_a_file

RATE = 2e-4
each_storage = pytest.mark.parametrize("storage", [None, "32/16", "24/8"])


def line(*values):
    return nn.ParameterList(parameter([value] * 4) for value in values or (1.0,))


def train(model, updates=5, storage=None, only=None):
    """Each update takes RATE from the weights, which is too little to show in bf16."""
    trained = list(model) if only is None else [model[only]]
    step = OptimizerStep(SGD(trained, lr=RATE), model, storage=storage)
    for _ in range(updates):
        step(sum(gradient(each, 1) for each in trained))
    return step


def exported(model):
    return [each.mean().item() for each in cast_model(model, torch.float32)]


def near(*values, storage=None):
    return pytest.approx(list(values), abs=5e-5 if storage == "24/8" else 2e-6)


@each_storage
@pytest.mark.parametrize("has_model", [True, False])
def test_eight_steps_in_turn(storage, has_model):
    model = line().bfloat16()
    for _ in range(8):
        step = OptimizerStep(SGD(model, lr=RATE), model if has_model else None, storage=storage)
        for _ in range(5):
            step(gradient(model[0], 1))
        del step
    assert exported(model) == near(0.992, storage=storage)


@each_storage
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_masters_start_from_what_the_cast_has_rounded_away(storage, dtype):
    model = cast_model(line(1.003), dtype)
    before = model[0].clone()
    with OptimizerStep(SGD(model), model, storage=storage).fp32_weights():
        assert [model[0].mean().item()] == near(1.003, storage=storage)
    assert_same(model[0].detach(), before.detach())


def test_a_cast_can_leave_the_low_bits_out():
    assert exported(cast_model(line(1.003), torch.bfloat16, keep_low_bits=False)) == [1.0]
    model = line().bfloat16()
    train(model)
    assert exported(cast_model(model, torch.bfloat16, keep_low_bits=False)) == [1.0]
    with pytest.raises(TypeError, match="keep_low_bits must be True or False"):
        cast_model(model, torch.bfloat16, keep_low_bits="no")


def test_a_chain_of_casts_loses_no_bit():
    model = nn.Linear(300, 300)
    model.weight.data[0, :3] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1e-12])  # Two ties, and 0 in fp16.
    before = copy.deepcopy(model.state_dict())
    for dtype in (torch.bfloat16, torch.float16, torch.bfloat16, torch.float32):
        assert_same(cast_model(model, dtype).weight.detach(), before["weight"].to(dtype))


@each_storage
@pytest.mark.parametrize("keeps_step", [True, False])
def test_a_cast_to_fp32_is_the_export(storage, keeps_step):
    model = line().bfloat16()
    step = train(model, storage=storage) if keeps_step else train(model, storage=storage) and None
    assert exported(model) == near(0.999, storage=storage)
    if step is not None:
        step(gradient(cast_model(model, torch.bfloat16)[0], 1))
        assert exported(model) == near(0.9988, storage=storage)


@each_storage
@pytest.mark.parametrize("moment", ["before the step", "after the step"])
def test_weights_that_are_written_in_place_after_a_cast_get_none_of_its_bits(storage, moment):
    model = cast_model(line(1.003), torch.bfloat16)
    step = OptimizerStep(SGD(model, lr=0), model, storage=storage) if moment == "after the step" else None
    model[0].data.fill_(1.5)
    (step or OptimizerStep(SGD(model, lr=0), model, storage=storage))(gradient(model[0], 1))
    assert exported(model) == [1.5]


@each_storage
@pytest.mark.parametrize("keeps_step", [True, False])
def test_a_load_of_other_values_replaces_the_whole_master(storage, keeps_step):
    model = line(1, 1, 1).bfloat16()
    steps = [train(model, storage=storage)] * keeps_step
    one_edited = torch.tensor([1.0, 1, 1, 5], dtype=torch.bfloat16)
    model.load_state_dict({"0": one_edited, "1": model[1].detach().clone(), "2": torch.full((4,), 1.003)})
    steps.append(train(model, 1, storage))
    assert exported(model) == near(2 - RATE, 0.999 - RATE, 1.003 - RATE, storage=storage)


@each_storage
@pytest.mark.parametrize("average", [torch.tensor(1.001), torch.tensor(2.003), torch.tensor(2.0).bfloat16()], ids=str)
def test_an_average_that_is_loaded_for_a_validation_pass_costs_no_bit(storage, average):
    model = line().bfloat16()
    step, own = train(model, storage=storage), copy.deepcopy(model.state_dict())
    model.load_state_dict({"0": average.expand(4)})
    model.load_state_dict(own)
    step(gradient(model[0], 1))
    assert exported(model) == near(0.9988, storage=storage)


@pytest.mark.parametrize("old", [None, "32/16", "24/8"])
@pytest.mark.parametrize("new", [None, "24/8", "16/16"])
def test_the_bits_are_the_same_whenever_python_collects_the_old_step(old, new):
    def run(moment):
        torch.manual_seed(0)
        model = nn.ParameterList([parameter(torch.randn(500), "bf16-master")])
        step = train(model, storage=old)
        step.itself = step
        del step
        model[0].data[:9] = 3
        if moment == "before":
            gc.collect()
        step = train(model, 2, new)
        if moment == "during":
            gc.collect()
        step(gradient(model[0], 1))
        return cast_model(model, torch.float32)[0].detach()

    gc.disable()
    try:
        first, *others = map(run, ("before", "during", "never"))
    finally:
        gc.enable()
    assert_same(others, [first, first])


@each_storage
@pytest.mark.parametrize("is_in_optimizer", [True, False])
@pytest.mark.parametrize("order", [("model", "step"), ("step", "model")], ids=str)
def test_a_frozen_weights_bits_are_in_the_next_phases_checkpoint(storage, is_in_optimizer, order):
    def second_phase(model):
        model[0].requires_grad_(False)
        return {"model": model, "step": OptimizerStep(SGD(model if is_in_optimizer else [model[1]]), model)}

    model = line(1, 1).bfloat16()
    train(model, storage=storage)
    saved = through_a_file({name: each.state_dict() for name, each in second_phase(model).items()})
    assert saved["step"]["version"] == 4
    assert [fp32_state_dict(saved["model"], saved["step"])["0"].mean().item()] == near(0.999, storage=storage)
    resumed = second_phase(line(7.001, 7.001).bfloat16())
    for name in order:
        resumed[name].load_state_dict(saved[name])
    with resumed["step"].fp32_weights():
        assert [resumed["model"][0].mean().item()] == near(0.999, storage=storage)
    train(resumed["model"].requires_grad_(True), storage=storage)
    assert exported(resumed["model"]) == near(0.998, 0.998, storage=storage)


def test_an_adapters_checkpoint_does_not_hold_the_cast_base_model():
    model = cast_model(line(1.003, 1.003), torch.bfloat16)
    model[0].requires_grad_(False)
    state = train(model, only=1).state_dict()
    assert state["version"] == 3 and "frozen" not in state["run"][1]
    assert exported(model) == near(1.003, 1.002)


def test_a_deleted_model_is_freed_at_once_with_its_low_bits():
    model = cast_model(nn.Linear(3, 3), torch.bfloat16)
    OptimizerStep(AdamW(model.parameters()), model)(gradient(model.weight, 1))
    gc.collect()  # torch's first optimizer leaves garbage that holds frames.
    gc.disable()
    try:
        memory = weakref.ref(model.weight.untyped_storage())
        del model
        assert memory() is None
    finally:
        gc.enable()


@pytest.mark.cuda_only
@each_storage
def test_dropping_a_step_frees_the_device(storage):
    def allocated():
        gc.collect()
        return torch.cuda.memory_allocated()

    model = nn.ParameterList([parameter(torch.ones(2**16), "bf16-master")])
    train(copy.deepcopy(model), storage=storage)
    before = allocated()
    step = train(model, storage=storage)
    assert allocated() >= before + 2**16
    del step
    assert allocated() == before
    assert exported(model) == near(0.999, storage=storage)


def modules_named_by(value):
    file = io.BytesIO()
    torch.save(value, file)
    with zipfile.ZipFile(file) as files:
        data = files.read(next(name for name in files.namelist() if name.endswith("data.pkl")))
    names = (argument.split()[0] for opcode, argument, _ in pickletools.genops(data) if opcode.name == "GLOBAL")
    return {name.removeprefix("ampstep.") for name in names if name.startswith("ampstep")}


@each_storage
def test_a_pickled_model_has_its_low_bits_and_needs_no_ampstep(storage):
    model = line().bfloat16()
    step = train(model, storage=storage)
    assert modules_named_by(model) == set() and step.updates == 5
    assert through_a_file(dict(model.named_parameters()))["0"].tolist() == [1.0] * 4
    assert exported(pickle.loads(pickle.dumps(model))) == near(0.999, storage=storage)


def test_a_pickled_step_names_nothing_of_its_inside():
    model = line().bfloat16()
    model.register_buffer("statistic", torch.zeros(1))
    hooks = [EMA(0.5), History(), AssertTrained(), RestoreBuffers()]
    step = OptimizerStep(AdamW(model), model, hooks=hooks, storage="24/8/8", accumulation_steps=2, max_grad_norm=1.0)
    for _ in range(3):
        step(gradient(model[0], 1))
    of_hooks = {f"hooks.{name}" for name in ("attached", "ema", "history", "assert_trained", "restore_buffers")}
    assert modules_named_by(step) == {"step", "compat.weak_hook", *of_hooks}


def test_plain_pickle_takes_an_open_8_bit_window():
    weight = parameter(torch.zeros(2**14), "bf16-master")
    step = OptimizerStep(SGD([weight], lr=1), storage="24/8/8", accumulation_steps=2)
    step(gradient(weight, 1))
    twin, copied = pickle.loads(pickle.dumps((weight, step)))
    assert copied(gradient(twin, 3)).updated and step(gradient(weight, 3)).updated
    assert_same(twin.detach(), weight.detach())
    assert weight.float().mean().item() == pytest.approx(-2, rel=2e-3)


def test_an_ema_that_is_saved_before_the_model_that_holds_its_step():
    model, ema = line(), EMA(0.5)
    model.step = OptimizerStep(SGD(model.parameters(), lr=1), model, hooks=[ema])
    for _ in range(2):
        model.step(gradient(model[0], 1))
    saved = through_a_file({"ema": ema, "model": model}, weights_only=False)
    saved["model"].step(gradient(saved["model"][0], 1))
    with saved["ema"].applied():
        assert saved["model"][0].tolist() == [-1.25] * 4


def test_a_frozen_weights_master_outlasts_another_steps_reload_before_the_model_is_loaded():
    model = nn.ParameterList([parameter([1.0], "bf16-master"), parameter([1.0], "bf16-master")])
    step = OptimizerStep(torch.optim.SGD(model.parameters(), lr=2**-12), model)
    step(gradient(model[0], 1))
    new = nn.ParameterList([parameter([5.0], "bf16-master"), parameter([5.0], "bf16-master")])
    new[0].requires_grad_(False)
    resumed, second = (OptimizerStep(torch.optim.SGD(new.parameters(), lr=2**-12), new) for _ in range(2))
    resumed.load_state_dict(step.state_dict())
    second.load_state_dict(second.state_dict())
    new.load_state_dict(model.state_dict())
    assert next(resumed.named_parameters())[1].item() == 1 - 2**-12
