import pytest
from torch import nn
from torch.optim import SGD

from ampstep import AmpStepError, AssertTrained, TrainingCheckError
from tests.support import gradient, make_step, parameter, poisoned, through_a_file


def run(mode, engine="torch", lr=1.0, max_norm=None, **checks):
    model = nn.ParameterDict({name: parameter([1.0], mode) for name in ("first", "second")})
    options = {"hooks": [AssertTrained(**checks)], "max_grad_norm": max_norm}
    return *model.values(), make_step(SGD(model.parameters(), lr=lr), model, mode=mode, engine=engine, **options)


def test_healthy_training_and_skips_pass(mode, engine):
    a, b, step = run(mode, engine, min_grad_norm=0.5, max_grad_norm=4, max_idle_updates=1)
    for _ in range(3):
        assert step(gradient(a, 1) + gradient(b, 3)) and step(poisoned(gradient(a, 1), a)).skipped
    assert (a.item(), b.item()) == (-2, -8)


def test_a_change_that_only_the_master_shows_counts(mode, engine):
    a, _, step = run(mode, engine, lr=1e-6)
    assert step(gradient(a, 1)) and (a.item() == 1) == ("master" in mode)


@pytest.mark.parametrize(("lr", "g"), [(0.0, 1), (1e-12, 1), (1.0, 0)])
def test_an_update_that_changes_nothing(mode, engine, lr, g):
    a, _, step = run(mode, engine, lr=lr, warmup=2)
    assert step(gradient(a, g)) and step(gradient(a, g))
    with pytest.raises(TrainingCheckError, match=r"Update 3 changed no weight of first\. Check the learning rate"):
        step(gradient(a, g))


def test_a_loss_that_reaches_no_parameter(mode, engine):
    *_, step = run(mode, engine)
    with pytest.raises(TrainingCheckError, match="first, second. The loss depends on none"):
        step(gradient(parameter([1.0]), 1))


@pytest.mark.parametrize("g", [0.25, 8])
def test_a_norm_out_of_bounds_raises_before_clipping_and_the_update(mode, engine, g):
    a, b, step = run(mode, engine, max_norm=1.0, min_grad_norm=0.5, max_grad_norm=4)
    with pytest.raises(TrainingCheckError, match=rf"outside \[0.5, 4\]: second \({g}\)\."):
        step(gradient(a, 1) + gradient(b, g))
    assert (a.item(), b.item(), step.updates) == (1, 1, 0) and step(gradient(a, 1))


def test_names_what_has_been_idle_also_across_a_checkpoint(mode, engine):
    a, b, step = run(mode, engine, max_idle_updates=3)
    for used in (a, a, b, a):
        step(gradient(used, 1))
    saved = through_a_file(step.state_dict())
    a, b, step = run(mode, engine, max_idle_updates=3)
    step.load_state_dict(saved)
    step(gradient(a, 1))
    with pytest.raises(TrainingCheckError, match=r"3 updates in a row: second\."):
        step(gradient(a, 1))
    b.requires_grad_(False)
    assert step(gradient(a, 1))


@pytest.mark.parametrize(
    "checks",
    [{"min_grad_norm": -1}, {"min_grad_norm": 2, "max_grad_norm": 1}, {"max_idle_updates": 0}, {"warmup": 0.5}],
)
def test_bad_arguments(checks):
    with pytest.raises(ValueError, match=next(iter(checks))):
        AssertTrained(**checks)


def test_two_steps_cannot_share_one():
    hooks, a, b = [AssertTrained()], parameter([0.0]), parameter([0.0])
    first, second = (make_step(SGD([p]), mode="fp32", hooks=hooks) for p in (a, b))
    assert second(gradient(b, 1))
    with pytest.raises(AmpStepError, match="Give each step its own"):
        first(gradient(a, 1))
