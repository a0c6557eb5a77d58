"""The host's work does not grow with the number of ranks. One process plays rank 0 in torch's fake process group."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from ampstep import ClipNorm, OptimizerStep

pytestmark = pytest.mark.cpu_only


class Traffic(TorchFunctionMode):
    """Counts the numbers that go between Python and tensors."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.tensor, torch.as_tensor, torch.Tensor.tolist):
            self.count += (args[0] if func is torch.Tensor.tolist else result).numel()
        return result


def work_of_an_update(size, wrapper, order):
    """The lines of the package that run, and the numbers that it moves."""
    fake_pg, lines = pytest.importorskip("torch.testing._internal.distributed.fake_pg"), []

    def trace(frame, event, _):
        lines.append(event)
        return trace if frame.f_globals.get("__name__", "").startswith("ampstep.") else lines.pop() and None

    dist.init_process_group("fake", store=fake_pg.FakeStore(), rank=0, world_size=size)
    try:
        model = nn.Linear(4, 4)
        if wrapper == "ddp":
            model = DistributedDataParallel(model, init_sync=False)
        else:
            fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
        step = OptimizerStep(torch.optim.SGD(model.parameters(), lr=0), model, clip=ClipNorm(1e9, order))
        for is_counted in (False, False, True):
            loss, before = model(torch.ones(4)).sum(), sys.gettrace()
            sys.settrace(trace if is_counted else before)
            try:
                with Traffic() as traffic:
                    assert step(loss).updated
            finally:
                sys.settrace(before)
        return len(lines), traffic.count
    finally:
        dist.destroy_process_group()


@pytest.mark.every_case
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("order", [2, torch.inf])
@pytest.mark.skipif(torch.__version__ < "2.7", reason="its DDP and FSDP2 do not run on a fake group of CPU ranks")
def test_an_update_on_1024_ranks_takes_the_host_no_more_than_on_2(wrapper, order):
    few, many = (work_of_an_update(size, wrapper, order) for size in (2, 1024))
    assert min(few) > 0 and many == few
