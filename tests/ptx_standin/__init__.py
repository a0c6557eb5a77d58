"""Runs Triton's compiled kernels without a GPU. docs/testing.md tells what that shows, and what not.

    pytest -p tests.ptx_standin tests/compiled        # any tests, with engine="auto" on the triton engine
    python -m tests.ptx_standin ampstep --updates 4   # any module

A launch goes through Triton's own JIT and compiler, and numpy then interprets the PTX on the CUDA stand-in's tensors.
It raises on an unknown instruction, a misaligned access, one outside a live tensor, and a data race in a small launch.

The stand-in must be there before torch and Triton are, so this file imports neither.
"""

import importlib.util
import platform
import sys

import pytest

pytest_plugins = ["tests.cuda_standin"]


def is_installed():
    return "tests.ptx_standin.installed" in sys.modules


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests():
    if why := why_unavailable():
        raise pytest.UsageError(f"There is no PTX stand-in: {why}.")
    import tests.ptx_standin.installed  # noqa: F401

    return (yield)


def why_unavailable():
    from tests.cuda_standin import build  # Not at the top, where pytest has yet to load that package as a plugin.

    if platform.machine() != "x86_64":
        return "it sets the rounding modes of an x86 CPU"
    return build.why_unavailable() if importlib.util.find_spec("triton") else "triton is not installed"
