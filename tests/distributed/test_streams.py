"""DDP that was built under a side stream. Autograd then accumulates gradients, and calls hooks, on that stream.

On the stand-in, a race between streams fails the test in which it occurs.
"""

import pytest
import torch
from torch import nn

from ampstep import Compact
from ampstep.gradients.accumulator import LARGE
from tests.distributed.support import Run, batch, net, sgd, squared_error, wrap
from tests.integrations.support import fresh_frameworks
from tests.support import make_step, weight_dtype

pytestmark = [pytest.mark.cuda_only, pytest.mark.ranks(2)]


def wide_net(mode):
    """Two of its gradients are large enough to be added to their sums during the backward pass."""
    torch.manual_seed(0)
    width = int(LARGE**0.5)
    hidden = [layer for _ in range(2) for layer in (nn.Tanh(), nn.Linear(width, width))]
    return nn.Sequential(nn.Linear(6, width), *hidden, nn.Linear(width, 1)).to(weight_dtype(mode))


def slow_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.5)


def under_a_side_stream(model):
    """As in Lightning and Fabric, nothing waits for the broadcast of the weights that DDP has queued there."""
    with torch.cuda.stream(torch.cuda.Stream()):
        return wrap(model, "ddp")


def run_with(wrapped, mode, make_model=wide_net, **options):
    run = Run("none", mode, make_model=make_model, make_optimizer=slow_sgd, engine="torch")
    model = make_model(mode)
    torch.cuda.synchronize()
    run.model = wrapped(model)
    run.step = make_step(slow_sgd(run.model.parameters()), run.model, mode=mode, **options)
    return run


@pytest.mark.parametrize("length", [1, 3])
def test_updates(mode, engine, length):
    run = run_with(under_a_side_stream, mode, engine=engine, accumulation_steps=length)
    return [run.window(range(first, first + length)) for first in (0, 3)]


def test_compact_storage():
    run = run_with(under_a_side_stream, "bf16-master", engine="torch", accumulation_steps=2, storage=Compact(32, 16))
    for index in range(4):
        result = run.feed(index)
        if index % 2:
            assert result.grad_norm == pytest.approx(run.plain_update(run.joined([index - 1, index]))[1], rel=0.03)


def test_large_gradients_are_freed_during_the_pass():
    run = run_with(under_a_side_stream, "bf16-master", engine="torch", accumulation_steps=2)
    first, *_, large, _ = run.model.module
    seen = []
    first.weight.register_hook(lambda _: seen.append(large.weight.grad))
    run.feed(0)
    assert seen == [None]


def test_a_backward_pass_in_pieces(mode, engine):
    run = run_with(under_a_side_stream, mode, engine=engine, accumulation_steps=2)

    def feed(index):
        def backward(scale):
            for part in (0.25, 0.75):
                (scale * part * (loss := run.loss(index))).backward()
            return loss

        return run.step.custom_backward(backward, weight=len(batch(index, run.share)))

    run.feed = feed
    return [run.window([first, first + 1]) for first in (0, 2)]


@pytest.mark.parametrize("is_custom", [False, True])
@pytest.mark.parametrize("failing", [1, 2])
def test_a_backward_pass_that_raises(mode, failing, is_custom):
    """Autograd then leaves its streams as they are, while the step frees the sums that they add to."""
    run = run_with(under_a_side_stream, mode, engine="torch", accumulation_steps=3)
    for index in range(failing):
        run.feed(index)
    x = batch(0, run.share).requires_grad_()
    (hidden := x * 1).register_hook(lambda _: 1 / 0)
    with run.step.autocast():
        loss = squared_error(run.model(hidden), x.detach())
    with pytest.raises(ZeroDivisionError):
        run.step.custom_backward(lambda scale: (scale * loss).backward()) if is_custom else run.step(loss)
    return run.window([3, 4, 5])


@pytest.mark.full
@pytest.mark.parametrize("mode", ["bf16", "bf16-master"])
def test_fabric(mode):
    fabric_class = pytest.importorskip("lightning.fabric").Fabric
    from lightning.fabric.strategies import DDPStrategy

    with fresh_frameworks():
        fabric = fabric_class(accelerator="cuda", strategy=DDPStrategy(bucket_cap_mb=200 / 2**20), devices=2)
        fabric.launch()
        run = run_with(fabric.setup_module, mode, net, engine="torch-fused", accumulation_steps=3)
        return [run.window(range(first, first + 3)) for first in (0, 3)]


@pytest.mark.full
@pytest.mark.parametrize("mode", ["fp32", "bf16-master"])
def test_lightning(mode):
    pytest.importorskip("lightning")
    from lightning.pytorch.strategies import DDPStrategy

    from ampstep.integrations.lightning import AmpStepPrecision
    from tests.integrations.lightning_runs import Regression, assert_as_stock, fit

    def trained(plugin, accelerator):
        strategy = DDPStrategy(bucket_cap_mb=40 / 2**20)
        return fit(plugin, Regression(sgd), accelerator=accelerator, strategy=strategy, devices=2)

    with fresh_frameworks(), torch.device("cpu"):
        ours, stock = trained(AmpStepPrecision(mode, engine="torch-fused"), "cuda"), trained(None, "cpu")
    assert_as_stock(ours, stock, tolerance=2e-6 if mode == "fp32" else 0.01)
    assert ours.world_size == 2
