"""The drop-in classes compute what torch's do on fp32 weights."""

import inspect
import math

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR

import ampstep
from ampstep import StalledError, UnsupportedError
from ampstep.optim import wrap
from tests.optim.support import Loop, assert_follows, plain, values
from tests.support import assert_same, default_engine, through_a_file

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
ADAM = [
    *({"betas": (0.5, 0.9)}, {"eps": 0.1}, {"weight_decay": 0.5}, {"amsgrad": True}, {"maximize": True}),
    *({"foreach": True}, {"foreach": False}, {"fused": True}, {"capturable": False}, {"differentiable": False}),
]
OPTIONS = {
    "AdamW": ADAM,
    "Adam": [*ADAM, {"decoupled_weight_decay": True, "weight_decay": 0.5}],
    "SGD": [
        *({"momentum": 0.9}, {"momentum": 0.9, "dampening": 0.5}, {"momentum": 0.9, "nesterov": True}),
        *({"weight_decay": 0.5}, {"maximize": True}, {"foreach": True}, {"fused": True}, {"differentiable": False}),
    ],
    "RMSprop": [
        *({"alpha": 0.5}, {"eps": 0.1}, {"weight_decay": 0.5}, {"momentum": 0.9}, {"centered": True}),
        *({"maximize": True}, {"foreach": True}, {"capturable": False}, {"differentiable": False}),
    ],
    "Adagrad": [
        *({"lr_decay": 0.5}, {"weight_decay": 0.5}, {"initial_accumulator_value": 0.3}, {"eps": 0.1}),
        *({"maximize": True}, {"foreach": True}, {"fused": False}, {"differentiable": False}),
    ],
    "Adafactor": [
        *({"beta2_decay": -0.5}, {"eps": (1e-3, 1e-2)}, {"d": 2.0}, {"weight_decay": 0.5}),
        *({"maximize": True}, {"foreach": True}),
    ],
    "Muon": [
        *({"weight_decay": 0.5}, {"momentum": 0.5}, {"nesterov": False}, {"ns_coefficients": (3.0, -4.0, 1.9)}),
        *({"eps": 1e-3}, {"ns_steps": 2}, {"adjust_lr_fn": "match_rms_adamw"}),
    ],
}
each_class = pytest.mark.parametrize("kind", OPTIONS)


@pytest.mark.parametrize(("kind", "options"), [(k, o) for k, each in OPTIONS.items() for o in [{}, *each]], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_every_option(kind, options, dtype, engine):
    if options.keys() - inspect.signature(getattr(torch.optim, kind)).parameters.keys():
        pytest.skip("this torch lacks the option")
    loop = Loop(kind, dtype, engine=engine, **options).train(*range(4))
    assert_follows(loop, plain(kind, **options).train(*range(4)))
    assert_same([p.detach() for p in loop.model], [each.to(dtype) for each in loop.masters()])


@each_class
def test_a_class_is_torchs_with_four_more_keywords(kind):
    ours, theirs = getattr(ampstep.optim, kind), getattr(torch.optim, kind)
    *same, storage, max_grad_norm, offload, engine = inspect.signature(ours).parameters.values()
    assert issubclass(ours, theirs) and same == list(inspect.signature(theirs).parameters.values())
    added = {each.name: each.default for each in (storage, max_grad_norm, offload, engine)}
    assert added == {"storage": None, "max_grad_norm": None, "offload": None, "engine": "auto"}
    tried = {key for each in OPTIONS[kind] for key in each}
    assert {each.name for each in same} - tried <= {"params", "lr", "self"}


@each_class
@pytest.mark.parametrize("storage", ["32/32", "32/16", "24/8"])
def test_compact_storage(kind, storage):
    share = {"32/32": 0, "32/16": 0.02, "24/8": 0.15}[storage] * (3 if kind == "Muon" else 1)
    assert_follows(Loop(kind, storage=storage, lr=1e-3).train(*range(4)), plain(kind, lr=1e-3).train(*range(4)), share)


def test_it_runs_on_the_kernels():
    assert Loop(storage="24/8").train(0).optimizer._step._inner.engines.name == default_engine()


@pytest.mark.parametrize("storage", [None, "24/8"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["SGD", "AdamW", "Muon"])
def test_the_clip_leaves_grad_as_it_is(kind, dtype, storage, engine):
    loop = Loop(
        kind, dtype, max_grad_norm=2.0, storage=storage, engine="torch" if engine == "torch" else "auto", lr=0.1
    )
    loop.backward(0)
    grads, before = [p.grad for p in loop.model], [p.grad.clone() for p in loop.model]
    loop.optimizer.step()
    assert all(p.grad is grad for p, grad in zip(loop.model, grads, strict=True))
    assert_same(grads, before)
    assert loop.optimizer.grad_norm == pytest.approx(math.hypot(*(each.double().norm().item() for each in before)))
    share = 0.1 if kind == "Muon" else 0.02 if storage else 1e-6
    assert_follows(loop, plain(kind, lr=0.1).train(0, clip=2.0), share)


def test_the_loops_own_accumulation_clip_and_scheduler():
    loops = Loop(dtype=torch.float32), plain()
    for loop in loops:
        scheduler = OneCycleLR(loop.optimizer, 0.01, total_steps=5)
        for index in range(4):
            loop.backward(index)
            loop.masters()  # A validation pass in mid-window keeps the sum.
            loop.backward(index + 7)
            nn.utils.clip_grad_norm_(loop.model.parameters(), 1.0)
            loop.optimizer.step()
            loop.optimizer.zero_grad(set_to_none=index % 2)
            scheduler.step()
    assert_follows(*loops)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}, {"fused": True}], ids=str)
