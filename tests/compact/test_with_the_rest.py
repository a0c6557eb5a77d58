"""Compact storage beside edits, hooks, other steps and copies, and what it refuses."""

import copy
import gc
import math
import pickle
from functools import partial

import pytest
import torch
from torch.optim import LBFGS, SGD, AdamW
from torch.utils._pytree import tree_leaves

from ampstep import EMA, AmpStepError, AssertTrained, Compact, Hook, OptimizerStep, UnsupportedError
from tests.compact.support import FORMATS, Run, name_of, random_values
from tests.support import assert_same, gradient, mlp, parameter, through_a_file

each_format = pytest.mark.parametrize("bits", FORMATS, ids=name_of)
JUST_BELOW_ONE = 1 - 2.0**-10  # Its weight is 1, and its low bits are negative.


@pytest.mark.all_engines
@pytest.mark.parametrize("bits", [32, 24, 16])
def test_an_edit_counts_and_never_gives_nan(engine, bits):
    edits = torch.tensor([0.0, -0.0, math.inf, -math.inf, 3.0, 1.0]).repeat_interleave(2)
    run = Run([torch.zeros(12)], (bits, 32), partial(SGD, lr=0.1), engine=engine)
    run.set_masters(masters := torch.tensor([JUST_BELOW_ONE, 1 + 2.0**-10] * 6))
    run.feed(0.0)
    run.parameters[0].data.copy_(edits)
    run.feed(0.0)
    assert_same(run.parameters[0].detach().float(), edits)
    torch.testing.assert_close(run.masters()[0], edits, rtol=2.0**-8, atol=1e-40)
    assert_same(run.masters()[0][-2:], edits[-2:] if bits == 16 else masters[-2:])


CHANGES = {
    "moved": lambda p: p.clone(),
    "transposed": lambda p: p.t().contiguous().t(),
    "with gaps": lambda p: p.new_zeros(*p.shape, 2)[..., 0].copy_(p),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_low_bits_and_state_follow_a_weight_to_another_layout_and_back(change, engine):
    run, straight = (Run(random_values(), (32, 8), engine=engine).train(0, 2) for _ in range(2))
    p = run.parameters[0]
    p.data = CHANGES[change](p.data)
    assert_same(run.masters(), straight.masters())
    torch.testing.assert_close(run.train(2, 3).masters(), straight.train(2, 3).masters(), rtol=0, atol=3e-7)
    before, p.data = run.masters(), p.data.contiguous()
    assert_same(run.masters(), before)
    assert run.train(3, 4).step.state_dict()["masters"]["0"].dtype is torch.int16


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_model_that_is_cast_after_the_step_was_built(dtype):
    model = mlp().to(dtype)
    step = OptimizerStep(AdamW(model.parameters()), model, storage=Compact(24, 8))
    model.bfloat16()
    assert step(model(torch.ones(2, 6, dtype=torch.bfloat16)).float().sum()).updated
    assert {each.dtype for each in step.state_dict()["masters"].values()} == {torch.int8}
    assert step.precision == "bf16-master" and "storage=Compact(master_bits=24, state_bits=8)" in repr(step)


class Halving(Hook):
    def __init__(self, how):
        self.how, self.parameters = how, []

    def before_update(self, step):
        for p in self.parameters if "model" in self.how else dict(step.named_parameters()).values():
            assert p.grad.dtype is torch.float32
            if self.how == "assigned":
                p.grad = p.grad / 2
            else:
                p.grad.div_(2)


@pytest.mark.parametrize("how", ["in place", "assigned", "on the model", "clip function"])
def test_hooks_get_and_edit_true_fp32_gradients(engine, how):
    if how == "assigned" and not hasattr(torch.Tensor, "grad_dtype"):
        pytest.skip("this torch takes no fp32 gradient on a bf16 tensor")
    hook = Halving(how)
    options = {"clip": lambda each: [p.grad.div_(2) for p in each]} if how == "clip function" else {"hooks": [hook]}
    run = Run([[1.0]], (32, 16), partial(SGD, lr=1.0), engine=engine, accumulation_steps=2, **options)
    hook.parameters = run.parameters
    run.feed(1.0)
    run.feed(2.0**-12)
    assert run.masters()[0].item() == 1 - (1 + 2.0**-12) / 4 and run.parameters[0].grad is None
    run.model.float()
    run.parameters[0].sum().backward()
    assert run.parameters[0].grad.dtype is torch.float32


def test_named_parameters_are_the_live_weights():
    run = Run([[1.0]], (32, 16), partial(SGD, lr=1.0))
    ((_, shown),) = run.step.named_parameters()
    shown.add_(2)
    run.feed(0.5)
    assert shown.item() == run.parameters[0].item() == 2.5
    shown.data = shown.data.clone()
    next(run.step.named_parameters())[1].fill_(7)
    assert run.parameters[0].item() == 7


def test_an_average_is_saved_just_after_a_resize():
    run = Run([[1.0]], (32, 16), hooks=[ema := EMA(0.5)]).train(0, 1)
    run.parameters[0].data = torch.ones(300, dtype=torch.bfloat16)
    assert_same(ema.state_dict(), {"parameters": {"0": torch.ones(300)}, "started": []})


@each_format
@pytest.mark.parametrize("home", [None, "cpu"])
def test_the_average_follows_the_masters_and_gives_them_back(engine, bits, home):
    run, expected = Run(random_values(), bits, engine=engine, hooks=[ema := EMA(0.75, device=home)]), None
    for index in range(4):
        masters = [each.double() for each in run.train(index, index + 1).masters()]
        expected = [0.75 * old + 0.25 * new for old, new in zip(expected or masters, masters, strict=True)]
    found, before = list(ema.state_dict()["parameters"].values()), run.everything()
    torch.testing.assert_close(found, expected, rtol=3e-7, atol=0, check_dtype=False, check_device=False)
    with ema.applied():
        assert_same([p.detach().cpu() for p in run.parameters], [each.cpu().bfloat16() for each in found])
    assert_same(run.everything(), before)


def test_an_update_of_the_low_bits_alone_counts_as_training():
    run = Run([[1.0]], (32, 32), partial(SGD, lr=1e-5), hooks=[AssertTrained()])
    assert run.feed(1.0).updated and run.parameters[0].item() == 1


@pytest.mark.parametrize("other", [(32, 16), (24, 8), (16, 16), None], ids=name_of)
def test_two_steps_train_one_master_which_is_the_wider(engine, other):
    run = Run([[1.0]], (24, 8), partial(SGD, lr=2.0**-12), engine=engine)
    second = OptimizerStep(SGD(run.parameters, lr=2.0**-12), engine=engine, storage=other and Compact(*other))
    run.feed(1.0)
    for _ in range(3):
        second(gradient(run.parameters[0], 1.0))
        run.feed(1.0)
    assert run.masters()[0].item() == 1 - 7 * 2.0**-12
    del second
    gc.collect()
    run.feed(1.0)
    assert run.masters()[0].item() == 1 - 8 * 2.0**-12
    newest = OptimizerStep(SGD(run.parameters), engine=engine, storage="24/8")
    assert newest.state_dict()["masters"]["group0.param0"].dtype is torch.int8


@pytest.mark.parametrize("outer", [(32, 16), (24, 8), None], ids=name_of)
@pytest.mark.parametrize("inner", [(32, 16), (24, 8), None], ids=name_of)
def test_an_update_inside_another_steps_fp32_weights_starts_from_data_that_was_assigned(outer, inner, engine):
    run = Run([[1.0]], outer, partial(SGD, lr=2.0**-12), engine=engine)
    (p,) = run.parameters
    second = OptimizerStep(SGD([p], lr=2.0**-12), engine=engine, storage=inner and Compact(*inner))
    with run.step.fp32_weights():
        p.data = p.data * 3
        second(gradient(p, 1.0))
        assert p.item() == 3 - 2.0**-12
    assert run.masters()[0].item() == 3 - 2.0**-12


@pytest.mark.parametrize(("first", "second"), [(None, (32, 8)), ((32, 8), None), ((32, 16), (32, 8))], ids=name_of)
@pytest.mark.parametrize("mode", ["fp32", "bf16-master"])
def test_a_new_step_takes_over_the_optimizer_in_its_own_storage(first, second, mode, engine):
    run, straight = (Run(random_values(), first, mode=mode, engine=engine).train(0, 3) for _ in range(2))
    older, run.step = (
        run.step,
        OptimizerStep(run.optimizer, run.model, engine=engine, storage=second and Compact(*second)),
    )
    run.optimizer.load_state_dict(straight.optimizer.state_dict())
    assert {each.itemsize for each in run.optimizer.state[run.parameters[0]].values() if each.ndim == 2} == {
        1 if second else 4
    }
    del older
    torch.testing.assert_close(run.train(3, 4).masters(), straight.train(3, 4).masters(), rtol=0, atol=2e-4)


@each_format
@pytest.mark.parametrize(
    "make_copy", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))], ids=["copy", "pickle"]
)
def test_a_copy_goes_on_by_itself(bits, make_copy, engine):
    run = Run(random_values(), bits, engine=engine).train(0, 2)
    other = make_copy(run).train(2, 4)
    assert_same(other.everything(), run.train(2, 4).everything())


