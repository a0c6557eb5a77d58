import json
import subprocess
import sys

import pytest
import torch

from ampstep.demo.cli import main
from tests.support import MODES


def run_json(capsys, *arguments):
    assert main(["--json", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.full
def test_every_mode_learns_what_fp32_does(capsys, device):
    reports = run_json(capsys, "--updates", "20", "--device", device)
    assert [report["precision"] for report in reports] == MODES
    for report in reports:
        assert report["updates"] == 20 and report["final_loss"] < 0.75 * report["first_loss"]
        assert report["final_loss"] == pytest.approx(reports[0]["final_loss"], rel=0.03)
        assert report["held_out_loss"] == pytest.approx(reports[0]["held_out_loss"], rel=0.03)


def test_the_seed_decides_the_run_and_the_engine_does_not(capsys, engine):
    def final_loss(seed, engine):
        (report,) = run_json(capsys, "--precision", "fp32", "--updates", "3", "--seed", seed, "--engine", engine)
        assert report["engine"] == engine
        return report["final_loss"]

    assert final_loss("1", engine) == pytest.approx(final_loss("1", "torch"), rel=1e-4)
    assert final_loss("1", engine) != final_loss("-2", engine)


def test_a_compact_run_learns_the_same_in_fewer_bytes(capsys):
    arguments = "--precision", "bf16-master", "--updates", "3"
    (default,), (compact,) = run_json(capsys, *arguments), run_json(capsys, *arguments, "--compact", "24/8")
    assert [round(each["bytes_per_parameter"]) for each in (default, compact)] == [14, 5]
    assert compact["final_loss"] == pytest.approx(default["final_loss"], rel=0.01)
    with pytest.raises(SystemExit):
        main(["--compact", "8/24"])
    assert "master_bits must be" in capsys.readouterr().err


def test_the_table_a_text_of_ones_own_and_the_plot(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "text").write_bytes(bytes(range(165)) * 2)
    arguments = ["--text", str(tmp_path / "text"), "--plot", str(tmp_path / "curves.svg")]
    assert main(["--precision", "fp32", "bf16", "--updates", "2", *arguments]) == 0
    out, err = capsys.readouterr()
    assert "330 bytes" in out and [line.split()[0] for line in out.splitlines()[-3:]] == ["mode", "fp32", "bf16"]
    assert "update 2/2" in err and "bf16" in (tmp_path / "curves.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("--text {}/missing", "No such file"),
        ("--text {}", "directory"),
        ("--text {}/empty", "is empty"),
        ("--text {}/short", "too short"),
        ("--updates 0", "--updates"),
        ("--device abacus", "--device abacus"),
        ("--device cuda:99", "--device cuda:99"),
        ("--fsdp", "torchrun"),
        ("--plot {}/nowhere/curves.png", "--plot"),
        ("--plot {}/curves.txt", "--plot"),
    ],
)
def test_bad_input_gets_one_line(capsys, tmp_path, arguments, says):
    (tmp_path / "empty").touch()
    (tmp_path / "short").write_text("To be")
    assert main([word.format(tmp_path) for word in arguments.split()]) == 1
    out, err = capsys.readouterr()
    assert out == "" and len(err.splitlines()) == 1 and says in err


@pytest.mark.cpu_only
@pytest.mark.full
def test_without_numba_it_runs_on_torchs_fused_kernels():
    script = "import runpy, sys; sys.modules['numba'] = None; runpy.run_module('ampstep', run_name='__main__')"
    command = [sys.executable, "-c", script, "--json", "--updates", "1", "--precision", "fp32", "--device", "cpu"]
    assert json.loads(subprocess.run(command, check=True, capture_output=True).stdout)[0]["engine"] == "torch-fused"
    named = subprocess.run([*command, "--engine", "numba"], capture_output=True, text=True)
    assert named.returncode == 1 and len(named.stderr.splitlines()) == 1 and "'fast'" in named.stderr


@pytest.mark.cpu_only
@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "wait_event"), reason="this torch has no FSDP2 on a CPU")
@pytest.mark.full
def test_ddp_and_fsdp_under_torchrun_agree_and_only_one_rank_prints():
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    launch += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "-m", "ampstep"]
    losses = []
    for flags in ([], ["--fsdp"]):
        command = [*launch, "--json", "--updates", "5", "--device", "cpu", *flags]
        reports = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=600).stdout)
        assert all(report["final_loss"] < report["first_loss"] for report in reports)
        losses += [report["final_loss"] for report in reports]
    assert losses == pytest.approx([losses[0]] * 10, rel=0.01)
