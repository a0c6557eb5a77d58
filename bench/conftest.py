import pytest
import torch

from bench import contenders
from bench.selection import is_default

# More rounds where a round is cheap.
ROUNDS = {"huge": 5, "gpt2": 5, "large": 7, "many": 25, "tiny": 201}


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        marks, device = metafunc.definition.get_closest_marker("only"), metafunc.config.getoption("--device")
        is_quality = metafunc.definition.name == "test_quality"
        names = contenders.side_by_side(device) if is_quality else contenders.names(device)
        chosen = [name for name in names if marks is None or any(word in name for word in marks.args)]
        metafunc.parametrize("name", [_if_installed(name) for name in chosen])


def _if_installed(name):
    package = contenders.missing_package(name)
    return pytest.param(name, marks=pytest.mark.skipif(bool(package), reason=f"{package} is not installed"))


def pytest_collection_modifyitems(config, items):
    """Leaves out what needs --long, and puts the benchmarks of one contender on one set next to each other."""
    names = contenders.names(config.getoption("--device"))

    def is_wanted(item):
        if "bench" not in item.path.parts[-2:]:
            return True
        if item.callspec.params.get("parameters") == "huge":
            return config.getoption("--long") and config.getoption("--device") != "cpu"
        if config.getoption("--long"):
            return True
        return is_default(item.originalname, item.callspec.params)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)

    def order(item):
        given = item.callspec.params
        return list(ROUNDS).index(given["parameters"]), names.index(given["name"]) if "name" in given else len(names)

    places = [
        index
        for index, item in enumerate(items)
        if "parameters" in item.fixturenames and "bench" in item.path.parts[-2:]
    ]
    for place, item in zip(places, sorted((items[place] for place in places), key=order), strict=True):
        items[place] = item


def pytest_configure(config):
    config.addinivalue_line("markers", "only(*words): the contenders whose name has one of these words")


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_machine_info(config, machine_info):
    device = config.getoption("--device")
    machine_info["torch"] = {
        "version": torch.__version__,
        "threads": torch.get_num_threads(),
        "gpu": None if device == "cpu" else torch.cuda.get_device_name(),
        "small": config.getoption("--small"),
    }


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


@pytest.fixture
def small(request):
    return request.config.getoption("--small")


@pytest.fixture
def rounds(small):
    return lambda parameters, share=1: 1 if small else max(3, ROUNDS[parameters] // share)
