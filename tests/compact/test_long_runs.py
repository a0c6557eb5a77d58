"""Rounding noise in the state must not turn into a bias, however a rule uses that state."""

from functools import partial

import pytest
import torch
from torch.optim import SGD, Adagrad, Adam, Adamax, RMSprop

from tests.compact.support import Run

SIZE, UPDATES = 2048, 300


def beside_float64(make, bits, mean, engine):
    """A compact run and plain torch's, on the same gradients with unit noise."""
    run, exact = Run([torch.zeros(SIZE)], (32, bits), make, "fp32", engine=engine), torch.zeros(SIZE).double()
    plain, generator = make([exact]), torch.Generator().manual_seed(0)
    for _ in range(UPDATES):
        exact.grad = (torch.randn(SIZE, generator=generator, device="cpu") + mean).to(exact)
        run.feed(exact.grad)
        plain.step()
    return run, exact, plain.state[exact]


@pytest.mark.parametrize("bits", [16, 8])
def test_amsgrads_maximum_is_that_of_fp32(bits, engine):
    run, _, state = beside_float64(partial(Adam, betas=(0.9, 0.99), amsgrad=True), bits, 0.0, engine)
    torch.testing.assert_close(run.moments("max_exp_avg_sq")[0].double(), state["max_exp_avg_sq"], rtol=1e-5, atol=0)
    (stored,) = run.optimizer.state.values()
    assert stored["exp_avg"].dtype is torch.bfloat16


@pytest.mark.parametrize("make", [Adam, partial(Adam, amsgrad=True), Adamax], ids=["adam", "amsgrad", "adamax"])
def test_tiny_gradients_beside_a_large_one_move_no_weight_much_further_than_in_fp32(make, engine, monkeypatch):
    monkeypatch.setenv("AMPSTEP_ENGINE", engine)
    run, exact = Run([torch.zeros(16, 128)], (32, 8), make, "fp32"), torch.zeros(16, 128).double()
    plain, generator = make([exact]), torch.Generator().manual_seed(0)
    for _ in range(30):
        exact.grad = torch.randn(16, 128, generator=generator, device="cpu").to(exact) * 1e-7
        exact.grad[:, 0] = 0.3
        run.feed(exact.grad)
        plain.step()
    assert run.parameters[0][:, 1:].abs().max() < 1.5 * exact[:, 1:].abs().max()


@pytest.mark.parametrize(
    "make",
    [Adam, partial(Adam, betas=(0.9, 0.99), amsgrad=True), Adagrad, RMSprop, partial(SGD, momentum=0.9)],
    ids=["adam", "amsgrad", "adagrad", "rmsprop", "sgd"],
)
def test_weights_travel_as_far_with_8_bits(make):
    run, exact, _ = beside_float64(make, 8, 0.5, "auto")
    assert run.parameters[0].mean().item() == pytest.approx(exact.mean().item(), rel=0.02)


@pytest.mark.all_engines
@pytest.mark.parametrize("bits", [16, 8])
def test_the_second_moment_is_rounded_again_once_amsgrad_is_off(bits, engine):
    run = Run([torch.zeros(130)], (32, bits), partial(Adam, amsgrad=True), engine=engine).train(0, 2)
    for amsgrad, size in ((False, bits // 8), (True, 4)):
        run.optimizer.param_groups[0]["amsgrad"] = amsgrad
        (stored,) = run.train(2, 3).optimizer.state.values()
        assert (stored["exp_avg_sq_codes"] if size == 1 else stored["exp_avg_sq"]).itemsize == size
