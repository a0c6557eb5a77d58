import copy

import pytest
import torch
from torch.optim import SGD, AdamW

from ampstep import AmpStepError, Hook
from tests.support import (
    MASTER_MODES,
    assert_same,
    gradient,
    make_step,
    mlp,
    mlp_loss,
    parameter,
    weights,
    without_masters,
)

pytestmark = pytest.mark.parametrize("mode", MASTER_MODES)

LOW_BIT = 2.0**-14


def with_low_bits(mode, engine, **options):
    """Two weights that show 1, whose masters are a little below."""
    p = parameter([1.0, 1.0], mode)
    model = torch.nn.ParameterList([p])
    step = make_step(SGD([p], lr=LOW_BIT), model, mode=mode, engine=engine, **options)
    step(gradient(p, 1))
    assert p.tolist() == [1, 1]
    return p, model, step


EDITS = {
    "in place": lambda p, model: p.detach()[0].fill_(3),
    "through .data": lambda p, model: p.data[0].fill_(3),
    "new .data": lambda p, model: setattr(p, "data", torch.tensor([3, 1], dtype=p.dtype)),
    "load_state_dict": lambda p, model: model.load_state_dict({"0": torch.tensor([3.0, 1.0])}),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("looks_first", [False, True])
def test_an_edit_reaches_the_master_and_other_elements_keep_their_low_bits(mode, engine, edit, looks_first):
    p, model, step = with_low_bits(mode, engine)
    EDITS[edit](p, model)
    kept = 0 if edit == "load_state_dict" else LOW_BIT  # Loading other values replaces the whole master.
    if looks_first:
        assert weights(step)[0].tolist() == [3, 1 - kept]
    step(gradient(p, 1))
    assert weights(step)[0].tolist() == [3 - LOW_BIT, 1 - kept - LOW_BIT]


@pytest.mark.parametrize("method", ["before_update", "after_update"])
def test_a_hooks_edit_of_a_master_reaches_the_model(mode, engine, method):
    def halve(self, step, *_):
        with torch.no_grad():
            for _, tensor in step.named_parameters():
                tensor.mul_(0.5)

    p = parameter([8.0], mode)
    step = make_step(SGD([p], lr=1), mode=mode, engine=engine, hooks=[type("Halve", (Hook,), {method: halve})()])
    for expected in (3, 0.5) if method == "before_update" else (3.5, 1.25):
        step(gradient(p, 1))
        assert p.item() == expected


def test_a_master_kept_from_earlier_can_be_edited_between_updates(mode, engine):
    p, _, step = with_low_bits(mode, engine)
    (master,) = dict(step.named_parameters()).values()
    step(gradient(p, 1))
    master.fill_(5)
    with step.autocast():
        assert p.tolist() == [5, 5]


def test_the_optimizer_keeps_the_users_parameters_and_has_fp32_state(mode, engine):
    model = mlp(mode)
    optimizer = AdamW([{"params": model[:2].parameters()}, {"params": model[2:].parameters()}])
    step = make_step(optimizer, model, mode=mode, engine=engine)
    layout = [(p.dtype, p.data_ptr()) for p in model.parameters()]
    step(mlp_loss(step, model, 0))
    assert [id(p) for group in optimizer.param_groups for p in group["params"]] == list(map(id, model.parameters()))
    assert [(p.dtype, p.data_ptr()) for p in model.parameters()] == layout
    assert {value.dtype for p in model.parameters() for value in optimizer.state[p].values()} == {torch.float32}
    assert dict(step.named_parameters())["1.weight"] is model[1].weight


def test_the_optimizers_own_load_state_dict_keeps_fp32(mode, engine):
    model = mlp(mode)
    optimizer = AdamW(model.parameters())
    step = make_step(optimizer, model, mode=mode, engine=engine)
    step(mlp_loss(step, model, 0))
    saved = copy.deepcopy(optimizer.state_dict())
    step(mlp_loss(step, model, 1))
    optimizer.load_state_dict(saved)
    assert_same(without_masters(optimizer.state_dict()), without_masters(saved))


def test_fp32_weights_go_out_and_in_at_full_precision(mode, engine):
    p, model, step = with_low_bits(mode, engine)
    with step.fp32_weights():
        assert model.state_dict()["0"].tolist() == [1 - LOW_BIT] * 2
        model.load_state_dict({"0": torch.full((2,), 2 + LOW_BIT)})
        with pytest.raises(AmpStepError, match="inside step.fp32_weights"):
            step(gradient(p, 1))
    assert p.element_size() == 2 and p.tolist() == [2, 2] and weights(step)[0].tolist() == [2 + LOW_BIT] * 2


def test_an_optimizer_that_raises_leaves_16_bit_parameters(mode):
    p = parameter([1.0], mode)
    optimizer = SGD([p], lr=1)
    step = make_step(optimizer, mode=mode)
    with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        step(gradient(p, 1))
    assert (p.element_size(), p.grad, p.item()) == (2, None, 1)
    assert step(gradient(p, 1)).updated and p.item() == 0


def test_new_data_of_another_layout_is_not_overwritten_by_the_old_master(mode, engine):
    p = parameter(torch.zeros(2, 3), mode)
    step = make_step(SGD([p], lr=1), mode=mode, engine=engine)
    step(gradient(p, 1))
    weights(step)
    p.data = torch.full((3, 2), 5, dtype=p.dtype).t()
    step(gradient(p, 1))
    assert p.unique().tolist() == [4]


@pytest.mark.parametrize("offset", [0, 1])
def test_edits_are_found_anywhere_in_a_long_tensor(mode, engine, offset):
    size, places = 2**18 + 3, [0, 2**17 - 1, 2**18 + 2]
    p = torch.nn.Parameter(parameter(torch.ones(size + offset), mode).detach()[offset:])
    step = make_step(SGD([p], lr=LOW_BIT), mode=mode, engine=engine)
    step(gradient(p, 1))
    p.data[places] = 3
    step(gradient(p, 1))
    expected = torch.full((size,), 1 - 2 * LOW_BIT)
    expected[places] = 3 - LOW_BIT
    assert_same(weights(step), [expected])
