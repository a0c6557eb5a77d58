"""The private attributes of DDP, FSDP and DTensor that the package touches, one function a test."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel.distributed import _MixedPrecision

from ampstep.compat import distributed_internals as internals
from ampstep.compat import torch_internals as core
from tests.distributed.support import Collectives, as_lists, batch, net, wrap

pytestmark = pytest.mark.ranks(2)


def own_loss(model):
    return model(batch(0, dist.get_rank())).mean()


def test_local_is_the_shard_itself_and_gathered_the_whole():
    plain, sharded = net().first.weight, wrap(net(), "fsdp").first.weight
    assert core.is_dtensor(sharded) and not core.is_dtensor(plain)
    assert core.local(plain) is plain and core.gathered(plain) is plain
    assert torch.equal(core.local(sharded), plain.chunk(2)[dist.get_rank()])
    core.local(sharded).detach().add_(1)
    assert torch.equal(core.gathered(sharded), plain + 1)


def test_set_data_swaps_the_shard_and_its_dtype_and_get_data_undoes_it():
    weight = wrap(net("bf16-master"), "fsdp").first.weight
    shard, master, kept = core.local(weight), weight.detach().float(), core.get_data(weight)
    core.set_data(weight, master)
    with torch.no_grad():
        weight.fill_(257)
    assert core.local(torch.zeros_like(weight)).dtype is (weight * 2).dtype is torch.float32
    assert master.full_tensor().unique().tolist() == [257]
    core.set_data(weight, kept)
    assert core.local(weight) is shard and (weight * 2).dtype is torch.bfloat16 and shard.max() < 1


def test_wrappers_are_told_apart():
    tests = [internals.is_fsdp1, internals.is_fsdp2, internals.is_composable_ddp]
    fsdp1 = FullyShardedDataParallel(net(), device_id=torch.get_default_device())
    models = [fsdp1, wrap(net(), "fsdp"), replicate(net()), wrap(net(), "ddp")]
    assert [[test(model) for model in models] for test in tests] == torch.eye(3, 4).bool().tolist()


def test_zero_redundancy_and_its_overlap():
    for overlaps in (False, True):
        optimizer = ZeroRedundancyOptimizer(net().parameters(), torch.optim.SGD, overlap_with_ddp=overlaps, lr=1)
        assert core.is_zero_redundancy(optimizer) and core.overlaps_with_ddp(optimizer) is overlaps
    assert not core.is_zero_redundancy(torch.optim.SGD(net().parameters()))


def test_comm_hook_name():
    def own_hook(state, bucket):
        raise NotImplementedError

    model = wrap(net(), "ddp")
    assert not internals.ddp_comm_hook_name(model)
    model.register_comm_hook(None, own_hook)
    assert internals.ddp_comm_hook_name(model).endswith("own_hook")


def test_ddp_special_modes():
    joined, mixed, delaying = wrap(net(), "ddp"), wrap(net(), "ddp"), net()
    assert internals.ddp_special_mode(joined) is None
    Join([joined])
    assert mixed.mixed_precision is None
    mixed.mixed_precision = _MixedPrecision(torch.float16)  # The constructor's argument needs a GPU.
    bias = delaying.head.bias
    delaying = wrap(
        delaying,
        "ddp",
        bucket_cap_mb=25,
        delay_all_reduce_named_params=[("head.bias", bias)],
        param_to_hook_all_reduce=bias,
    )
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        in_python = wrap(net(), "ddp")
    assert [internals.ddp_special_mode(model) for model in (joined, mixed, delaying, in_python)] == [
        "Join",
        "mixed_precision",
        "delay_all_reduce_named_params",
        'optimize_ddp="python_reducer"',
    ]


@pytest.mark.parametrize("wanted", [True, False])
def test_broadcast_buffers_finds_replaced_ones(wanted):
    model = wrap(nn.BatchNorm1d(1), "ddp", **({} if wanted else {"broadcast_buffers": False}))
    model.module.running_mean = torch.full((1,), 5.0 + dist.get_rank())
    assert internals.ddp_broadcasts_buffers(model) == wanted
    internals.ddp_broadcast_buffers(model, lambda _: wanted)
    assert model.module.running_mean.item() == (5 if wanted else 5 + dist.get_rank())


@pytest.mark.parametrize("forgets", [False, True])
def test_forget_forward_keeps_ddp_from_reducing(forgets):
    model = wrap(net(), "ddp")
    loss = own_loss(model)
    if forgets:
        internals.ddp_forget_forward(model)
    with Collectives() as collectives:
        loss.backward()
    assert bool(collectives.seen) is not forgets


def test_restart_static_graph():
    model = wrap(net(), "ddp", static_graph=True)
    model.static_graph = False
    for _ in range(2):
        with model.no_sync():
            own_loss(model).backward()
    internals.ddp_free_buckets(model)
    internals.DdpRestart(model)
    model.static_graph = True
    for _ in range(3):
        model.zero_grad()
        own_loss(model).backward()
    assert model.static_graph
    return as_lists(p.grad for p in model.parameters())


def test_collectives_are_counted_when_they_start():
    before = internals.collectives_so_far(dist.group.WORLD)
    work = dist.all_reduce(torch.zeros(1), async_op=True)
    assert internals.collectives_so_far(dist.group.WORLD) == before + 1
    work.wait()


def test_a_groups_timeout_and_store():
    group = dist.new_group(timeout=timedelta(seconds=77))
    assert internals.timeout_of(group, torch.get_default_device()) == timedelta(seconds=77)
    internals.store_of(group).set(f"rank {dist.get_rank()}", "here")
    assert internals.store_of(group).get(f"rank {1 - dist.get_rank()}") == b"here"


def sharded(**options):
    model = wrap(net(), "fsdp", **options)
    return model, [model, model.first]


def test_what_fsdp_was_set_up_with():
    model, modules = sharded(mp_policy=MixedPrecisionPolicy(torch.float16))
    assert internals.fsdp_compute_dtypes(modules) == {torch.float16}
    assert internals.fsdp_data_ranks(modules) == {2}
    assert set(map(id, internals.fsdp_parameters(modules))) == set(map(id, model.parameters()))


def test_fsdp_divide_factor():
    model, modules = sharded()
    assert not internals.fsdp_divides_by_another_factor(modules)
    (getattr(model, "set_gradient_divide_factor", None) or model.set_reduce_scatter_divide_factor)(1.0)
    assert internals.fsdp_divides_by_another_factor(modules)


def test_fsdp_holds_a_deferred_gradient_until_it_is_told_to_reduce():
    (model, modules), (plain, _) = sharded(), sharded()
    own_loss(plain).backward()
    assert not internals.fsdp_defers(modules)
    model.set_requires_gradient_sync(False)
    own_loss(model).backward()
    assert internals.fsdp_defers(modules) and all(each.grad is None for each in model.parameters())
    for member in internals.fsdp_members(modules):
        if internals.fsdp_sums_on_leaf(member):
            member.unsharded_param.grad *= 2
        else:
            member.unsharded_accumulated_grad, member.unsharded_param.grad = 2 * member.unsharded_param.grad, None
    with internals.fsdp_finishing(modules, may_defer=False):
        internals.fsdp_reduce_now(modules)
    assert internals.fsdp_defers(modules)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(core.local(ours.grad), 2 * core.local(theirs.grad))


def test_unsharded_parameters_are_what_autograd_reaches():
    model, modules = sharded()
    assert internals.fsdp_unsharded_parameters(modules) == []
    loss = own_loss(model)
    for leaf in internals.fsdp_unsharded_parameters(modules):
        leaf.register_hook(torch.ones_like)
    loss.backward()
    assert all(p.grad.full_tensor().eq(1).all() for p in model.parameters())


def test_forget_pass_after_a_backward_pass_that_raised():
    (model, modules), (untroubled, _) = sharded(), sharded()

    def plant(module, inputs, output):
        output.register_hook(lambda _: 1 / 0)

    with model.up.register_forward_hook(plant), pytest.raises(ZeroDivisionError):
        own_loss(model).backward()
    internals.fsdp_forget_pass(modules)
    assert all(isinstance(p, DTensor) for p in model.parameters())
    for each in (model, untroubled):
        own_loss(each).backward()
    for ours, expected in zip(model.parameters(), untroubled.parameters(), strict=True):
        assert torch.equal(ours.grad.full_tensor(), expected.grad.full_tensor())
