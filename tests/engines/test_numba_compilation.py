"""The numba kernels vectorise, are compiled once per machine, and do without their cache when they must."""

import json
import platform
import shutil

import pytest

from tests.engines.formulas import FORMULAS
from tests.engines.processes import python

pytest.importorskip("numba")
pytestmark = pytest.mark.full

TRAIN = """
    import json, torch, ampstep
    from numba.core import event

    p = torch.zeros(3, requires_grad=True)
    step = ampstep.OptimizerStep(torch.optim.SGD([p], lr=1.0), engine="numba")
    with event.install_recorder("numba:compile") as compiles, event.install_recorder("numba:run_pass") as passes:
        step(p.sum())
    assert p.tolist() == [-1, -1, -1]
    print(json.dumps(bool(compiles.buffer or passes.buffer)))
"""


def compiles_when_training(cache, before="", **variables):
    return json.loads(python("-c", before + TRAIN, NUMBA_CACHE_DIR=cache, **variables))


@pytest.fixture(scope="module")
def warm_cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("numba")
    assert compiles_when_training(cache)
    return cache


def test_a_second_process_compiles_nothing(warm_cache):
    assert not compiles_when_training(warm_cache)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"], ids=["index", "code"])
@pytest.mark.parametrize("damage", ["cut short", "a block zeroed"])
def test_a_damaged_cache_is_survived_and_mended(warm_cache, tmp_path, suffix, damage):
    files = list(shutil.copytree(warm_cache, tmp_path / "cache").rglob(f"*.{suffix}"))
    assert files
    for file in files:
        data = file.read_bytes()
        # The machine code comes first in its file, and stays a valid pickle with a block of zeros in it.
        zeroed = data[:512] + bytes(len(data[512:4608])) + data[4608:]
        file.write_bytes(data[: len(data) // 2] if damage == "cut short" else zeroed)
    assert compiles_when_training(tmp_path / "cache")
    assert not compiles_when_training(tmp_path / "cache")


def test_no_writable_cache_is_survived(tmp_path):
    # Permissions do not stop root, so numba's own probe of each directory is made to fail.
    read_only = """
    import tempfile

    def refuse(*args, **kwargs):
        raise PermissionError("read-only file system")

    tempfile.TemporaryFile = refuse
    """
    assert compiles_when_training(tmp_path, before=read_only)
    assert not list(tmp_path.rglob("*.nb?"))


def test_numba_without_its_compiler_falls_back():
    program = """
        import torch, ampstep
        p = torch.zeros(1, requires_grad=True)
        step = ampstep.OptimizerStep(torch.optim.SGD([p], lr=1.0))
        step(p.sum())
        print(p.item(), step)
    """
    output = python("-c", program, NUMBA_DISABLE_JIT=1)
    assert output.startswith("-1.0 ") and "engine='torch-fused' (NUMBA_DISABLE_JIT is set)" in output


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="only x86 can lack fp16 conversions")
def test_fp16_on_a_cpu_without_conversions_falls_back(tmp_path):
    program = """
        import torch, ampstep
        p = torch.zeros(1, dtype=torch.float16, requires_grad=True)
        step = ampstep.OptimizerStep(torch.optim.SGD([p], lr=1.0), loss_scale=16.0, accumulation_steps=2)
        step(p.sum()), step(p.sum())
        print(p.item(), step.engine)
    """
    assert python("-c", program, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=tmp_path).split() == ["-1.0", "torch-fused"]


def test_the_inner_loops_vectorise(tmp_path):
    # A kernel that comes from the cache has no IR to show, hence a new process and an empty cache.
    program = r"""
        import json, re
        from itertools import product
        from ampstep.engines.numba import kernels
        from ampstep.tensors.merging import Merge
        from ampstep.tensors.tables import BF16, FP16, FP32, NONE
        from ampstep.engines.plan import Variant
        from tests.engines.formulas import FORMULAS

        def lacks(kernel, *operations):
            text = kernel.inspect_llvm()
            return [name for name in operations if not re.search(name + r"[a-z ]*\(?<(vscale x )?\d+ x float>", text)]

        report = {}
        for kind, peaks in product((FP32, FP16, BF16), (False, True)):
            report[f"measure {kind} {peaks}"] = lacks(kernels.measure_kernel(kind, peaks), "(fmul|fmuladd.v.*)")
        for how, kind in product(Merge, (FP16, BF16)):
            text = kernels.merge_kernel(how, kind).inspect_llvm()
            report[f"merge {how} {kind}"] = [] if re.search(r"store <\d+ x (float|i32)>", text) else ["store"]
        for formula, kinds in product(FORMULAS, [(FP32, NONE), (FP32, FP16), (FP32, BF16), (FP16, FP16), (BF16, BF16)]):
            operations = ["store", "fmul", *([] if formula.rule.name == "sgd" else ["fdiv", "call"])]
            kernel = kernels.apply_kernel(Variant(formula, *kinds))
            widened = re.findall(r"fpext <\d+ x float>", kernel.inspect_llvm())
            report[f"apply {formula.name} {kinds}"] = lacks(kernel, *operations) + widened
        print(json.dumps(report))
    """
    report = json.loads(python("-c", program, NUMBA_CACHE_DIR=tmp_path))
    assert (
        len(report) == 12 + 5 * len(FORMULAS) and {name: missing for name, missing in report.items() if missing} == {}
    )
