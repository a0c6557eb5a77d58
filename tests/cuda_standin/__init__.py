"""Two "cuda" devices in a CPU build of torch. docs/testing.md tells what they imitate, and what not.

    pytest -p tests.cuda_standin                  # the suite
    python -m tests.cuda_standin ampstep.check    # any module

The stand-in must be there before torch is, so this file imports neither.
"""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.cuda_standin.build import Unavailable

pytest_plugins = ["tests.cuda_standin.hazards"]

# How torch says that a test needs what the stand-in lacks.
_LACKS = {
    "SparseCUDA|SparseTensorImpl": "sparse tensors",
    "aten::_thnn_fused_": "recurrent cells",
    "aten::_conv_depthwise2d": "depthwise convolution",
    "softmax with half to float conversion": "softmax from fp16 to fp32",
    "name '_get_device_properties'|the stand-in lacks the device property": "torch.compile",
}


def is_installed():
    return "tests.cuda_standin.installed" in sys.modules


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests():
    # Whoever asks for the stand-in must not get a run that is green because all of it was skipped.
    try:
        import tests.cuda_standin.installed  # noqa: F401
    except Unavailable as error:
        raise pytest.UsageError(f"There is no CUDA stand-in: {error}.") from None
    # For the processes that tests start.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.getenv("PYTHONPATH")]))


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    config.option.device = "cuda"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        for pattern, feature in _LACKS.items():
            if re.search(pattern, str(error)):
                pytest.skip(f"the CUDA stand-in has no {feature}")
        raise
