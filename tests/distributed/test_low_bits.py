"""Low bits on several ranks: replicas get the same ones, and each shard gets its own."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)

from ampstep import OptimizerStep, cast_model, fp32_state_dict
from tests.distributed.support import as_lists, batch, data_ranks, net, on, wrap
from tests.support import assert_same, through_a_file, whole

each_storage = pytest.mark.parametrize("storage", [None, "32/32", "24/8"])


class Job:
    def __init__(self, wrapper, storage=None, seed=0, lr=1e-4, frozen=False):
        model = cast_model(net(seed=seed), torch.bfloat16)
        model.first.requires_grad_(not frozen)
        self.model, self.share = wrap(model, wrapper), data_ranks(wrapper)[0]
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=lr, weight_decay=0)
        self.step = OptimizerStep(self.optimizer, self.model, storage=storage)

    def train(self, updates=2):
        for index in range(updates):
            with self.step.autocast():
                self.step(self.model(batch(index, self.share)).float().square().mean())
        return self

    def masters(self):
        with self.step.fp32_weights():
            return [whole(each) for each in self.model.parameters()]

    def states(self, options=None):
        return dict(zip("mo", get_state_dict(self.model, self.optimizer, options=options), strict=True))

    def load(self, state, options=None):
        set_optimizer_state_dict(self.model, self.optimizer, state["o"], options=options)
        set_model_state_dict(self.model, state["m"], options=options)
        return self


def assert_are_those_of(found, seed, storage):
    error = {None: 0, "32/32": 2**-23, "24/8": 2**-15}[storage]
    torch.testing.assert_close(found, [each.detach() for each in net(seed=seed).parameters()], rtol=error, atol=0)


@each_storage
@pytest.mark.parametrize("frozen", [on(2, False), on(2, True)])
def test_replicas_that_were_cast_from_other_seeds_take_rank_0s_low_bits(storage, frozen):
    job = Job("ddp", storage, seed=dist.get_rank(), lr=0, frozen=frozen).train()
    job.model.requires_grad_(True)
    assert_are_those_of(job.train().masters(), 0, storage)
    job.optimizer.param_groups[0]["lr"] = 1e-3
    return as_lists(job.train().masters())


@each_storage
@pytest.mark.ranks(2)
def test_replicas_stay_equal_if_one_rank_loads_fp32_weights_and_sends_their_16_bits(storage):
    job = Job("ddp", storage, lr=0).train()
    if dist.get_rank() == 0:
        job.model.module.load_state_dict(net(seed=5).state_dict())
    for each in job.model.parameters():
        dist.broadcast(each.data, 0)
    assert_are_those_of(job.train().masters(), 5, storage)


@each_storage
@pytest.mark.parametrize("wrapper", [on(2, "fsdp"), on(2, "tp"), on(4, "hsdp")])
def test_each_shard_gets_its_part_of_the_casts_low_bits(wrapper, storage):
    assert_are_those_of(Job(wrapper, storage, lr=0).train().masters(), 0, storage)


@pytest.mark.ranks(4)
def test_replicated_shards_take_no_low_bits_if_only_some_have_them():
    job = Job("hsdp", seed=dist.get_rank(), lr=0)
    for weight, source in zip(job.model.parameters(), Job("hsdp").model.parameters(), strict=True):
        weight.to_local().data.copy_(source.to_local().data)
    assert_same(job.train().masters(), [each.detach().bfloat16().float() for each in net().parameters()])


@each_storage
@pytest.mark.parametrize("wrapper", [on(2, "ddp"), on(2, "fsdp")])
@pytest.mark.parametrize("way", ["torch.save", "dcp", "dcp, flat", "whole", "whole, from rank 0"])
def test_the_optimizers_state_carries_them(wrapper, storage, way, tmp_path):
    if "flat" in way and torch.__version__ < "2.10":
        pytest.skip("this torch cannot flatten nested state")
    job, new = Job(wrapper, storage).train(), Job(wrapper, storage, seed=1)
    options = StateDictOptions(
        full_state_dict="whole" in way, broadcast_from_rank0="rank 0" in way, flatten_optimizer_state_dict="flat" in way
    )
    if way == "torch.save":
        model, optimizer = through_a_file([job.model.state_dict(), job.optimizer.state_dict()], weights_only=False)
        new.optimizer.load_state_dict(optimizer)
        new.model.load_state_dict(model)
    elif "dcp" in way:
        dcp.save(job.states(options), checkpoint_id=tmp_path)
        dcp.load(state := new.states(options), checkpoint_id=tmp_path)
        new.load(state, options)
    else:
        state = through_a_file(job.states(options))
        assert_same(list(fp32_state_dict(state["m"], state["o"]).values()), job.masters())
        new.load({"m": {}, "o": {}} if "rank 0" in way and dist.get_rank() else state, options)
    assert_same(new.masters(), job.masters())
    if storage != "24/8":  # Its rounding noise goes by the step's own count.
        assert_same(new.train().masters(), job.train().masters())
    return as_lists(new.train().masters())


@pytest.mark.ranks(2)
def test_a_sharded_optimizers_masters_load_on_one_process(tmp_path):
    job, new = Job("fsdp").train(), Job("none", "32/32", seed=1)
    dcp.save(job.states(), checkpoint_id=tmp_path)
    dcp.load(state := new.states(), checkpoint_id=tmp_path)
    assert_same(new.load(state).masters(), job.masters())
