import torch
from torch.optim import SGD

from ampstep.compat import profiling
from tests.support import Looking, gradient, make_step, parameter


def test_the_phases_are_labelled_in_order(engine):
    p = parameter([0.0])
    step = make_step(SGD([p]), mode="fp16", engine=engine, accumulation_steps=2, hooks=[Looking()])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(2):
            step(gradient(p, 1))
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    names = [event.name.removeprefix("ampstep.") for event in events if event.name.startswith("ampstep.")]
    assert names == ["backward", "backward", "reduce", "measure", "read", "before_update", "update", "after_update"]


def test_nothing_is_recorded_without_a_profiler(monkeypatch):
    p, labels = parameter([0.0]), []
    monkeypatch.setattr(profiling, "record_function", labels.append)
    assert make_step(SGD([p]), mode="fp32")(gradient(p, 1)).updated and labels == []