def test_the_optimizer_still_speaks_fp32_when_the_step_is_gone():
    run = Run(random_values(), (24, 8)).train(0, 2)
    expected = run.optimizer.state_dict()
    del run.step
    gc.collect()
    assert_same(through_a_file(run.optimizer.state_dict()), expected)
    assert expected["state"][0].keys() == {"step", "exp_avg", "exp_avg_sq", "master"}
    assert all(value.dtype is torch.float32 for value in tree_leaves(expected["state"]))


def test_codes_that_have_lost_their_scales_are_refused(engine):
    run = Run(random_values(), (24, 8), engine=engine).train(0, 2)
    state, before = run.optimizer.state[run.parameters[0]], run.masters()
    state["exp_avg_scales"] = state["exp_avg_scales"][:-1]
    with pytest.raises(AmpStepError, match="8-bit exp_avg for 0 no longer fits its scales"):
        run.train(2, 3)
    assert_same(run.masters(), before)


@pytest.mark.parametrize("arguments", [(8,), (32, 24), (32.0,), ("32",), (True,), (None,), (32, 2)])
def test_other_bits_are_refused(arguments):
    with pytest.raises((ValueError, TypeError), match="master_bits|state_bits"):
        Compact(*arguments)


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (AdamW, {"storage": (24, 8)}, TypeError, "ampstep.Compact"),
        (AdamW, {"storage": Compact}, TypeError, "ampstep.Compact"),
        (type("Mine", (AdamW,), {}), {}, UnsupportedError, r"\.Mine is not among"),
        (LBFGS, {}, UnsupportedError, "re-evaluates"),
        (AdamW, {"model": mlp(), "shared_model": mlp()}, UnsupportedError, "Hogwild"),
    ],
)
def test_what_cannot_be_compact_is_refused_and_left_alone(make, options, error, message):
    optimizer = make([parameter([1.0], "bf16-master")])
    before = set(vars(optimizer))
    with pytest.raises(error, match=message):
        OptimizerStep(optimizer, **{"storage": Compact(24, 8), **options})
    assert set(vars(optimizer)) == before and not optimizer._optimizer_state_dict_post_hooks
