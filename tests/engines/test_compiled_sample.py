"""The short run's sample of the compiled kernels. The stand-in has to come before torch, so it gets a new process."""

import pytest

from tests import ptx_standin
from tests.engines.processes import python

SAMPLE = [
    "tests/compiled/test_kernels.py::test_they_give_numbas_very_bits[bf16-master-24-8-2]",
    "tests/compiled/test_trial.py::test_the_run_goes_on_as_on_torch_fused[instruction-apply-24-8]",
    "tests/compiled/test_trial.py::test_the_run_goes_on_as_on_torch_fused[compiler-measure-24-8]",
    "tests/compiled/test_trial.py::test_the_run_goes_on_as_on_torch_fused[launch-merge-24-8]",
]


@pytest.mark.cpu_only
def test_they_train_and_each_kind_of_fault_falls_back():
    if why := ptx_standin.why_unavailable():
        pytest.skip(f"there is no PTX stand-in: {why}")
    assert f"{len(SAMPLE)} passed" in python("-m", "pytest", "-q", "-p", "tests.ptx_standin", *SAMPLE)


@pytest.mark.cpu_only
@pytest.mark.parametrize("plugin", ["tests.cuda_standin", "tests.ptx_standin"])
def test_a_run_that_asks_for_a_stand_in_fails_without_it(plugin):
    with pytest.raises(AssertionError, match="ERROR: There is no (CUDA|PTX) stand-in"):
        python("-m", "pytest", "-p", plugin, "tests/cuda", CXX="no-such-compiler")
