"""A step is an ordinary Python object: it can be pickled, copied and subclassed."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

from ampstep import (
    EMA,
    AssertTrained,
    ClipNorm,
    History,
    Hook,
    LossScale,
    OptimizerStep,
    RestoreBuffers,
    biases_and_norms,
)
from tests.checkpoint.runs import Run
from tests.support import assert_same, gradient, make_step, mlp, mlp_loss, parameter, poisoned, weights


def through_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


WAYS = {
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "deepcopy": copy.deepcopy,
    "torch.save": through_torch_save,
}
each_way = pytest.mark.parametrize("way", WAYS)


@each_way
@pytest.mark.parametrize("stop", [0, 6, 7])
@pytest.mark.filterwarnings("ignore:Seems like `optimizer.step")
def test_a_copy_trains_to_the_same_bits_and_leaves_the_original_alone(mode, engine, way, stop):
    run = Run(mode, engine, faults={10: "gradient"}).train(0, stop)
    before, twin = run.observed(), WAYS[way](run)
    twin.train(stop, 18)
    assert_same(run.observed(), before)
    assert_same(twin.observed(), run.train(stop, 18).observed())
    assert twin.step.engine == engine


@each_way
def test_a_copy_keeps_its_hooks_on_the_model_and_the_optimizer(way):
    model = nn.ParameterList([parameter([1.0], "bf16-master")])
    model.register_buffer("statistic", torch.zeros(1))
    optimizer = AdamW(model.parameters())
    model.step = OptimizerStep(optimizer, model, hooks=[RestoreBuffers(), History(), AssertTrained()])
    model.step(gradient(model[0], 3))
    saved = copy.deepcopy(optimizer.state_dict())
    twin, optimizer = WAYS[way]((model, optimizer))
    optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict(), saved)
    twin.load_state_dict(twin.state_dict() | {"statistic": torch.ones(1)})
    twin.statistic += 5
    assert twin.step(poisoned(gradient(twin[0], 1), twin[0])).skipped and twin.step(gradient(twin[0], 1)).updated
    assert (twin.statistic.item(), model.statistic.item()) == (1, 0)


@each_way
def test_copies_of_two_steps_share_their_masters_again(way):
    p = parameter([1.0], "bf16-master")
    steps = [OptimizerStep(SGD([p], lr=2**-14)) for _ in range(2)]
    for _ in range(2):
        for step in steps:
            step(gradient(p, 1))
        p, steps = WAYS[way]((p, steps))
    assert [weights(step)[0].item() for step in steps] == [1 - 4 * 2**-14] * 2


@each_way
def test_an_edited_master_is_in_the_copy(way):
    p = parameter([1.0], "bf16-master")
    step = OptimizerStep(SGD([p], lr=1))
    next(step.named_parameters())[1].fill_(5)
    step, p = WAYS[way]((step, p))
    assert step(gradient(p, 1)) and p.item() == 4


@pytest.mark.parametrize("place", ["fp32_weights", "applied", "on_backward", "before_update"])
def test_a_copy_that_is_made_inside_a_block_or_a_call_trains_on_from_what_its_model_holds(place):
    def copying(self, step, *_):
        if not copies:
            copies.append(copy.deepcopy(model))

    model, ema, copies = nn.ParameterList([parameter([0.0], "bf16-master")]), EMA(0.5), []
    hooks = [ema, type("Copying", (Hook,), {place: copying})()]
    model.step = OptimizerStep(SGD(model.parameters(), lr=1), model, hooks=hooks)
    for _ in range(2):
        model.step(gradient(model[0], 1))
    with ema.applied() if place == "applied" else model.step.fp32_weights():
        copying(None, None)
    assert copies[0].step(gradient(copies[0][0], 8)).updated
    assert (copies[0][0].item(), model[0].item()) == ({"fp32_weights": -10, "applied": -9.5}.get(place, -8), -2)


@pytest.mark.cpu_only
def test_objects_that_release_0_1_0_pickled_still_load():
    """The fixture has a model with a hook of the step's, settings, and an AdaptiveClip that has seen norms 1 and 4."""
    old = torch.load(Path(__file__).parent / "checkpoint/fixtures/objects-0.1.0.pt", weights_only=False)
    assert old["settings"] == [LossScale(8.0), ClipNorm(2.0), biases_and_norms]
    old["model"].load_state_dict(old["model"].state_dict())
    # The median of the logarithms is ln 2, and so is their median absolute deviation.
    assert old["clip"].threshold == pytest.approx(2 * 2 ** (3 * 1.4826))
    p = parameter([0.0])
    OptimizerStep(SGD([p], lr=1), clip=old["clip"])(gradient(p, 1000))
    assert p.item() == pytest.approx(-2 * 2 ** (3 * 1.4826))


def test_calling_the_object_runs_a_subclasss_step():
    class Doubling(OptimizerStep):
        def step(self, loss, extra=0):
            return super().step(2 * loss + extra)

    p = parameter([0.0])
    assert Doubling(SGD([p], lr=1))(gradient(p, 1), extra=5).loss == 5 and p.item() == -2


@pytest.mark.parametrize("fault", [{"hooks": [RestoreBuffers()]}, {"on_nonfinite": "no"}, {"precision": "fp16"}])
def test_a_refused_constructor_changes_nothing(fault):
    def outcome(refused):
        model, hooks = mlp("bf16-master"), [EMA(0.5), AssertTrained(), History()]
        optimizer = torch.optim.Adagrad(model.parameters())
        step = make_step(optimizer, model, mode="bf16-master", hooks=hooks)
        other = torch.optim.Adagrad([parameter([0.0], "bf16-master")], lr=7)
        if refused:
            with pytest.raises(ValueError):
                OptimizerStep(other, **fault | {"hooks": hooks + fault.get("hooks", [])})
        for index in range(3):
            step(mlp_loss(step, model, index))
        return step.state_dict(), other.state_dict(), len(other._optimizer_load_state_dict_pre_hooks)

    assert_same(outcome(refused=True), outcome(refused=False))
