"""Arguments of the wrong kind are refused at construction, with the fix."""

import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from ampstep import EMA, ClipNorm, OptimizerStep

TRUTH_VALUES = [True, False, 1, 0, None, np.True_, np.False_, torch.tensor(True), torch.tensor([False])]


@pytest.mark.parametrize("value", ["no", "False", "", 2, 0.5, [False], np.str_("no"), torch.ones(2, dtype=torch.bool)])
def test_a_flag_refuses_what_is_no_truth_value(value):
    with pytest.raises(TypeError, match="per_group=True or per_group=False"):
        ClipNorm(1.0, per_group=value)
    with pytest.raises(TypeError, match="buffers=True or buffers=False"):
        EMA(0.9, buffers=value)


@pytest.mark.parametrize("value", TRUTH_VALUES)
def test_a_flag_takes_any_truth_value(value):
    assert ClipNorm(1.0, per_group=value).per_group is bool(value)
    model, ema = nn.BatchNorm1d(2), EMA(0.9, buffers=value)
    OptimizerStep(torch.optim.SGD(model.parameters(), lr=1.0), model=model, hooks=[ema], engine="torch")
    assert ("buffers" in ema.state_dict()) is bool(value)


def _step(weight, clip):
    return OptimizerStep(torch.optim.SGD([weight], lr=1.0), clip=clip, engine="torch")


@pytest.mark.parametrize(
    "clip",
    [
        clip_grad_norm_,
        clip_grad_value_,
        lambda: None,
        lambda parameters, limit: None,
        lambda parameters, *, limit: None,
        torch.no_grad()(lambda parameters, limit: None),
    ],
)
def test_a_clip_function_that_cannot_take_the_parameters_alone_is_refused(clip):
    with pytest.raises(TypeError, match=r"max_grad_norm=.*ClipValue.*functools\.partial"):
        _step(nn.Parameter(torch.zeros(1)), clip)


class _Unreadable:
    @property
    def __signature__(self):
        raise ValueError("no signature found")

    def __call__(self, parameters):
        clip_grad_value_(parameters, 1.0)


class _Clips:
    @torch.no_grad()
    def clip(self, parameters, limit=1.0):
        clip_grad_value_(parameters, limit)


@functools.wraps(clip_grad_norm_)
def _supplies_the_limit(*args, **kwargs):
    return clip_grad_norm_(*args, max_norm=1.0, **kwargs)


@pytest.mark.parametrize(
    "clip",
    [
        functools.partial(clip_grad_norm_, max_norm=1.0),
        functools.partial(clip_grad_value_, clip_value=1.0),
        _Unreadable(),
        _Clips().clip,
        _supplies_the_limit,
    ],
    ids=["partial of norm", "partial of value", "no signature", "decorated method", "wrapper"],
)
def test_a_clip_function_that_can_take_the_parameters_alone_clips(clip):
    weight = nn.Parameter(torch.zeros(1))
    assert _step(weight, clip)(5 * weight.sum()).updated
    assert weight.item() == pytest.approx(-1.0)
