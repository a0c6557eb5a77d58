"""The numba engine follows torch's thread count, on either kind of thread, and the bits never depend on it."""

import ctypes
import gc
import os
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from torch.optim import AdamW

from ampstep.engines.numba import threads
from tests.engines.processes import python
from tests.support import assert_same, gradient, make_step, parameter, weights

pytest.importorskip("numba")
pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def _restore_thread_count():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=["openmp", "pool"])
def kind_of_thread(request, monkeypatch):
    if request.param == "pool":
        monkeypatch.setattr(threads, "_torch_openmp", lambda: None)
    elif sys.platform != "linux" or not torch.backends.openmp.is_available():
        pytest.skip("torch's OpenMP team is borrowed only on Linux")
    return request.param


def pool_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("ampstep")}


def train(count):
    torch.set_num_threads(count)
    torch.manual_seed(0)
    parameters = [parameter(torch.randn(size), "bf16-master") for size in (800_001, 3, 300_000)]
    optimizer = AdamW(parameters, lr=0.1)
    step = make_step(optimizer, mode="bf16-master", engine="numba", max_grad_norm=1.0, accumulation_steps=2)
    norms = [step(sum(gradient(p, torch.randn(p.shape)) for p in parameters)).grad_norm for _ in range(4)]
    assert torch.get_num_threads() == count
    return norms, weights(step), optimizer.state_dict()


def test_the_same_bits_for_any_thread_count(kind_of_thread):
    alone = train(1)
    for count in (2, 3, 4):
        assert_same(train(count), alone)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_kernel_runs_on_as_many_threads_as_torch_has(kind_of_thread, count):
    torch.set_num_threads(count)
    together, calls = threading.Barrier(count, timeout=60), []

    @ctypes.CFUNCTYPE(None, ctypes.c_int64)
    def function(task):
        together.wait()
        calls.append((task, threading.get_ident()))

    before, runner = pool_threads(), threads.Threads()
    runner.run(SimpleNamespace(ctypes=function, address=ctypes.cast(function, ctypes.c_void_p).value), 7, 2**24)
    assert [task for task, _ in calls] == [7] * count and len(set(calls)) == count
    assert len(pool_threads() - before) == (count - 1 if kind_of_thread == "pool" else 0)


def test_the_pool_ends_with_its_step(monkeypatch):
    monkeypatch.setattr(threads, "_torch_openmp", lambda: None)
    torch.set_num_threads(2)
    before, p = pool_threads(), parameter(torch.zeros(2**20))
    step = make_step(AdamW([p]), mode="fp32", engine="numba")
    step(gradient(p, 1))
    assert pool_threads() - before
    del step
    gc.collect()
    deadline = time.monotonic() + 60
    while pool_threads() - before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not pool_threads() - before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.full
def test_a_forked_child_goes_on_after_its_parent_used_threads(kind_of_thread):
    # torch's own threaded operations hang in such a child, so each tensor is too short for them. Together they are not.
    program = """
        import os, signal, sys, threading, torch, ampstep
        from ampstep.engines.numba import threads
        if sys.argv[1] == "pool":
            threads._torch_openmp = lambda: None
        torch.set_num_threads(2)
        parameters = [torch.zeros(2**14, requires_grad=True) for _ in range(64)]
        step = ampstep.OptimizerStep(torch.optim.SGD(parameters, lr=1.0), engine="numba")

        def update():
            step(sum(p.sum() for p in parameters))
            pooled = any(thread.name.startswith("ampstep") for thread in threading.enumerate())
            print({value for p in parameters for value in p.tolist()}, pooled, torch.get_num_threads(), flush=True)

        update()
        if os.fork() == 0:
            signal.alarm(120)
            update()
            os._exit(0)
        assert os.wait()[1] == 0
        update()
    """
    pooled = kind_of_thread == "pool"
    lines = python("-c", program, kind_of_thread).splitlines()
    assert lines == [f"{{-1.0}} {pooled} 2", "{-2.0} True 2", f"{{-2.0}} {pooled} 2"]
