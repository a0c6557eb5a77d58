import gc
import importlib.util
import os

import pytest
import torch

from tests.sampling import sample
from tests.support import MODES

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)  # xdist's workers have a core each. Tests that are about threads set their own number.
    config.addinivalue_line("markers", "cpu_only: stays on the CPU under --device cuda")
    config.addinivalue_line("markers", "cuda_only: runs only under --device cuda")
    config.addinivalue_line("markers", "full: starts a process or a compiler, or is slow; runs only with --full")
    config.addinivalue_line("markers", "every_case: the short run takes all of its cases, not a sample")
    config.addinivalue_line("markers", "long: runs only with --long")
    config.addinivalue_line("markers", "all_engines: `engine` includes triton, in its interpreter on a CPU")


def pytest_generate_tests(metafunc):
    """A test that takes `mode` or `engine`, and does not parametrize it, runs with each."""
    given = set()
    for mark in metafunc.definition.iter_markers("parametrize"):
        given.update(mark.args[0].replace(",", " ").split() if isinstance(mark.args[0], str) else mark.args[0])
    if "mode" in metafunc.fixturenames and "mode" not in given:
        metafunc.parametrize("mode", MODES)
    if "engine" in metafunc.fixturenames and "engine" not in given:
        if _device(metafunc.config, metafunc.definition) != "cpu":
            engines = ["torch", "triton"]
        elif metafunc.definition.get_closest_marker("all_engines") and os.environ.get("TRITON_INTERPRET") == "1":
            engines = ["torch", "numba", "triton"]
        else:
            engines = ["torch", "numba"]
        metafunc.parametrize("engine", [_if_installed(engine) for engine in engines])


def _if_installed(engine):
    missing = importlib.util.find_spec(engine) is None
    return pytest.param(engine, marks=pytest.mark.skipif(missing, reason=f"{engine} is not installed"))


def _device(config, node):
    return "cpu" if node.get_closest_marker("cpu_only") else config.getoption("--device")


@pytest.hookimpl(trylast=True)  # After -k and -m, so that the sample is of what they left.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("long") and not config.getoption("--long"):
            item.add_marker(pytest.mark.skip(reason="needs --long"))
        if item.get_closest_marker("cuda_only") and config.getoption("--device") == "cpu":
            item.add_marker(pytest.mark.skip(reason="needs --device cuda"))
    # Whoever names a test wants all of it.
    if not (config.getoption("--full") or config.getoption("--long") or any("::" in each for each in config.args)):
        kept = sample([item for item in items if not item.get_closest_marker("full")])
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


def pytest_collection_finish():
    gc.freeze()  # Or each collection of garbage walks all of torch and transformers.


@pytest.fixture(autouse=True)
def device(request):
    """Seeds torch, and makes the chosen device the default one, so that tests need not name it."""
    name = _device(request.config, request.node)
    torch.manual_seed(0)
    if name == "cpu":
        yield name
    else:
        with torch.device(name):
            yield name
