import gc
import importlib.metadata
import importlib.util
import os
import sys

import pytest
import torch
from torch.torch_version import TorchVersion

from tests import cuda_standin, ptx_standin
from tests.default_device import DefaultDevice
from tests.sampling import sample
from tests.support import MODES

_TRITON = importlib.metadata.version("triton") if importlib.util.find_spec("triton") else "0"
# A test whose name has one of these words needs what older releases of torch lack.
_LACKS = [
    ("triton", TorchVersion(_TRITON) < "3.3", "needs Triton 3.3"),
    ("Muon", not hasattr(torch.optim, "Muon"), "needs torch 2.9"),
]


def pytest_configure(config):
    os.environ.pop("AMPSTEP_ENGINE", None)
    if config.getoption("--device") == "cpu":
        # Where there is a GPU, a backward pass starts threads for it, and a forked child can then run none.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ.setdefault("TRITON_INTERPRET", "1")
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)  # xdist's workers have a core each. Tests that are about threads set their own number.
    config.addinivalue_line("markers", "cpu_only: is skipped under --device cuda")
    config.addinivalue_line("markers", "cuda_only: runs only under --device cuda")
    config.addinivalue_line("markers", "compiled_only: needs Triton's compiled kernels: a GPU, or the PTX stand-in")
    config.addinivalue_line("markers", "full: starts a process or a compiler, or is slow; runs only with --full")
    config.addinivalue_line("markers", "every_case: the short run takes all of its cases, not a sample")
    config.addinivalue_line("markers", "long: runs only with --long")
    config.addinivalue_line("markers", "all_engines: on a CPU too, `engine` includes torch-fused and triton")


def pytest_generate_tests(metafunc):
    """A test that takes `mode` or `engine`, and does not parametrize it, runs with each."""
    given = set()
    for mark in metafunc.definition.iter_markers("parametrize"):
        given.update(mark.args[0].replace(",", " ").split() if isinstance(mark.args[0], str) else mark.args[0])
    if "mode" in metafunc.fixturenames and "mode" not in given:
        metafunc.parametrize("mode", MODES)
    if "engine" in metafunc.fixturenames and "engine" not in given:
        metafunc.parametrize("engine", [_if_installed(engine) for engine in _engines(metafunc)])


def _engines(metafunc):
    if chosen := metafunc.config.getoption("--engine"):
        return chosen
    if metafunc.config.getoption("--device") != "cpu":
        return ["torch", "torch-fused", *(["triton"] if _runs_compiled_kernels(metafunc.config) else [])]
    if not metafunc.definition.get_closest_marker("all_engines"):
        return ["torch", "numba"]
    return ["torch", "torch-fused", "numba", *(["triton"] if os.environ.get("TRITON_INTERPRET") == "1" else [])]


def _runs_compiled_kernels(config):
    return config.getoption("--device") != "cpu" and (ptx_standin.is_installed() or not cuda_standin.is_installed())


def _if_installed(engine):
    missing = importlib.util.find_spec(engine.removesuffix("-fused")) is None
    return pytest.param(engine, marks=pytest.mark.skipif(missing, reason=f"{engine} is not installed"))


@pytest.hookimpl(trylast=True)  # After -k and -m, so that the sample is of what they left.
def pytest_collection_modifyitems(config, items):
    for item in items:
        for word, is_lacking, reason in _LACKS:
            if is_lacking and word in item.nodeid:
                item.add_marker(pytest.mark.skip(reason=reason))
        if item.get_closest_marker("long") and not config.getoption("--long"):
            item.add_marker(pytest.mark.skip(reason="needs --long"))
        if item.get_closest_marker("cuda_only") and config.getoption("--device") == "cpu":
            item.add_marker(pytest.mark.skip(reason="needs --device cuda"))
        if item.get_closest_marker("compiled_only") and not _runs_compiled_kernels(config):
            item.add_marker(pytest.mark.skip(reason="needs -p tests.ptx_standin, or --device cuda"))
        if item.get_closest_marker("cpu_only") and config.getoption("--device") != "cpu":
            item.add_marker(pytest.mark.skip(reason="is about the CPU"))
    # Whoever names a test wants all of it.
    if not (config.getoption("--full") or config.getoption("--long") or any("::" in each for each in config.args)):
        short = [item for item in items if not item.get_closest_marker("full")]
        kept = sample(short, is_brief=config.getoption("--device") == "cpu")
        if config.getoption("--rest"):
            kept = set(items) - kept
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


def pytest_runtest_setup():
    # An earlier test's step that waits in a cycle would warn, free memory or end threads in the middle of this one.
    gc.collect()
    gc.freeze()  # Or each collection walks all of torch and transformers.


@pytest.fixture(autouse=True)
def device(request):
    """Seeds torch, and makes the chosen device the default one, so that tests need not name it."""
    name = request.config.getoption("--device")
    torch.manual_seed(0)
    if name == "cpu":
        yield name
    else:
        with DefaultDevice(name):
            yield name


@pytest.fixture
def without_numba(monkeypatch):
    monkeypatch.setitem(sys.modules, "ampstep.engines.numba.engine", None)


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "ampstep.engines.triton.engine", None)
