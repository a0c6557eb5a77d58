"""Ranks on a simulated device without fp64, which exchange their numbers in fp32."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ampstep import OptimizerStep
from tests.distributed.support import Vector
from tests.simulated_device import simulated
from tests.support import Looking

pytestmark = [pytest.mark.cpu_only, pytest.mark.ranks(2)]


@pytest.mark.parametrize("has_hook", [False, True])
def test_ddp(has_hook):
    model, rank = DistributedDataParallel(Vector(4, "fp32")), dist.get_rank()
    with simulated("xpu") as gpu:
        p = model.module.p
        p.data = p.data.to(gpu)
        step = OptimizerStep(torch.optim.SGD([p], lr=1), model, hooks=[Looking()] * has_hook)
        result = step((p.sum() * (1 + 4 * rank) + rank).cpu().double(), weight=1 + 2 * rank)
        assert (result.loss, result.grad_norm, result.weight) == pytest.approx((0.75, 8, 4))
        assert p.device == gpu and p.tolist() == pytest.approx([-4] * 4)
