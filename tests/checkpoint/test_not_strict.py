"""Loading when schedulers, the clipper or hooks have come or gone."""

import pytest
from torch.optim.lr_scheduler import StepLR

from ampstep import EMA, AdaptiveClip, CheckpointError, History
from tests.checkpoint.runs import CountSkips, Run
from tests.support import assert_same, mlp


def test_the_others_load_the_new_start_fresh_and_the_differences_are_logged(mode, caplog):
    run = Run(mode).train(0, 7)
    saved, history, ema = run.save(), History(), EMA(0.8)
    changed = Run(mode, seed=1, hooks=[history, ema], clip=None, scheduler=lambda optimizer: StepLR(optimizer, 5))
    before = changed.observed()
    with pytest.raises(CheckpointError, match="strict=False"):
        changed.step.load_state_dict(saved["step"])
    assert_same(changed.observed(), before)
    changed.step.load_state_dict(saved["step"], strict=False)
    for part in ("masters", "counters"):
        assert_same(changed.load(saved, ["model"]).observed()[part], run.observed()[part])
    assert_same(ema.state_dict(), run.ema.state_dict())
    assert (history.points, changed.scheduler.last_epoch) == ((), 0)
    assert caplog.messages == [
        "Loaded with strict=False. New, and so starting fresh: scheduler0:StepLR, hook0:History. Only in the "
        "checkpoint, and so left out: scheduler0:CosineAnnealingLR, clip0:AdaptiveClip, hook1:CountSkips."
    ]
    assert changed.train(7, 9).step.updates == 3


def test_hooks_of_one_class_match_in_order():
    old, new = [EMA(0.1), EMA(0.9)], [EMA(0.1), EMA(0.9), EMA(0.5)]
    saved = Run(hooks=old).train(0, 9).save()
    Run(hooks=[CountSkips(), *new]).step.load_state_dict(saved["step"], strict=False)
    assert_same([each.state_dict() for each in new[:2]], [each.state_dict() for each in old])
    assert new[2].state_dict()["started"] == []


def test_with_no_difference_nothing_is_logged_and_the_rest_must_still_fit(caplog):
    saved = Run().train(0, 3).save()
    Run(clip=AdaptiveClip()).step.load_state_dict(saved["step"], strict=False)
    assert caplog.messages == []
    with pytest.raises(CheckpointError, match="sizes"):
        Run(model=mlp()[:2]).step.load_state_dict(saved["step"], strict=False)
