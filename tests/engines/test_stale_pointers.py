"""Whatever the user replaces between updates, an engine works on the new tensors and leaves the old ones alone."""

import copy
from functools import partial

import pytest
import torch
from torch.optim import SGD, AdamW

from tests.engines.twin import Twin, random_parameters
from tests.support import assert_same

pytestmark = pytest.mark.all_engines

OPTIMIZERS = {
    "adamw": partial(AdamW, lr=0.1, eps=1e-2, weight_decay=0.3),
    "sgd": partial(SGD, lr=0.1, momentum=0.8, dampening=0.4),
}


def replace_data(p, optimizer):
    p.data = torch.full_like(p, 0.75)


def move_data(p, optimizer):
    p.data = p.data.clone()


def edit_data(p, optimizer):
    p.data[0] = 0.75


def change_memory_format(p, optimizer):
    p.data = p.data.t().contiguous().t()


def replace_state(p, optimizer):
    optimizer.state[p] = {key: 2 * value for key, value in optimizer.state[p].items()}


def replace_state_data(p, optimizer):
    for value in optimizer.state[p].values():
        value.data = 2 * value


def replace_state_transposed(p, optimizer):
    optimizer.state[p] = {key: value.t() for key, value in optimizer.state[p].items()}


def transpose_state_in_place(p, optimizer):
    for value in optimizer.state[p].values():
        value.t_()


def edit_state(p, optimizer):
    for value in optimizer.state[p].values():
        value.mul_(2)


def delete_state(p, optimizer):
    del optimizer.state[p]


def clear_state(p, optimizer):
    optimizer.state.clear()


def load_state(p, optimizer):
    state = copy.deepcopy(optimizer.state_dict())
    for value in filter(torch.is_tensor, state["state"][0].values()):
        value.mul_(2)
    state["param_groups"][0]["lr"] = 0.05
    optimizer.load_state_dict(state)


CHANGES = [
    replace_data,
    move_data,
    edit_data,
    change_memory_format,
    replace_state,
    replace_state_data,
    replace_state_transposed,
    transpose_state_in_place,
    edit_state,
    delete_state,
    clear_state,
    load_state,
]


def started(mode, engine, optimizer):
    twin = Twin(random_parameters(mode, [(4, 4), (3,)]), OPTIMIZERS[optimizer], mode, engine)
    twin.update()
    return twin


def tensors_of(twin):
    p = twin.parameters[0]
    return [tensor.detach() for tensor in (p, *twin.optimizer.state.get(p, {}).values())]


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
@pytest.mark.parametrize(("mode", "optimizer"), [("fp32", "adamw"), ("fp32", "sgd"), ("bf16-master", "adamw")])
def test_a_change_between_updates(mode, optimizer, engine, change):
    twin = started(mode, engine, optimizer)
    old = tensors_of(twin)
    change(twin.parameters[0], twin.optimizer)
    change(twin.doubles[0], twin.reference)
    in_use = {tensor.data_ptr() for tensor in tensors_of(twin)}
    abandoned = [tensor for tensor in old if tensor.data_ptr() not in in_use]
    before = copy.deepcopy(abandoned)
    twin.update()
    twin.update()
    assert_same(abandoned, before)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_data_transposed_at_the_same_address(engine, optimizer):
    twin = started("fp32", engine, optimizer)
    for p in (twin.parameters[0], twin.doubles[0]):
        p.data = p.data.t()
    twin.update()
    twin.update()


@pytest.mark.parametrize("mode", ["fp32", "bf16-master"])
def test_a_parameter_of_a_new_size(mode, engine):
    twin = started(mode, engine, "adamw")
    for p, optimizer in ((twin.parameters[0], twin.optimizer), (twin.doubles[0], twin.reference)):
        p.data = p.new_ones(6, 4)
        del optimizer.state[p]
    twin.update()
    twin.update(shares=(1, 3))


@pytest.mark.parametrize("mode", ["fp32", "bf16-master"])
def test_a_group_added_mid_run(mode, engine):
    twin = started(mode, engine, "adamw")
    twin.parameters += random_parameters(mode, [(5,)])
    twin.doubles.append(torch.nn.Parameter(twin.parameters[-1].detach().double()))
    twin.optimizer.add_param_group({"params": twin.parameters[-1:], "lr": 0.3})
    twin.reference.add_param_group({"params": twin.doubles[-1:], "lr": 0.3})
    twin.update()
    twin.update()
