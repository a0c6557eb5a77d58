"""A resume is exact whatever the model holds when the step is saved, and whatever is called between the two loads."""

import copy

import pytest
import torch

from tests.checkpoint.runs import Run
from tests.support import MASTER_MODES, assert_same, gradient, make_step, parameter, through_a_file, weights


def entered(block):
    with block():
        pass


def nested(run):
    with run.step.fp32_weights(), run.ema.applied():
        run.step.state_dict()


def saved_inside_and_loaded(run):
    with run.step.fp32_weights():
        state = run.step.state_dict()
    if run.step.precision == "bf16-master":  # A state in another mode has no place for masters that are waiting.
        run.step.load_state_dict(state)


CALLS = {
    "fp32_weights": lambda run: entered(run.step.fp32_weights),
    "ema.applied": lambda run: entered(run.ema.applied),
    "both": nested,
    "saved inside": saved_inside_and_loaded,
    "autocast": lambda run: entered(run.step.autocast),
    "flush": lambda run: run.step.flush(),
    "discard": lambda run: run.step.discard(),
    "diagnose": lambda run: run.step.diagnose(run.loss(0)),
    "a micro-batch": lambda run: (run.step(run.loss(0)), run.step.discard()),
    "state_dict": lambda run: run.step.state_dict(),
    "a copy": lambda run: copy.deepcopy(run.step),
}


@pytest.mark.every_case
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("new_mode", ["bf16-master", "fp16-master", "fp32"])
def test_a_call_between_the_loads(call, new_mode):
    saved = Run("bf16-master").train(0, 6).save()
    undisturbed, disturbed = (Run(new_mode, seed=1).load(saved, ["step"]) for _ in range(2))
    for _ in range(2):
        CALLS[call](disturbed)
        weights(disturbed.step)
    for run in (undisturbed, disturbed):
        run.load(saved, ["model"])
        assert_same(dict(run.step.named_parameters())["0.weight"].detach().cpu(), saved["step"]["masters"]["0.weight"])
    assert_same(disturbed.train(6, 12).observed(), undisturbed.train(6, 12).observed())


@pytest.mark.parametrize("mode", MASTER_MODES)
def test_the_16_bit_model_is_loaded_inside_fp32_weights(mode, engine):
    run = Run(mode, engine).train(0, 7)
    saved = run.save()
    resumed = Run(mode, engine, seed=1).load(saved, ["step"])
    with resumed.step.fp32_weights():
        resumed.load(saved, ["model"])
    assert_same(resumed.train(7, 12).observed(), run.train(7, 12).observed())


@pytest.mark.parametrize("mode", MASTER_MODES)
@pytest.mark.parametrize("new_mode", MASTER_MODES)
def test_a_small_edit_in_fp32_just_after_loading_is_kept(mode, new_mode, engine):
    p, q = parameter([1.0], mode), parameter([1.0], new_mode)
    step, resumed = (
        make_step(torch.optim.SGD([x], lr=2**-16), mode=m, engine=engine) for x, m in ((p, mode), (q, new_mode))
    )
    step(gradient(p, 1))
    resumed.load_state_dict(step.state_dict())
    with resumed.fp32_weights():
        q.data -= 2**-16
    resumed(gradient(q, 1))
    assert weights(resumed)[0].item() == 1 - 3 * 2**-16


@pytest.mark.parametrize("order", [("model", "step"), ("step", "model")])
@pytest.mark.parametrize("with_average", [False, True])
def test_saving_inside_fp32_weights(mode, engine, order, with_average):
    run = Run(mode, engine).train(0, 7)
    outside = run.step.state_dict()
    with run.step.fp32_weights():
        saved = run.save()
        if with_average:
            with run.ema.applied():
                assert_same(dict(run.model.named_parameters()), run.ema.state_dict()["parameters"])
                saved["step"] = through_a_file(run.step.state_dict())
    assert_same(saved["step"], outside)
    assert_same(Run(mode, engine, seed=1).load(saved, order).train(7, 12).observed(), run.train(7, 12).observed())


@pytest.mark.parametrize("mode", MASTER_MODES)
@pytest.mark.parametrize("edit", [lambda x: x.fill_(0), lambda x: x.clamp_(min=1)], ids=["pruned", "clamped"])
def test_an_edit_in_fp32_to_a_16_bit_value_just_after_loading_is_kept(mode, edit):
    model = torch.nn.ParameterList([parameter([1.0], mode)])
    step = make_step(torch.optim.SGD(model.parameters(), lr=2**-16), model, mode=mode)
    step(gradient(model[0], 1))
    step.load_state_dict(step.state_dict())
    with step.fp32_weights():
        expected = edit(model[0].data).item()
    assert weights(step)[0].item() == step.state_dict()["masters"]["0"].item() == expected
