"""`model.state_dict()` and `optimizer.state_dict()` are a whole checkpoint of the masters."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.optim import SGD, AdamW, NAdam

from ampstep import CheckpointError, OptimizerStep, cast_model, fp32_state_dict
from tests.support import assert_same, gradient, parameter, through_a_file, without_masters

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
each_storage = pytest.mark.parametrize("storage", [None, "32/32", "24/8"])
KINDS = {"SGD": SGD, "AdamW": partial(AdamW, weight_decay=0), "momentum": partial(SGD, momentum=0.5), "NAdam": NAdam}


class Job:
    """Two weights, of which the second is idle until it is asked for."""

    def __init__(self, kind="AdamW", storage=None, start=(1.0, 1.003), dtype=torch.bfloat16, has_step=True):
        self.model = cast_model(nn.ParameterList(parameter([value] * 4) for value in start), dtype)
        self.optimizer, self.storage = KINDS[kind](self.model.parameters(), lr=2e-4), storage
        self.step = self.build_step() if has_step else None

    def build_step(self):
        self.step = OptimizerStep(self.optimizer, self.model, storage=self.storage, loss_scale=1.0)
        return self.step

    def train(self, updates=5, both=False):
        for _ in range(updates):
            self.step(sum(gradient(each, 1) for each in (self.model if both else self.model[:1])))
        return self

    def save(self):
        return through_a_file({"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()})

    def load(self, saved, order=("model", "optimizer")):
        for name in order:
            self.build_step() if name == "step" else getattr(self, name).load_state_dict(saved[name])
        return self

    def masters(self):
        with self.step.fp32_weights():
            return copy.deepcopy(self.model.state_dict())


ORDERS = [("step", "model", "optimizer"), ("step", "optimizer", "model"), ("model", "optimizer", "step")]


@each_storage
@pytest.mark.parametrize("order", [*ORDERS, ("optimizer", "step", "model")], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_eight_jobs_keep_all_of_their_movement(storage, order, dtype, caplog):
    job = Job("SGD", storage and storage.replace("24", "32" if dtype is torch.float16 else "24"), dtype=dtype).train()
    for _ in range(7):
        job = Job("SGD", job.storage, (5.001, 5.001), dtype, has_step=False).load(job.save(), order).train()
    found = [each.mean().item() for each in job.masters().values()]
    assert found == pytest.approx([0.992, 1.003], abs=5e-5 if storage == "24/8" else 2e-6)
    assert not [each for each in caplog.messages if "saves nothing" not in each]


@pytest.mark.parametrize("storage", [None, "32/32"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("order", ORDERS[:2], ids=str)
@pytest.mark.parametrize("is_step_gone", [False, True])
def test_a_resume_is_exact_with_an_idle_parameter(storage, kind, order, is_step_gone):
    first, straight = Job(kind, storage).train(), Job(kind, storage).train()
    first.step = None if is_step_gone else first.step
    resumed = Job(kind, storage, (5.001, 5.001), has_step=False).load(first.save(), order)
    assert_same(resumed.train(3, both=True).masters(), straight.train(3, both=True).masters())
    assert_same(resumed.save(), straight.save())


@pytest.mark.parametrize("kind", KINDS)
def test_torchs_own_class_loads_it_and_trains_and_its_stale_masters_are_dropped(kind, caplog):
    saved = Job(kind).train().save()
    stock, reference = (Job(kind, dtype=torch.bfloat16, has_step=False) for _ in range(2))
    stock.load(saved)
    reference.load(saved | {"optimizer": without_masters(copy.deepcopy(saved["optimizer"]))})
    for job in (stock, reference):
        job.optimizer.param_groups[0]["lr"] = 0.125
        sum(gradient(each, 1) for each in job.model).backward()
        job.optimizer.step()
    assert_same(stock.model.state_dict(), reference.model.state_dict())
    again = Job(kind).load(stock.save())
    assert_same(again.masters(), {name: each.float() for name, each in stock.model.state_dict().items()})
    assert again.train(1).step.updates == 1 and caplog.messages == []


@each_storage
@pytest.mark.parametrize("order", ORDERS, ids=str)
def test_an_fp32_run_gets_the_masters_values(storage, order):
    job = Job("SGD", storage).train()
    wide = Job("SGD", start=(1.0, 5.0), dtype=torch.float32, has_step=False).load(job.save(), order)
    assert_same(wide.masters(), job.masters())


@each_storage
def test_fp32_state_dict_takes_it_in_place_of_a_steps_state(storage):
    job = Job(storage=storage, start=(1.0, 1.0)).train()
    saved = job.save()
    assert_same(fp32_state_dict(saved["model"], saved["optimizer"]), job.masters())
    with pytest.raises(CheckpointError, match="other values for 0"):
        fp32_state_dict(saved["model"] | {"0": saved["model"]["0"] * 2}, saved["optimizer"])
    with pytest.raises(CheckpointError, match="optimizer's state without masters"):
        fp32_state_dict(saved["model"], without_masters(saved["optimizer"]))


def test_the_steps_own_checkpoint_has_them_once():
    state = Job().train().step.state_dict()
    assert state["run"][1]["optimizers"][0]["extras"] == {}
    assert state["optimizer_state"]["0"]["rest"][1]["order"] == ["step", "exp_avg", "exp_avg_sq"]


def test_asking_for_the_learning_rate_copies_no_master():
    job = Job().train()
    master = job.optimizer.state_dict()["state"][0]["master"]["step"]
    assert master.data_ptr() == next(job.step.named_parameters())[1].data_ptr()


def through_the_helpers(job, new, folder, options, planner=None):
    dcp.save(
        dict(zip("mo", get_state_dict(job.model, job.optimizer, options=options), strict=True)), checkpoint_id=folder
    )
    state = dict(zip("mo", get_state_dict(new.model, new.optimizer, options=options), strict=True))
    dcp.load(state, checkpoint_id=folder, planner=planner)
    set_state_dict(new.model, new.optimizer, model_state_dict=state["m"], optim_state_dict=state["o"], options=options)
    return new


@each_storage
@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
@pytest.mark.parametrize("flatten", [False, True])
def test_torchs_helpers_for_distributed_checkpoints(storage, kind, flatten, tmp_path, caplog):
    if flatten and torch.__version__ < "2.10":
        pytest.skip("this torch cannot flatten nested state")
    options, job = StateDictOptions(flatten_optimizer_state_dict=flatten), Job(kind, storage).train(both=True)
    for number in range(7):
        new = through_the_helpers(job, Job(kind, storage, (5.001, 5.001)), tmp_path / str(number), options)
        assert_same(new.save(), job.save())
        job = new.train(both=True)
    found = [each.mean().item() for each in job.masters().values()]
    assert found == pytest.approx([0.992, 0.995], abs=4e-4 if storage == "24/8" else 2e-6)
    assert not [each for each in caplog.records if each.name == "ampstep"]


@each_storage
def test_the_helpers_with_an_idle_parameter(storage, tmp_path):
    """torch itself refuses a checkpoint without state for some parameter, unless it is told to load a part."""
    job, planner = Job(storage=storage).train(), dcp.DefaultLoadPlanner(allow_partial_load=True)
    new = through_the_helpers(job, Job(storage=storage, start=(5.001, 1.003)), tmp_path, None, planner)
    assert_same(new.masters(), job.masters())
    assert_same(new.save()["optimizer"]["state"][0], job.save()["optimizer"]["state"][0])


@pytest.mark.cpu_only
def test_an_optimizer_that_loads_its_state_in_its_own_way(monkeypatch):
    monkeypatch.setitem(KINDS, "8-bit", partial(pytest.importorskip("bitsandbytes").optim.AdamW8bit, weight_decay=0))
    job = Job("8-bit").train()
    assert_same(Job("8-bit", start=(5.001, 5.001)).load(job.save()).masters(), job.masters())
