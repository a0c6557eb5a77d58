"""`python -m ampstep.check`, on small sets."""

import json

import pytest
import torch

from ampstep.check import cli, report, timing
from ampstep.engines.torch_fused import blocks, counts, edits, kernels
from ampstep.gradients.accumulator import Accumulator
from ampstep.weights.step_weights import StepWeights
from tests import ptx_standin


@pytest.fixture(autouse=True)
def _small(monkeypatch, device):
    monkeypatch.setitem(timing.SETS, device, {"large": [(40, 40)], "many": [(4,)] * 3})
    monkeypatch.setitem(blocks.CAPACITY, device, 2**14)


@pytest.fixture
def only(monkeypatch):
    def choose(engines, modes):
        monkeypatch.setattr(report, "ENGINES", engines)
        monkeypatch.setattr(report, "_modes", lambda *_: modes)

    return choose


def checked(capsys, device):
    status = cli.main(["--device", device, "--json"])
    return status, json.loads(capsys.readouterr().out)


@pytest.mark.full
def test_every_engine_in_every_mode(capsys, device):
    status, outcome = checked(capsys, device)
    assert (status, outcome["passed"]) == (0, True), outcome
    engines = {row["engine"] for row in outcome["results"]}
    assert engines | outcome["left_out"].keys() == {"torch", "torch-fused", "numba", "triton"}
    assert {"torch", "torch-fused", outcome["default_engine"]} <= engines and len(outcome["results"]) == 5 * len(
        engines
    )
    assert all(row["speedup"]["large"] > 0 and row["speedup"]["many"] > 0 for row in outcome["results"])


def test_the_table_and_the_progress(capsys, device, only, without_numba, without_triton):
    only(["torch-fused", "numba"], ["bf16-master"])
    assert cli.main(["--device", device]) == 0
    out, err = capsys.readouterr()
    assert (torch.cuda.get_device_name() if device == "cuda" else " threads") in out.splitlines()[0]
    assert out.splitlines()[3].split()[:3] == ["torch-fused*", "bf16-master", "right"]
    assert "Left out: numba: numba (the extra 'fast') is not installed" in out
    assert out.endswith("These engines agree with float64: torch-fused. Not checked: numba.\n")
    assert err.splitlines()[0] == "[1/3] checking torch-fused, bf16-master" and len(err.splitlines()) == 3


def test_an_engine_that_is_asked_for_and_left_out_is_no_pass(capsys, device, only, without_triton, monkeypatch):
    only(["torch", "triton"], ["fp32"])
    monkeypatch.setenv("AMPSTEP_ENGINE", "triton")
    status, outcome = checked(capsys, device)
    assert (status, outcome["passed"], outcome["checked"]) == (1, False, ["torch"]) and "triton" in outcome["left_out"]


@pytest.mark.compiled_only
@pytest.mark.skipif(not ptx_standin.is_installed(), reason="plants a fault in the PTX stand-in")
def test_kernels_that_fail_their_trial_are_wrong_and_not_the_default(capsys, device, only, monkeypatch):
    from tests.ptx_standin import faults

    only(["torch-fused", "triton"], ["fp32"])
    faults.failing_launch(monkeypatch, "measure")
    status, outcome = checked(capsys, device)
    assert (status, outcome["default_engine"]) == (1, "torch-fused")
    assert "failed its trial" in outcome["results"][1]["failures"]["accumulation"]


def _scaled_a_little(patch):
    run = kernels.run
    patch.setattr(kernels, "run", lambda a, b, scale, c: run(a, b, scale if scale is None else scale * 1.0001, c))


def _last_stretch_forgotten(patch):
    cut = blocks.Block.cut
    patch.setattr(
        blocks.Block, "cut", lambda block, members: [x.clone() if block.size == 77 else x for x in cut(block, members)]
    )


# Each with a scenario that must find it.
PLANTED = {
    "scale": (_scaled_a_little, "other_optimizers"),
    "stretch": (_last_stretch_forgotten, "a_long_tensor"),
    "counts": (lambda patch: patch.setattr(counts.Counts, "advance", lambda _: None), "accumulation"),
    "edits": (lambda patch: patch.setattr(edits, "adopt", lambda *_: None), "edited_weights"),
    "masters": (lambda patch: patch.setattr(StepWeights, "load_masters", lambda *_: None), "resume"),
    "crash": (lambda patch: patch.setattr(kernels, "run", lambda *_: 1 / 0), "skips"),
    "graphs": (lambda patch: patch.setattr(Accumulator, "keep_safe", lambda *_: None), "a_graphed_model"),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_it_fails_on_a_planted_bug(bug, capsys, device, only, monkeypatch):
    plant, scenario = PLANTED[bug]
    if scenario == "a_graphed_model" and device != "cuda":
        pytest.skip("needs --device cuda")
    only(["torch-fused"], ["fp16" if bug == "graphs" else "fp16-master"])
    plant(monkeypatch)
    status, outcome = checked(capsys, device)
    assert (status, outcome["passed"]) == (1, False)
    assert scenario in outcome["results"][0]["failures"] and outcome["results"][0]["speedup"] == {}


def test_a_wrong_engine_is_named_and_hides_no_other(capsys, device, only, monkeypatch):
    only(["torch-fused", "torch"], ["fp16"])
    _scaled_a_little(monkeypatch)
    assert cli.main(["--device", device]) == 1
    out = capsys.readouterr().out
    assert [line.split()[2] for line in out.splitlines()[3:5]] == ["WRONG", "right"]
    assert "WRONG: torch-fused, fp16, other optimizers: " in out


def test_a_baseline_that_does_not_fit_leaves_only_the_timing_out(capsys, device, only, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("no room")

    only(["torch"], ["fp32"])
    monkeypatch.setattr(timing, "speedup", fail)
    status, outcome = checked(capsys, device)
    assert status == 0 and outcome["left_out"]["timing of the large set"] == "OutOfMemoryError: no room"


def test_a_device_that_is_not_there(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["--device", "cuda:99"])
    assert "--device cuda:99 cannot be used" in capsys.readouterr().err
