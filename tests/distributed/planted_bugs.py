"""Bugs that only several ranks can show. The ranks plant the one that the variable PLANTED_BUG names."""

import contextlib

import torch

from ampstep.compat import distributed_internals
from ampstep.distributed import fsdp
from ampstep.distributed.buckets import Reduction
from ampstep.distributed.ddp import DataParallel
from ampstep.distributed.fsdp import Sharded
from ampstep.distributed.multi_rank import MultiRank
from tests.oracle.planted_bugs import around

BUGS = {}


def planted(file):
    """Registers a bug with the file of tests that is to find it."""

    def register(plant):
        BUGS[plant.__name__] = plant, file
        return plant

    return register


@planted("test_updates.py")
def ddp_ranks_count_alike_whatever_their_weights(patch):
    patch.setattr(Reduction, "_ratio_on", lambda reduction, device: 1.0)


@planted("test_ddp.py")
def ddp_sums_over_ranks_in_16_bits(patch):
    @around(patch, DataParallel, "reduce")
    def _(reduce, ranks, window):
        gradients = reduce(ranks, window)
        for slot, tensor in zip(gradients.slots, gradients.tensors, strict=True):
            if not tensor.is_sparse:
                tensor.copy_(tensor.to(slot.in_model.dtype))
        return gradients


@planted("test_ddp.py")
def ddp_buffers_drift_apart(patch):
    patch.setattr(distributed_internals, "ddp_broadcast_buffers", lambda ddp, buffers: None)


@planted("test_fsdp.py")
def fsdp_norm_counts_replicated_shards_twice(patch):
    @around(patch, Sharded, "_copies")
    def _(copies, ranks, slot):
        return 1 if slot.sharded else copies(ranks, slot)


@planted("test_updates.py")
def fsdp_updates_under_stale_unsharded_copies(patch):
    patch.setattr(Sharded, "before_weights_change", lambda ranks: None)


@planted("test_updates.py")
def fsdp_lets_a_nan_of_weight_0_through(patch):
    patch.setattr(fsdp, "adding_nothing", lambda loss, leaves: contextlib.nullcontext())


@planted("test_decisions.py")
def a_hooks_nan_skips_on_its_own_rank_only(patch):
    @around(patch, MultiRank, "_read_norms")
    def _(read_norms, ranks, gradients, measured):
        return read_norms(ranks, gradients, torch.as_tensor(measured).nan_to_num(0.0, 0.0))