def test_a_grad_scaler(dtype, options, device, caplog):
    """The first scale overflows fp16, and in fp32 the same gradient is made infinite."""
    loop, scaler = Loop("SGD", dtype, lr=0.1, **options), torch.amp.GradScaler(device, 2.0**17, backoff_factor=2**-8)
    for index in range(4):
        loop.optimizer.zero_grad()
        loop.backward(index, scaler.scale(torch.ones(())))
        if index == 0:
            loop.model[0].grad[0, 0] = math.inf
        scaler.step(loop.optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**9 and not caplog.text
    assert_follows(loop, plain("SGD", lr=0.1).train(1, 2, 3, clip=options.get("max_grad_norm")))


@pytest.mark.parametrize("storage", [None, "24/8"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_changes_nothing(storage, poison, engine):
    loop = Loop(storage=storage, engine=engine).train(0)
    before = through_a_file(loop.saved())
    loop.model[1].grad[0, 0] = poison
    for _ in range(99):
        loop.optimizer.step()
    with pytest.raises(StalledError, match="100 .* in a row"):
        loop.optimizer.step()
    assert loop.optimizer.skips == 100
    assert_same(through_a_file(loop.saved()), before)
    assert_same(loop.train(1).masters(), Loop(storage=storage, engine=engine).train(0, 1).masters())


def test_a_parameter_without_a_gradient_is_untouched():
    loop = Loop(weight_decay=0.5)
    loop.optimizer.step()
    loop.backward(0)
    loop.model[1].grad = None
    loop.optimizer.step()
    assert loop.model[1] not in loop.optimizer.state
    assert_same(loop.masters()[1], values(loop.model[1].shape, 1))


def test_a_closure_runs_once_and_its_loss_is_returned():
    loop = Loop()
    assert loop.optimizer.step(lambda: (loop.backward(0), "the loss")[1]) == "the loss"
    assert_follows(loop, plain().train(0))


def test_sparse_gradients():
    tables = [nn.Embedding.from_pretrained(values((6, 4), 0), freeze=False, sparse=True) for _ in range(2)]
    ours = ampstep.optim.Adagrad(tables[0].bfloat16().parameters(), lr=1e-4)
    for table, optimizer in zip(tables, (ours, torch.optim.Adagrad(tables[1].parameters(), lr=1e-4)), strict=True):
        table(torch.tensor([1, 1, 3])).sum().backward()
        optimizer.step()
    assert tables[0].weight.grad.is_sparse
    with ours.fp32_weights():
        torch.testing.assert_close(tables[0].weight, tables[1].weight, rtol=3e-7, atol=0)


@pytest.mark.parametrize("kind", ["AdamW", "NAdam", "Adamax", "ASGD", "Rprop"])
def test_wrap_takes_an_optimizer_that_has_trained(kind):
    loop, expected = plain(kind).train(0), plain(kind).train(0, 1, 2)
    loop.optimizer = wrap(inner := loop.optimizer)
    ampstep.cast_model(loop.model, torch.bfloat16)
    assert isinstance(loop.optimizer, torch.optim.Optimizer) and loop.optimizer.param_groups is inner.param_groups
    assert_follows(loop.train(1, 2), expected)


def test_wrap_serves_an_optimizer_that_re_evaluates():
    weight = nn.Parameter(torch.zeros(3, dtype=torch.bfloat16))
    optimizer = wrap(torch.optim.LBFGS([weight]))

    def closure():
        optimizer.zero_grad()
        (loss := (weight.float() - 3).square().sum()).backward()
        return loss

    assert optimizer.step(closure).item() == 27 and weight.tolist() == [3, 3, 3]
    with pytest.raises(TypeError, match="needs a closure"):
        optimizer.step()


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"storage": "24/8/8"}, UnsupportedError, "storage='24/8', or use ampstep.OptimizerStep"),
        ({"offload": "all"}, UnsupportedError, "Use 'state', or ampstep.OptimizerStep"),
        ({"offload": "disk"}, ValueError, "offload"),
        ({"max_grad_norm": -1}, ValueError, "max_grad_norm"),
        ({"engine": "fast"}, ValueError, "engine"),
        ({"storage": "25/8"}, ValueError, "master_bits"),
    ],
)
def test_bad_options_are_refused_at_once(options, error, text):
    with pytest.raises(error, match=text):
        Loop(**options)


def test_wrap_refuses_a_drop_in():
    with pytest.raises(TypeError, match="the optimizer itself"):
        wrap(Loop().optimizer)
