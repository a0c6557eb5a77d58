import copy
import math

import pytest
import torch
from torch import nn
from torch.optim import SGD

from ampstep import OptimizerStep, RestoreBuffers, cast_model
from tests.support import assert_same, make_step, through_a_file, weight_dtype


class Normed:
    def __init__(self, mode="fp32", engine="torch", seed=0, hooked=True, **options):
        torch.manual_seed(seed)
        self.model = cast_model(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)), weight_dtype(mode))
        self.model.register_buffer("mask", torch.tensor([0.0, -math.inf]))
        self.hook = RestoreBuffers()
        optimizer, hooks = SGD(self.model.parameters(), lr=0.1), [self.hook] if hooked else []
        self.step = make_step(optimizer, self.model, mode=mode, engine=engine, hooks=hooks, **options)

    def loss(self, index):
        """Batch `None` overflows."""
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(index or 0), device="cpu")
        with self.step.autocast():
            return self.model((x * math.inf if index is None else x).to(self.model.mask.device)).float().square().mean()

    def train(self, *indices):
        for index in indices:
            self.step(self.loss(index))
        return self

    def state(self):
        return copy.deepcopy(dict(self.model.state_dict()))


@pytest.mark.parametrize("hooked", [False, True])
def test_evaluation_is_finite_after_a_forward_pass_that_overflowed(mode, engine, hooked):
    run = Normed(mode, engine, hooked=hooked).train(1, None, 2)
    run.model.eval()
    assert run.step.skips == 1 and run.loss(3).isfinite()


@pytest.mark.parametrize("earlier", [(), (1, 2)])
@pytest.mark.parametrize("window", [(None, 7), (7, None)])
def test_a_skipped_window_leaves_no_trace(mode, engine, earlier, window):
    run = Normed(mode, engine, accumulation_steps=2).train(*earlier, *window, 3, 4)
    assert_same(run.state(), Normed(mode, engine, hooked=False, accumulation_steps=2).train(*earlier, 3, 4).state())


@pytest.mark.parametrize("how", ["discard", "exception"])
def test_a_dropped_window_leaves_no_trace(how):
    run = Normed(accumulation_steps=2).train(1, 2)
    expected = run.state()
    loss = run.train(3).loss(4)
    if how == "discard":
        run.step.discard()
    else:
        loss.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run.step(loss)
    assert_same(run.state(), expected)


def test_a_nan_batch_of_weight_zero_is_undone_although_the_window_is_applied(mode):
    run = Normed(mode, accumulation_steps=2).train(1, 2)
    expected = run.state()
    run.step(run.loss(None), weight=0)
    assert run.train(3).step.updates == 2
    assert_same(dict(run.model.named_buffers()), {name: expected[name] for name, _ in run.model.named_buffers()})


@pytest.mark.parametrize("order", [("model", "step"), ("step", "model")])
@pytest.mark.parametrize("before", [(1, 2), (1, 2, 3), (1, 2, None)])
def test_a_skip_just_after_resuming(order, before):
    run = Normed(accumulation_steps=2).train(*before)
    saved = through_a_file({"model": run.model.state_dict(), "step": run.step.state_dict()})
    resumed = Normed(seed=1, accumulation_steps=2)
    for name in order:
        getattr(resumed, name).load_state_dict(saved[name])
    resumed.train(None).step.flush()
    assert_same(resumed.state(), Normed(hooked=False, accumulation_steps=2).train(1, 2).state())


def test_weights_loaded_after_the_step_is_built_bring_their_buffers():
    pretrained, run = Normed().train(1, 2).state(), Normed(seed=1)
    run.model.load_state_dict(pretrained)
    assert_same(run.train(None).state(), pretrained)


def test_snapshot_keeps_an_edit():
    run = Normed().train(1)
    run.model[1].reset_running_stats()
    run.hook.snapshot()
    assert run.train(None).model[1].running_var.tolist() == [1] * 4


@pytest.mark.parametrize("new", [None, [1.0, 2.0], [1.0, 2.0, 3.0]])
def test_a_buffer_that_was_replaced(new):
    run = Normed()
    run.model.register_buffer("extra", torch.zeros(2))
    run.model.register_buffer("cache", torch.zeros(1), persistent=False)
    step = OptimizerStep(SGD(run.model.parameters()), hooks=[RestoreBuffers(run.model)])
    run.model.extra, run.model.cache = new and torch.tensor(new), torch.ones(1)
    step(run.loss(None))
    assert run.model.extra.tolist() == [0, 0] and run.model.cache.item() == 1


def test_refusals():
    with pytest.raises(TypeError, match="Module"):
        RestoreBuffers("model")
    optimizer = SGD(nn.Linear(1, 1).parameters())
    with pytest.raises(ValueError, match="needs a model"):
        OptimizerStep(optimizer, hooks=[RestoreBuffers()])
    with pytest.raises(ValueError, match="forward pass first"):
        OptimizerStep(optimizer, hooks=[RestoreBuffers(nn.LazyBatchNorm1d())])
    with pytest.raises(ValueError, match="1 buffers, and the model has 4"):
        Normed().hook.load_state_dict({"buffers": [torch.zeros(1)]})
