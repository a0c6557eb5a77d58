import pytest
import torch
from torch.optim import LBFGS, SGD

from ampstep import BackwardError, Hook, OptimizerStep
from tests.support import gradient, make_step, parameter


class BackwardOfItsOwn(Hook):
    def __init__(self, stray):
        self.stray = stray

    def on_backward(self, step, loss, backward_called):
        step.backward(loss)
        self.stray()
        return True


@pytest.mark.parametrize("action", ["warn", "drop"])
@pytest.mark.parametrize("place", ["loop", "closure", "hook", "custom_backward", "flush", "weight 0", "diagnose"])
def test_they_are_dropped_and_named_once(mode, engine, action, place, caplog):
    def stray():
        gradient(model.head, 100).backward()

    def custom(scale):
        (scale * gradient(model.body, 1)).backward()
        return 0

    model = torch.nn.ParameterDict({"body": parameter([0.0], mode), "head": parameter([0.0], mode)})
    options = {"hooks": [BackwardOfItsOwn(stray)] if place == "hook" else [], "accumulation_steps": None}
    step = make_step(SGD(model.parameters(), lr=1), model, mode=mode, engine=engine, on_stray_grad=action, **options)
    for _ in range(2):
        step(gradient(model.body, 1))
        if place not in ("closure", "hook"):
            stray()
        if place == "diagnose":
            step.diagnose(gradient(model.body, 1))
        if place == "custom_backward":
            step.custom_backward(custom)
        elif place != "flush":
            step(lambda: (place == "closure" and stray()) or gradient(model.body, 1), weight=place != "weight 0")
        step.flush()
    assert (model.body.item(), model.head.item(), model.head.grad) == (-2, 0, None)
    assert len(caplog.messages) == (action == "warn")
    assert all("on head," in each and "custom_backward" in each and "'drop'" in each for each in caplog.messages)


@pytest.mark.parametrize("call", ["step", "flush"])
def test_raise_leaves_the_window_as_it_was(mode, call):
    p = parameter([0.0], mode)
    step = make_step(SGD([p], lr=1), mode=mode, on_stray_grad="raise", accumulation_steps=2)
    step(gradient(p, 1))
    for _ in range(2):
        gradient(p, 100).backward()
        with pytest.raises(BackwardError, match="group0.param0.*custom_backward"):
            step(gradient(p, 50)) if call == "step" else step.flush()
    assert step(gradient(p, 3)).updated and p.item() == -2


@pytest.mark.parametrize("kind", [SGD, LBFGS])
def test_zeros_and_the_steps_own_gradients_are_not_stray(mode, kind):
    p = parameter([1.0], mode)
    step = make_step(kind([p], lr=0.25), mode=mode, on_stray_grad="raise")
    for _ in range(2):
        p.grad = torch.zeros_like(p)
        assert step(lambda: p.float().square().sum()).updated


def test_another_word_is_refused():
    with pytest.raises(ValueError, match="on_stray_grad.*'warn', 'drop', 'raise'"):
        OptimizerStep(SGD([parameter([0.0])]), on_stray_grad="ignore")
