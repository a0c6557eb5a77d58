"""A fresh compact step offers `torch.distributed.checkpoint` compact tensors, and still loads any storage."""

import copy
from functools import partial

import pytest
import torch
from torch.optim import Adagrad, AdamW

from tests.checkpoint import fixture_run as fixture
from tests.compact.support import FORMATS, Run, name_of, random_values
from tests.compact.test_checkpoints import loaded, saved
from tests.compact.test_memory import SIZE, TENSORS, _small_packs, build  # noqa: F401
from tests.memory import Alive
from tests.support import assert_same, through_a_file

dcp = pytest.importorskip("torch.distributed.checkpoint")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def parts(run):
    return {"model": run.model, "step": run.step}


@pytest.mark.cpu_only
def test_loading_24_8_takes_at_most_9_bytes(tmp_path):
    trained, _, feed = build((24, 8))
    feed()
    dcp.save({"step": trained}, checkpoint_id=tmp_path)
    with Alive(TENSORS * SIZE) as alive:
        step, _, _ = build((24, 8))
        dcp.load({"step": step}, checkpoint_id=tmp_path)
    assert step.updates == 1 and alive.per_parameter() <= 9


@pytest.mark.parametrize("source", [None, (32, 32), (32, 16), (24, 8)], ids=name_of)
@pytest.mark.parametrize("target", [None, *FORMATS], ids=name_of)
@pytest.mark.parametrize("kind", [AdamW, partial(Adagrad, initial_accumulator_value=0.3)], ids=["AdamW", "Adagrad"])
@pytest.mark.parametrize("stop", [0, 2])
def test_it_loads_what_a_file_would_give(source, target, kind, stop, tmp_path):
    run = Run(random_values(), source, kind, engine="torch")
    run.set_masters(*random_values(seed=2))
    dcp.save(parts(run.train(0, stop)), checkpoint_id=tmp_path)
    found, expected = (Run(random_values(seed=1), target, kind, engine="torch") for _ in range(2))
    dcp.load(parts(found), checkpoint_id=tmp_path)
    if target == (16, 16):  # It offers no tensors for masters, and its weights are the saved ones.
        return assert_same(found.everything()[2], loaded(expected, saved(run)).everything()[2])
    assert_same(found.everything(), loaded(expected, saved(run)).everything())


@pytest.mark.parametrize(("version", "bits"), [(1, None), (2, (32, 16)), (2, (24, 8))], ids=str)
def test_it_loads_earlier_versions(version, bits, tmp_path):
    state = torch.load(fixture.path_of(version, "bf16-master", bits), weights_only=True)
    dcp.save(state, checkpoint_id=tmp_path)
    found, expected = (fixture.FixtureRun("bf16-master", "torch", (24, 8)) for _ in range(2))
    dcp.load(parts(found), checkpoint_id=tmp_path)
    for name, part in parts(expected).items():
        part.load_state_dict(state[name])
    assert_same(found.step.state_dict(), expected.step.state_dict())


@pytest.mark.parametrize("duplicate", [through_a_file, copy.deepcopy])
def test_a_copy_of_a_fresh_state_has_plain_tensors(duplicate):
    state = duplicate(Run(random_values(), (24, 8)).step.state_dict())
    tensors = [state["masters"]["0"], *state["optimizer_state"]["0"]["tensors"].values()]
    assert [(type(each), each.element_size()) for each in tensors] == [(torch.Tensor, 1)] * 3


def test_a_fresh_state_is_saved_in_the_background_and_loaded_in_inference_mode(tmp_path):
    run, resumed = Run(random_values(), (32, 16)), Run(random_values(seed=1), (24, 8))
    run.set_masters(*(each.bfloat16().float() * (1 + 2**-9) for each in map(torch.sign, random_values())))
    dcp.async_save(parts(run), checkpoint_id=tmp_path).result()
    with torch.inference_mode():
        dcp.load(parts(resumed), checkpoint_id=tmp_path)
    assert_same(resumed.masters(), run.masters())
    assert resumed.train(0, 1).step.updates == 1
