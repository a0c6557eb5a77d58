"""Which engine "auto" takes, and what `AMPSTEP_ENGINE` changes about that."""

import pytest
import torch
from torch.optim import SGD, Adamax

from ampstep import Compact, OptimizerStep, UnsupportedError
from tests.support import default_engine, gradient, parameter, weights

pytest.importorskip("numba")


def after_an_update(**options):
    p = parameter([1.0], "bf16-master")
    step = OptimizerStep(SGD([p], lr=2.0**-10), **options)
    assert step(gradient(p, 1)).updated and weights(step)[0].item() == pytest.approx(1 - 2.0**-10, abs=2.0**-8)
    return step


@pytest.mark.parametrize("value", [None, "", "auto"])
def test_by_default_the_fastest(value, monkeypatch, caplog):
    if value is not None:
        monkeypatch.setenv("AMPSTEP_ENGINE", value)
    assert after_an_update().engine == default_engine() and not caplog.records


@pytest.mark.parametrize("storage", [None, Compact(24, 8)], ids=str)
@pytest.mark.parametrize("name", ["torch", "torch-fused", "fastest"])
def test_auto_obeys_the_variable(name, storage, monkeypatch, caplog):
    wanted = default_engine() if name == "fastest" else name
    monkeypatch.setenv("AMPSTEP_ENGINE", wanted)
    step = after_an_update(storage=storage)
    assert step.engine == wanted and not caplog.records
    assert name == "fastest" or f"AMPSTEP_ENGINE={name} is set" in repr(step)


def test_a_named_engine_does_not(monkeypatch):
    monkeypatch.setenv("AMPSTEP_ENGINE", "nonsense")
    assert after_an_update(engine="torch-fused").engine == "torch-fused"


def test_an_optimizer_that_the_variables_engine_cannot_run_still_trains(monkeypatch):
    """The job's code cannot be edited, so a refusal would leave no way out."""
    monkeypatch.setenv("AMPSTEP_ENGINE", "torch-fused")
    p, q = parameter([1.0]), parameter([1.0])
    step = OptimizerStep([Adamax([p], lr=0.25), SGD([q], lr=0.25)])
    step(gradient(p, 1) + gradient(q, 1))
    assert (p.item(), q.item(), step.engine) == (pytest.approx(0.75), 0.75, "torch-fused")


def test_an_engine_that_cannot_serve_is_said_once(monkeypatch, without_triton, caplog):
    monkeypatch.setenv("AMPSTEP_ENGINE", "triton")
    p = parameter([1.0])
    step = OptimizerStep(SGD([p], lr=0.25))
    for _ in range(2):
        step(gradient(p, 1))
    (message,) = caplog.messages
    assert "AMPSTEP_ENGINE=triton is set, but that engine cannot serve here: " in message
    assert p.item() == 0.5 and step.engine == ("torch-fused" if p.is_cuda else "numba")


def test_an_unknown_name_is_refused(monkeypatch):
    monkeypatch.setenv("AMPSTEP_ENGINE", "fused")
    with pytest.raises(ValueError, match="AMPSTEP_ENGINE must be one of 'auto', 'torch', 'torch-fused'.*got 'fused'"):
        after_an_update()


@pytest.mark.compiled_only
@pytest.mark.parametrize(
    ("version", "serves"), [("3.1.0", False), ("3.2.0", False), ("3.3.0+git96316ce5", True), ("3.10.0", True)]
)
def test_releases_of_triton(version, serves, monkeypatch, caplog):
    monkeypatch.setattr("triton.__version__", version)
    step = after_an_update()
    assert step.engine == ("triton" if serves else "torch-fused") and not caplog.records
    if not serves:
        assert f"it needs Triton 3.3 or later, and {version} is installed" in repr(step)
        with pytest.raises(UnsupportedError, match="needs Triton 3.3"):
            after_an_update(engine="triton")


@pytest.mark.compiled_only
@pytest.mark.parametrize("lack", ["triton is not installed", "compute capability 7.0", "NVIDIA GPUs"])
def test_auto_passes_over_triton_in_silence(lack, request, monkeypatch, caplog):
    if "installed" in lack:
        request.getfixturevalue("without_triton")
    elif "capability" in lack:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    else:
        monkeypatch.setattr(torch.version, "hip", "6.4")
    step = after_an_update()
    assert step.engine == "torch-fused" and lack in repr(step) and not caplog.records
