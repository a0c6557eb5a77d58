"""A drop-in optimizer on several ranks, beside torch's class on one process that sees all their batches."""

import math
from operator import is_

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer

import ampstep
from ampstep import UnsupportedError, cast_model
from tests import cuda_standin
from tests.distributed.support import Collectives, as_lists, batch, data_ranks, net, on, squared_error, wrap
from tests.support import assert_same, through_a_file, whole

each_storage = pytest.mark.parametrize("storage", [None, "24/8", "24/4"])


class Job:
    def __init__(self, wrapper, dtype=torch.bfloat16, kind="AdamW", order=1, seed=0, **options):
        self.model, self.share = wrap(cast_model(net(seed=seed), dtype), wrapper), data_ranks(wrapper)[0]
        parameters = list(self.model.parameters())[::order]
        self.optimizer = getattr(ampstep.optim, kind)(parameters, **{"lr": 1e-3} | options)

    def backward(self, index):
        self.optimizer.zero_grad()
        x = batch(index, self.share).to(next(self.model.parameters()).dtype)
        (loss := squared_error(self.model(x), x)).backward()
        return loss

    def train(self, *indices):
        for index in indices:
            self.backward(index)
            self.optimizer.step()
        return self

    def masters(self):
        with self.optimizer.fp32_weights():
            return [whole(each) for each in self.model.parameters()]

    def states(self, options=None):
        return dict(zip("mo", get_state_dict(self.model, self.optimizer, options=options), strict=True))

    def load(self, state):
        set_state_dict(self.model, self.optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        return self


@each_storage
@pytest.mark.parametrize("has_hook", [on(2, False), on(2, True)])
def test_replicas_stay_equal_whatever_their_seeds_and_the_order_of_their_parameters(storage, has_hook):
    job = Job("ddp", storage=storage, seed=dist.get_rank(), order=1 - 2 * dist.get_rank(), max_grad_norm=0.1)
    if has_hook and dist.get_backend() == "nccl":
        job.model.register_comm_hook(None, bf16_compress_hook)
    elif has_hook:
        job.model.register_comm_hook(None, _halving_hook)
    job.train(0, 1, 2).backward(3)
    with Collectives() as collectives:
        job.optimizer.step()
    assert not collectives.seen
    return as_lists(job.masters())


@each_storage
@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["AdamW", "Adafactor", "NAdam", "LBFGS"])
@pytest.mark.parametrize("find_unused_parameters", [False, True])
def test_ddp_goes_on_averaging_after_masters_were_swapped_in(kind, storage, find_unused_parameters):
    """The torch engine swaps them in at each update, and one rank does so to save the model."""
    job = Job("none")
    job.model, job.share = wrap(job.model, "ddp", find_unused_parameters=find_unused_parameters), dist.get_rank()
    plain = getattr(torch.optim, kind)(job.model.parameters(), lr=1e-2)
    job.optimizer = ampstep.optim.wrap(plain, storage=None if kind == "LBFGS" else storage, engine="torch")

    def closure():
        loss = job.backward(1).detach()
        dist.all_reduce(loss)
        return loss

    parameters = list(job.model.parameters())
    for _ in range(3):
        job.optimizer.step(closure)
        if dist.get_rank() == 0:
            assert {each.dtype for each in job.masters()} == {torch.float32}
    assert all(map(is_, job.model.parameters(), parameters)) and set(plain.state) <= set(parameters)
    assert all(
        not torch.equal(p, start.bfloat16())
        for p, start in zip(parameters[::2], list(net().parameters())[::2], strict=True)
    )
    return as_lists(job.masters())


def _halving_hook(_, bucket):
    return dist.all_reduce(bucket.buffer().div_(4), async_op=True).get_future().then(lambda done: done.value()[0])


@each_storage
@pytest.mark.parametrize("counts", [on(2, (2, 4)), on(2, (4, 1)), on(2, (0, 3))], ids=str)
def test_replicas_are_equal_after_join_and_stay_so(storage, counts):
    job = Job("ddp", kind="SGD", storage=storage, momentum=0.9 * (0 not in counts))
    for _ in range(2):
        with Join([job.model]):
            job.train(*range(counts[dist.get_rank()]))
        job.train(7)
    return as_lists(job.masters())


