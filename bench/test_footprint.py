import os
import sys

import pytest

from bench.contenders import FORMATS, LOW_MEMORY, OTHER_OPTIMIZERS
from bench.race import in_subprocess


@pytest.mark.only("numba fp16", "numba 32/16", "triton fp16", "torch-fused fp16-master")
@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_first_update(benchmark, name, cache, device, tmp_path_factory):
    """The warm run finds what the cold one, just before it, has left."""
    folder = tmp_path_factory.getbasetemp() / name.replace(" ", "-")
    env = os.environ | {"NUMBA_CACHE_DIR": str(folder), "TRITON_CACHE_DIR": str(folder)}
    if cache == "warm" and not name.startswith("torch") and not folder.exists():
        pytest.skip("the cold run was left out")
    benchmark.group = "separate processes"
    assert in_subprocess(benchmark, "bench.footprint", "first_update", name, device, env=env)["seconds"] > 0


def measured_memory(benchmark, name, device, small):
    if device == "cpu" and sys.platform != "linux":
        pytest.skip("reads /proc")
    # glibc then returns each freed tensor to the system at once, so that the process's size is what is in use.
    env = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    env["MALLOC_MMAP_THRESHOLD_"] = "65536"
    benchmark.group = "separate processes"
    return in_subprocess(benchmark, "bench.footprint", "memory", name, device, int(small), env=env)


@pytest.mark.only("fp16", "-master", "/", "AdamW", "foreach", ",")
def test_memory(benchmark, name, device, small):
    figures = measured_memory(benchmark, name, device, small)
    least = 3.9 if name in LOW_MEMORY or name.endswith(tuple(FORMATS)) else 12
    assert small or least <= figures["resident"] <= figures["peak"]


@pytest.mark.parametrize(
    ("kind", "storage"), [(kind, each) for kind, bits in OTHER_OPTIMIZERS.items() for each in ("bf16-master", bits)]
)
def test_other_memory(benchmark, kind, storage, device, small):
    figures = measured_memory(benchmark, f"{kind} {storage}", device, small)
    assert small or 2.9 <= figures["resident"] <= figures["peak"]
