import contextlib
import math
import random

import pytest
from torch.optim import SGD, AdamW

from ampstep import AdaptiveClip, NonFiniteError
from tests.support import assert_same, gradient, make_step, parameter, poisoned, snapshot, through_a_file

both_ways = pytest.mark.parametrize("on_spike", ["clip", "skip"])


def noisy(level, count, deviation=0.2, seed=0):
    generator = random.Random(seed)
    return [level * generator.lognormvariate(0, deviation) for _ in range(count)]


def spikes(clip, norms):
    """The positions of those among `norms` that are clipped or skipped."""
    p = parameter([0.0])
    step = make_step(SGD([p], lr=0), mode="fp32", engine="torch", clip=clip)
    return [index for index, norm in enumerate(norms) if (result := step(gradient(p, norm))).clipped or result.skipped]


def test_clips_to_the_threshold(mode, engine):
    p, clip = parameter([0.0, 0.0], mode), AdaptiveClip(warmup=3)
    step = make_step(SGD([p], lr=1), mode=mode, engine=engine, clip=clip)
    for g in (1, -2, 1):
        assert clip.threshold is None and not step(gradient(p, [g, 0])).clipped
    # The median is 1 and the deviation is at its floor of 0.1, in logarithms.
    assert clip.threshold == pytest.approx(math.exp(0.3))
    result = step(gradient(p, [30, 40]))
    assert result.clipped and result.grad_norm == pytest.approx(50) and step.engine == engine
    assert next(step.named_parameters())[1].tolist() == pytest.approx([-0.6 * math.exp(0.3), -0.8 * math.exp(0.3)])


def test_a_skipped_spike_changes_nothing_and_is_no_error(mode, engine):
    p, clip, advanced = parameter([1.0], mode), AdaptiveClip(warmup=3, on_spike="skip"), []
    optimizer = AdamW([p])
    step = make_step(optimizer, mode=mode, engine=engine, clip=clip, scheduler=advanced.append, on_nonfinite="raise")
    for _ in range(3):
        step(gradient(p, 1))
    before = [snapshot(step, optimizer), step.loss_scale, clip.threshold]
    result = step(gradient(p, 50))
    assert (result.skipped, result.reason, result.grad_norm, result.clipped) == (True, "spike", 50, False)
    assert_same([snapshot(step, optimizer), step.loss_scale, clip.threshold], before)
    statistics = clip.state_dict()
    for loss in (poisoned(gradient(p, 1), p), gradient(p, math.nan)):
        with contextlib.suppress(NonFiniteError):
            step(loss)
    assert step.skips == 3 and clip.state_dict() == statistics and advanced == [1, 2, 3]


def test_the_statistics_by_hand():
    clip = AdaptiveClip(warmup=3, smoothing=0.75, z_threshold=2)
    spikes(clip, [math.exp(level) for level in (0, 1, 9)])
    assert math.log(clip.threshold) == pytest.approx(1 + 2 * 1.4826, abs=1e-5)
    spikes(clip, [math.exp(3)])
    assert math.log(clip.threshold) == pytest.approx(1.5 + 2 * math.sqrt(0.75 * (1.4826**2 + 0.25 * 4)), abs=1e-5)


@both_ways
@pytest.mark.parametrize("level", [1e-6, 1.0, 1e12])
@pytest.mark.parametrize("deviation", [0.01, 0.2, 0.6])
def test_finds_every_spike_and_little_else_at_any_level(on_spike, level, deviation):
    norms, planted = noisy(level, 400, deviation), range(3, 400, 20)
    for index in planted:
        norms[index] *= 100
    found = set(spikes(AdaptiveClip(on_spike=on_spike), norms))
    assert found >= set(planted[2:]) and min(found) >= 25 and len(found - set(planted)) <= 10


@both_ways
def test_a_spike_leaves_the_threshold_where_it_was(on_spike):
    clean, spiked = AdaptiveClip(on_spike=on_spike), AdaptiveClip(on_spike=on_spike)
    norms = noisy(1, 60)
    spikes(clean, norms)
    spikes(spiked, [*norms[:40], 1e30, 1e3, 1e30, 1e3, *norms[40:]])
    assert spiked.threshold == clean.threshold


def test_zero_and_freak_low_norms_do_not_blind_it():
    assert spikes(AdaptiveClip(), [0] * 30 + [1] * 30 + [0] * 30 + [1e-15, 1, 2]) == [92]


@both_ways
def test_follows_a_lasting_rise(on_spike):
    norms = [*noisy(1, 50, 0.05), *noisy(100, 50, 0.05), 300]
    assert spikes(AdaptiveClip(on_spike=on_spike), norms) == [50, 51, 52, 53, 54, 100]


@both_ways
def test_is_soon_watchful_again_after_a_fall_or_a_burst(on_spike):
    assert spikes(AdaptiveClip(on_spike=on_spike), [100] * 50 + [1] * 10 + [5]) == [60]
    assert spikes(AdaptiveClip(on_spike=on_spike), [1] * 50 + [1000] * 6 + [1] * 10 + [5]) == [50, 51, 52, 53, 54, 66]


def test_follows_a_drift_and_a_rise_in_noise():
    drift = [norm * 1.01**index for index, norm in enumerate(noisy(1, 400))]
    assert len(spikes(AdaptiveClip(on_spike="skip"), drift)) <= 20
    louder = spikes(AdaptiveClip(on_spike="skip"), noisy(1, 100, 0.02) + noisy(1, 400, 1.0))
    assert len([index for index in louder if index >= 200]) <= 6


def test_a_huge_z_threshold_never_clips():
    assert spikes(AdaptiveClip(z_threshold=1e9), [1] * 30 + [1e30]) == []


@both_ways
@pytest.mark.parametrize("stop", [10, 30, 42])
def test_resume_is_exact(on_spike, stop):
    def run(norms, saved=None):
        p = parameter([0.0])
        step = make_step(SGD([p]), mode="fp32", clip=AdaptiveClip(on_spike=on_spike))
        if saved is not None:
            step.load_state_dict(saved)
        return [(r.clipped, r.reason) for r in (step(gradient(p, norm)) for norm in norms)], step

    norms = noisy(1, 40) + noisy(30, 20)
    first, step = run(norms[:stop])
    assert first + run(norms[stop:], through_a_file(step.state_dict()))[0] == run(norms)[0]


@pytest.mark.parametrize(
    "options", [{"z_threshold": 0}, {"smoothing": 1}, {"warmup": 0}, {"on_spike": "drop"}, {"patience": 1.5}]
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        AdaptiveClip(**options)
