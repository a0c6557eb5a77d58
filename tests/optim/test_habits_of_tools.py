"""What training tools do to an optimizer besides calling `step()`."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR

import ampstep
from ampstep import OptimizerStep
from tests.optim.support import Loop, assert_follows, plain, values
from tests.support import assert_same, gradient, through_a_file

each_storage = pytest.mark.parametrize("storage", [None, "24/8"])


@each_storage
@pytest.mark.parametrize("kind", ["AdamW", "Adagrad"])
@pytest.mark.parametrize("looks_first", [False, True])
def test_the_model_is_cast_and_moved_after_the_optimizer_is_built(kind, storage, looks_first, device):
    with torch.device(device if kind == "Adagrad" else "cpu"):  # torch's Adagrad cannot be moved either.
        loop = Loop(kind, torch.float32, storage=storage)
    if looks_first:  # Accelerate's wrapper does this.
        loop.optimizer.load_state_dict(loop.optimizer.state_dict())
    loop.model.to(device, torch.bfloat16)
    assert_same(loop.train(0, 1).masters(), Loop(kind, storage=storage).train(0, 1).masters())


@each_storage
def test_the_state_is_moved_to_the_host_and_back(storage, device):
    loop = Loop(storage=storage)
    for index in range(3):
        for target in ("cpu", device):
            for state in loop.optimizer.state.values():
                state.update({key: value.to(target, copy=True) for key, value in state.items()})
        loop.train(index)
    assert_same(loop.masters(), Loop(storage=storage).train(0, 1, 2).masters())


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda loop: pickle.loads(pickle.dumps(loop)),
    "torch.save": lambda loop: through_a_file(loop, weights_only=False),
}


@each_storage
@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("updates", [0, 2])
def test_a_copy_goes_on_alike_and_on_its_own(how, storage, is_wrapped, updates):
    loop = Loop(module=torch.optim) if is_wrapped else Loop(storage=storage, max_grad_norm=1.0)
    if is_wrapped:
        loop.optimizer = ampstep.optim.wrap(loop.optimizer, storage=storage, max_grad_norm=1.0)
    twin = COPIES[how](loop.train(*range(updates)))
    expected = Loop(storage=storage, max_grad_norm=1.0).train(*range(updates), 5, 6).masters()
    assert_same([twin.train(5, 6).masters(), loop.train(5, 6).masters()], [expected, expected])


@pytest.mark.parametrize("kind", ["AdamW", "Adam", "SGD", "RMSprop", "Adagrad", "Adafactor", "Muon"])
def test_it_is_rebuilt_from_its_defaults(kind):
    loop = Loop(kind, storage="24/8", max_grad_norm=1.0)
    loop.optimizer = type(loop.optimizer)(loop.model.parameters(), **loop.optimizer.defaults)
    assert_same(loop.train(0).masters(), Loop(kind, storage="24/8", max_grad_norm=1.0).train(0).masters())


def test_a_group_is_added():
    loops = Loop(storage="32/32"), plain()
    for loop in loops:
        loop.optimizer = type(loop.optimizer)([loop.model[0]], **({"storage": "32/32"} if loop is loops[0] else {}))
        loop.train(0).model.zero_grad()
        loop.optimizer.add_param_group({"params": list(loop.model)[1:], "lr": 1e-4})
        loop.train(1)
    assert_follows(*loops)
    assert loops[0].optimizer.param_groups[1].keys() == loops[1].optimizer.param_groups[1].keys()


def test_hooks_and_a_wrapper_of_step_run_once_and_no_scheduler_complains(recwarn):
    loop, calls = Loop(), []
    optimizer = loop.optimizer
    scheduler = ExponentialLR(optimizer, 0.5)
    for event in ("step_pre", "step_post", "state_dict_pre", "state_dict_post", "load_state_dict_post"):
        getattr(optimizer, f"register_{event}_hook")(lambda *_, event=event: calls.append(event))
    step = optimizer.step
    optimizer.step = functools.wraps(step)(lambda: (calls.append("wrapper"), step()))
    loop.train(0).load(loop.saved())
    scheduler.step()
    assert calls == ["wrapper", "step_pre", "step_post", "state_dict_pre", "state_dict_post", "load_state_dict_post"]
    assert not [each for each in recwarn if "lr_scheduler" in str(each.message)]


def test_an_update_under_inference_mode_or_autocast(device):
    loop = Loop("Adafactor")
    for index, block in enumerate((torch.inference_mode(), torch.autocast(device, torch.bfloat16), torch.no_grad())):
        loop.optimizer.zero_grad()
        loop.backward(index)
        with block:
            loop.optimizer.step()
    assert_follows(loop, plain("Adafactor").train(0, 1, 2))


@each_storage
def test_the_low_bits_outlast_the_optimizer_and_its_state_does_not(storage):
    loop = Loop(storage=storage).train(0)
    expected, moment = loop.masters(), weakref.ref(list(loop.optimizer.state[loop.model[0]].values())[-1])
    gc.disable()
    try:
        del loop.optimizer
        assert moment() is None
    finally:
        gc.enable()
    assert_same([p.detach() for p in ampstep.cast_model(loop.model, torch.float32)], expected)


def test_the_masters_start_from_what_a_cast_rounded_away():
    model = torch.nn.Linear(3, 3)
    expected = model.weight.detach().clone()
    with ampstep.optim.SGD(ampstep.cast_model(model, torch.bfloat16).parameters()).fp32_weights():
        assert_same(model.weight.detach(), expected)


def test_a_step_takes_it_with_its_options_and_gives_it_back():
    loop, calls = Loop("SGD", lr=0.1, momentum=0.5, storage="32/32", max_grad_norm=1.0).train(0), []
    loop.optimizer.register_step_post_hook(lambda *_: calls.append(1))
    loop.optimizer.zero_grad()
    step = OptimizerStep(loop.optimizer, loop.model)
    assert step(sum(gradient(p, values(p.shape, 110 + place)) for place, p in enumerate(loop.model))).clipped
    assert "Compact(master_bits=32, state_bits=32)" in str(step)
    assert_follows(loop.train(2), plain("SGD", lr=0.1, momentum=0.5).train(0, 1, 2, clip=1.0), 1e-6)
    assert len(calls) == 2


def test_adagrads_first_sum_is_exact_unless_it_was_edited():
    weight = torch.nn.Parameter(torch.zeros(2, dtype=torch.bfloat16))
    optimizer = ampstep.optim.Adagrad([weight], initial_accumulator_value=0.1)
    optimizer.state[weight]["sum"][1] = 0.5
    weight.grad = torch.zeros_like(weight)
    optimizer.step()
    assert_same(optimizer.state[weight]["sum"], torch.tensor([0.1, 0.5]))
