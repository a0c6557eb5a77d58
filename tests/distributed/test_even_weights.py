"""Where gradients mix in the backward pass, ranks exchange their weights once per window while those are equal."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from ampstep import UnsupportedError
from ampstep.distributed import host, reference
from tests.distributed.support import as_lists, both_wrappers, vector_step, whole_weights


def feed(wrapper, model, step, g, weight):
    """DDP exchanges weights only for a backward pass that may mix gradients, as the user's own may."""
    if wrapper == "fsdp":
        return step(model(g), weight=weight)

    def backward(scale):
        (scale * (loss := model(g))).backward()
        return loss

    return step.custom_backward(backward, weight=weight)


def window(wrapper, model, step, weights):
    """`weights` has a pair for each micro-batch. Checks the update by hand, and returns the number of exchanges."""
    rank, before, exchanges, largest = dist.get_rank(), whole_weights(step)[0][0].item(), [], host.largest
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host, "largest", lambda *arguments: exchanges.append(1) or largest(*arguments))
        for index, pair in enumerate(weights):
            result = feed(wrapper, model, step, 1 + index + 8 * rank, pair[rank])
    total = sum(map(sum, weights))
    mean = sum(pair[rank] * (1 + index + 8 * rank) for index, pair in enumerate(weights) for rank in (0, 1)) / total
    assert result.updated and result.weight == pytest.approx(total)
    assert before - whole_weights(step)[0][0].item() == pytest.approx(mean, rel=1e-5)
    return len(exchanges)


def started(wrapper):
    model, step = vector_step(wrapper, 2, accumulation_steps=3)
    for _ in range(3):
        feed(wrapper, model, step, 1, 1)
    return model, step


@both_wrappers
@pytest.mark.parametrize("later", [(2, 2), (5, 2), (2, 0.5), (0, 2), (0, 0), (3e6, 3e6), (1, 3)], ids=str)
def test_one_exchange_until_a_weight_differs_and_every_update_is_right(wrapper, later):
    model, step = started(wrapper)
    even, surprise = [(2, 2)] * 3, [(2, 2), later, (2, 2)]
    counts = [window(wrapper, model, step, each) for each in (even, [(1e30, 1e30)] * 3, surprise, even, even)]
    assert counts == [1, 1, 1, 1 if later == (2, 2) else 3, 1]


@both_wrappers
def test_a_window_that_begins_uneven_exchanges_throughout(wrapper):
    model, step = started(wrapper)
    assert window(wrapper, model, step, [(1, 2), (1e40, 1), (1, 1)]) == 3


@both_wrappers
def test_the_first_window_takes_nothing_for_granted(wrapper):
    model, step = vector_step(wrapper, 2, accumulation_steps=2)
    for weight in (1, 1e40):
        result = feed(wrapper, model, step, 3, weight)
    assert result.updated and whole_weights(step)[0].tolist() == [-3, -3]


@pytest.mark.ranks(2)
def test_ddp_exchanges_again_after_a_micro_batch_that_mixes_nothing():
    (model, step), rank = started("ddp"), dist.get_rank()
    feed("ddp", model, step, 1, 1)
    step(model(2), weight=1 + 4 * rank)
    feed("ddp", model, step, 3, 1)
    assert whole_weights(step)[0].tolist() == pytest.approx([-1 - (2 + 12 + 6) / 10] * 2)


@both_wrappers
@pytest.mark.parametrize("stop", [0, 1, 2])
def test_resume_is_exact(wrapper, stop):
    def trained(resumes):
        model, step = started(wrapper)
        for index, weight in enumerate([3, 7 + dist.get_rank(), 11]):
            if resumes and index == stop:
                state, weights = step.state_dict(), model.state_dict()
                step.discard()
                model, step = vector_step(wrapper, 2, accumulation_steps=3)
                model.load_state_dict(weights)
                step.load_state_dict(state)
            result = feed(wrapper, model, step, [0.3, 1.7], weight)
        return result.grad_norm, result.loss, as_lists(whole_weights(step))

    assert trained(True) == trained(False)


@pytest.mark.ranks(2)
def test_constants_on_all_ranks_need_no_exchange():
    model, step = started("fsdp")
    for _ in range(2):
        step(model(4))
        step(torch.zeros(()), weight=0)
        assert step(torch.zeros(()), weight=0).updated
        window("fsdp", model, step, [(1, 1)] * 3)
    assert whole_weights(step)[0].tolist() == [-21, -21]


@pytest.mark.ranks(2)
def test_a_rank_that_is_alone_with_its_constant_gives_up_waiting():
    model, step = started("fsdp")
    step(model(4))
    if dist.get_rank() == 1:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(UnsupportedError, match="loss of any batch"):
            patch.setattr(reference, "PATIENCE", timedelta(seconds=0.2))
            step(torch.zeros(()), weight=0)
    step(model(4))
    assert step(model(4)).updated and whole_weights(step)[0].tolist() == [-5, -5]
