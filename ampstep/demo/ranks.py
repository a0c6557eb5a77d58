"""Running under torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ampstep.demo.model import Block


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_first_rank() -> bool:
    return not under_torchrun() or os.environ["RANK"] == "0"


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    wrapper: str | None = None

    def wrap(self, model: nn.Module) -> nn.Module:
        if self.wrapper == "DDP":
            return DistributedDataParallel(model)
        if self.wrapper == "FSDP":
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh(self.device.type, (self.size,))
            # FSDP wants one dtype per group, and the master modes keep the norms in fp32.
            for kind in (nn.LayerNorm, Block):
                for module in [module for module in model.modules() if isinstance(module, kind)]:
                    fully_shard(module, mesh=mesh)
            fully_shard(model, mesh=mesh)
        return model


@contextmanager
def joined(device: torch.device, fsdp: bool) -> Iterator[World]:
    if not under_torchrun():
        yield World(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield World(device, dist.get_rank(), dist.get_world_size(), "FSDP" if fsdp else "DDP")
        dist.barrier()
    finally:
        dist.destroy_process_group()
