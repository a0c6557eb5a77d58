"""`fp32_state_dict` and a fresh step's templates, on several ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from ampstep import CheckpointError, fp32_state_dict
from tests.distributed.support import on
from tests.distributed.test_compact import exact, job
from tests.support import assert_same, through_a_file, whole


def gathered(state):
    return {key: whole(each).clone() for key, each in state.items()}


@pytest.mark.parametrize("kind", [on(2, "ddp"), on(2, "fsdp")])
@pytest.mark.parametrize("bits", [None, (32, 16), (24, 8)], ids=str)
@pytest.mark.parametrize("stop", [0, 2])
def test_either_state_may_be_sharded_or_gathered(kind, bits, stop):
    run = job(kind, bits).train(0, stop)
    model, step = run.model.state_dict(), run.step.state_dict()
    with run.step.fp32_weights():
        expected = {key: each.float() for key, each in gathered(run.model.state_dict()).items()}
    masters = {name: whole(each.float()) for name, each in step["masters"].items()}
    for model_state in (model, gathered(model)):
        for step_state in (step, step | {"masters": masters}):
            found = fp32_state_dict(model_state, step_state)
            assert list(map(type, found.values())) == list(map(type, model_state.values()))
            assert_same(gathered(found), expected)
    if kind == "fsdp":
        on_rank_0, is_first = gathered(model), dist.get_rank() == 0
        assert_same(fp32_state_dict(on_rank_0 if is_first else {}, step), expected if is_first else {})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("bits", [None, (24, 8)], ids=str)
def test_the_weights_of_a_later_update_are_refused(bits):
    run = job("fsdp", bits).train(0, 2)
    step = run.step.state_dict()
    model = run.train(4, 8).model.state_dict()
    for model_state in (model, gathered(model)):
        with pytest.raises(CheckpointError, match=r"other values for .*up\.weight"):
            fp32_state_dict(model_state, step)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("saved_as", ["ddp", "fsdp"])
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize("bits", [None, (32, 16)], ids=str)
def test_8_bit_templates_take_wider_storage_piece_by_piece(saved_as, kind, bits, tmp_path):
    run = job(saved_as, bits).train(0, 2)
    run.save(tmp_path)
    state = {"step": job(kind, (24, 8), seed=1).step.state_dict()}
    assert state["step"]["masters"]["up.weight"].dtype is torch.int8
    dcp.load(state, checkpoint_id=tmp_path)
    for loaded in (state["step"], through_a_file(state["step"], weights_only=False)):
        resumed = job(kind, bits, seed=1).load(tmp_path)
        resumed.step.load_state_dict(loaded)
        assert_same(exact(resumed), exact(run))
