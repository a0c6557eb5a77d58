"""Fails a test in which the stand-in has found a race between streams. Like the plugin, it does not import torch."""

import collections
import contextlib
import sys

import pytest


@contextlib.contextmanager
def forbidden():
    """Raises at the end if there was a hazard inside. Without the stand-in it does nothing."""
    if (standin := sys.modules.get("tests.cuda_standin.installed")) is None:
        yield
        return
    try:
        yield
    finally:
        hazards = collections.Counter(standin.take_hazards())
        for device in range(2):  # So that the next test is not blamed for work that this one has left.
            standin.library.synchronize(device)
    if hazards:
        lines = [f"{count} × {hazard}" for hazard, count in hazards.items()]
        raise AssertionError("\n".join([f"{hazards.total()} hazards between CUDA streams:", *lines]))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with forbidden():
        return (yield)
