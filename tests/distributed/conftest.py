"""The body of a test marked `ranks(n)` runs on each of n processes. What they return must be the same on all."""

import inspect

import pytest
import torch
import torch.distributed as dist

from tests.distributed.pool import Pool
from tests.support import assert_same


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(n): the test runs on each of n processes")


@pytest.fixture(scope="session")
def open_pools():
    pools = {}
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.fixture(autouse=True)
def pool(open_pools, device):
    """`pool(n)`: n ranks on gloo, or with a GPU each on NCCL."""

    def of_size(size):
        if not dist.is_available():
            pytest.skip("this build of torch has no torch.distributed")
        if device == "cuda" and torch.cuda.device_count() < size:
            pytest.skip(f"needs {size} GPUs")
        if (size, device) not in open_pools or open_pools[size, device].closed:
            open_pools[size, device] = Pool(size, device)
        return open_pools[size, device]

    return of_size


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if (mark := pyfuncitem.get_closest_marker("ranks")) is None:
        return None
    function, fixtures = pyfuncitem.function, pyfuncitem.funcargs
    arguments = {name: fixtures[name] for name in inspect.signature(function).parameters}
    first, *others = fixtures["pool"](*mark.args).run(function, **arguments)
    for other in others:
        assert_same(other, first)
    return True
