"""The check before each fused update notices any change of a tensor's class, address, dtype or layout."""

import gc
import random
import weakref

import pytest
import torch
from torch import nn

import ampstep
from ampstep.tensors import layout

pytest.importorskip("numba")
pytestmark = pytest.mark.cpu_only


class Subclass(torch.Tensor):
    pass


def assign(make):
    return lambda tensor: setattr(tensor, "data", make(tensor.data))


def free_and_allocate(tensor):
    """As FSDP does. The first memory is kept from coming back."""
    storage, size = tensor.untyped_storage(), tensor.untyped_storage().nbytes()
    address, taken = storage.data_ptr(), []
    while storage.data_ptr() == address:
        storage.resize_(0)
        taken.append(torch.empty(size, dtype=torch.uint8))
        storage.resize_(size)


CHANGES = {
    "moved": assign(torch.clone),
    "another dtype of that width": assign(lambda data: data.view(torch.bfloat16)),
    "transposed": lambda tensor: tensor.transpose_(0, -1),
    "transposed through data": assign(lambda data: data.transpose(0, -1)),
    "shorter": assign(lambda data: data[:1]),
    "another dimension": lambda tensor: tensor.unsqueeze_(0),
    "offset": lambda tensor: tensor.as_strided_(tensor.shape, tensor.stride(), 1),
    "set to other memory": lambda tensor: tensor.set_(tensor.clone()),
    "grown": lambda tensor: tensor.resize_(1000),
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
    "freed and allocated": free_and_allocate,
    "shared with other processes": torch.Tensor.share_memory_,
    "negated lazily": lambda tensor: torch._C._set_neg(tensor, True),
    "swapped": lambda tensor: torch.utils.swap_tensors(tensor, tensor.clone()),
    "swapped with a sparse one": lambda tensor: torch.utils.swap_tensors(tensor, torch.ones(2).to_sparse()),
    "swapped with a meta one": lambda tensor: torch.utils.swap_tensors(tensor, tensor.to("meta")),
    "another class": lambda tensor: setattr(tensor, "__class__", Subclass),
}


def check_of(tensors):
    """As `Plan.is_current` makes it."""
    guard, addresses = layout.LayoutGuard(tensors), layout.pointers(tensors)
    return lambda others: guard.holds_for(others) and layout.pointers(others) == addresses


def cube(dimensions):
    return torch.zeros(40, dtype=torch.float16).resize_((2,) * dimensions)


@pytest.mark.every_case
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_at_any_place_in_the_list(change):
    for dimensions in (2, 5):
        for place in range(3):
            tensors = [cube(dimensions) for _ in range(3)]
            holds_for = check_of(tensors)
            assert holds_for(tensors)
            CHANGES[change](tensors[place])
            assert not holds_for(tensors)


def test_it_never_holds_where_the_tensors_answer_otherwise():
    def answers(tensor):
        return type(tensor), tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    draw, outcomes = random.Random(0), set()
    for _ in range(300):
        tensor = cube(draw.randint(1, 5))
        holds_for, before = check_of([tensor]), answers(tensor)
        for _ in range(draw.randint(1, 2)):  # The second may undo the first.
            one, other = draw.randrange(tensor.ndim), draw.randrange(tensor.ndim)
            other_dtype = torch.float16 if tensor.dtype is torch.bfloat16 else torch.bfloat16
            tensor.data = draw.choice([tensor.transpose(one, other), tensor.view(other_dtype), tensor.clone()])
        outcomes.add((holds_for([tensor]), answers(tensor) == before))
    assert {(True, True), (False, False)} <= outcomes and (True, False) not in outcomes


@pytest.mark.parametrize("other", [None, 3, "text", (), object()], ids=lambda other: type(other).__name__)
def test_what_is_no_tensor_is_not_read_as_one(other):
    tensors = [cube(1), cube(1)]
    holds_for = check_of(tensors)
    assert not holds_for([tensors[0], other])
    assert not holds_for(tensors[:1]) and not holds_for(tensors[::-1])


def test_it_keeps_nothing_alive_and_outlives_its_tensors():
    tensor = torch.zeros(2**20)
    holds_for, reference = check_of([tensor]), weakref.ref(tensor)
    del tensor
    gc.collect()
    assert reference() is None and not holds_for([torch.zeros(3)])


def trained(shape, disturb):
    """By momentum alone after the first update, so that the result shows which of its elements is which."""
    p = nn.Parameter(torch.zeros(shape))
    optimizer = torch.optim.SGD([p], lr=1.0, momentum=0.5)
    step, slope = ampstep.OptimizerStep(optimizer, engine="numba"), torch.arange(float(p.numel())).view(shape)
    step((p * slope).sum())
    step(0 * p.sum())
    disturb(optimizer.state[p]["momentum_buffer"])
    step(0 * p.sum())
    return p.detach(), slope


def test_state_that_is_transposed_in_place_is_followed():
    found, slope = trained((2,) * 6, lambda momentum: momentum.transpose_(4, 5))
    assert torch.equal(found, -1.5 * slope - 0.25 * slope.transpose(4, 5))