@pytest.mark.parametrize("wrapper", [on(2, "ddp"), on(2, "fsdp"), on(2, "tp"), on(4, "hsdp"), on(4, "fsdp+tp")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_norm_and_the_clip_are_global(wrapper, dtype, engine):
    job, plain = Job(wrapper, dtype, "SGD", lr=0.1, max_grad_norm=0.1, engine=engine), net()
    before, shares = job.masters(), data_ranks(wrapper)[1]
    (sum(squared_error(plain(x := batch(0, share)), x) for share in range(shares)) / shares).backward()
    norm, error = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1).item(), 0.03 if dtype.itemsize == 2 else 1e-4
    after = job.train(0).masters()
    assert job.optimizer.grad_norm == pytest.approx(norm, rel=error)
    for start, end, p in zip(before, after, plain.parameters(), strict=True):
        assert (end - start + 0.1 * p.grad).norm() <= 3 * error * 0.1 * p.grad.norm() + 1e-7
    return as_lists(after)


@each_storage
@pytest.mark.ranks(2)
def test_one_shards_nan_skips_on_all_ranks(storage):
    job = Job("fsdp", storage=storage).train(0)
    before = job.masters()
    job.backward(1)
    if dist.get_rank() == 1:
        job.model.up.weight.grad.to_local()[0, 0] = math.nan
    job.optimizer.step()
    assert job.optimizer.skips == 1
    assert_same(job.masters(), before)


def save(wrapper, storage, folder):
    job = Job(wrapper, storage=storage).train(0, 1)
    dcp.save(job.states(), checkpoint_id=folder)
    return as_lists(job.masters()), as_lists(job.train(2, 3).masters())


def resume(wrapper, storage, folder):
    job = Job(wrapper, storage=storage, seed=1)
    dcp.load(state := job.states(), checkpoint_id=folder)
    return as_lists(job.load(state).masters()), as_lists(job.train(2, 3).masters())


@each_storage
@pytest.mark.parametrize(("wrapper", "ranks"), [("ddp", 2), ("fsdp", 2), ("fsdp", 4), ("fsdp", 1)])
def test_a_distributed_checkpoint_of_2_ranks(wrapper, storage, ranks, pool, tmp_path):
    arguments = {"wrapper": wrapper, "storage": storage, "folder": str(tmp_path)}
    saved, went_on = pool(2).run(save, **arguments)[0]
    for loaded, goes_on in pool(ranks).run(resume, **arguments):
        assert loaded == saved and goes_on != saved
        assert goes_on == went_on or ranks != 2


@pytest.mark.parametrize("storage", [None, "24/8", "24/4", "24/32", "16/8"])
@pytest.mark.parametrize("wrapper", [on(2, "fsdp"), on(2, "ddp")])
@pytest.mark.parametrize("is_broadcast", [False, True])
@pytest.mark.every_case
def test_a_whole_state(storage, wrapper, is_broadcast):
    job = Job(wrapper, storage=storage).train(0, 1)
    saved = through_a_file(job.states(StateDictOptions(full_state_dict=True)))
    if is_broadcast and dist.get_rank():
        saved = {"m": {}, "o": {}}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=is_broadcast)
    resumed = Job(wrapper, storage=storage, seed=1)
    set_model_state_dict(resumed.model, saved["m"], options=options)
    set_optimizer_state_dict(resumed.model, resumed.optimizer, saved["o"], options=options)
    assert_same(resumed.train(2).masters(), job.train(2).masters())


@pytest.mark.skipif(cuda_standin.is_installed(), reason="there FSDP1 gives NaN with torch's own optimizer too")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_trains_and_is_refused_the_clip(use_orig_params):
    device, plain, x = torch.get_default_device(), net(), batch(0, 0)
    model = FullyShardedDataParallel(net(), device_id=device, use_orig_params=use_orig_params)
    for each, module in ((model, ampstep.optim), (plain, torch.optim)):
        optimizer = module.AdamW(each.parameters())
        squared_error(each(x), x).backward()
        optimizer.step()
    torch.testing.assert_close(model(x), plain(x))
    with pytest.raises(UnsupportedError, match="max_grad_norm cannot work under FSDP1"):
        ampstep.optim.AdamW(model.parameters(), max_grad_norm=1.0).step()


@pytest.mark.ranks(2)
def test_zero_redundancy_trains_and_is_refused_the_clip():
    job, expected = Job("ddp"), Job("ddp").train(0, 1)
    job.optimizer = ZeroRedundancyOptimizer(job.model.parameters(), ampstep.optim.AdamW, lr=1e-3)
    assert_same(list(job.train(0, 1).model.parameters()), list(expected.model.parameters()))
    job.optimizer = ZeroRedundancyOptimizer(job.model.parameters(), ampstep.optim.AdamW, max_grad_norm=1.0)
    with pytest.raises(UnsupportedError, match="max_grad_norm cannot work under .*Zero"):
        job.train(2)
