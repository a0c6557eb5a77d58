"""Offload inside Trainer, and the commands of the manual's page on memory."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import cuda_standin
from tests.integrations.support import fresh_frameworks
from tests.memory import SIZE, TENSORS, Alive, Wide
from tests.support import assert_same

pytestmark = pytest.mark.cuda_only
transformers = pytest.importorskip("transformers")
ROOT = Path(__file__).parents[2]


def test_a_save_and_a_resume_take_a_byte_for_each_parameter_and_the_largest_tensor(tmp_path, monkeypatch):
    from ampstep.integrations.transformers import AmpStepTrainer
    from tests.integrations.trainer_runs import build, exact_weights

    monkeypatch.setattr("ampstep.storage.packs.CAPACITY", {"cpu": 2**12, "other": 2**12})
    peaks = []

    class Measured(AmpStepTrainer):
        def _save_optimizer_and_scheduler(self, folder):
            self._measure(super()._save_optimizer_and_scheduler, folder)

        def _load_optimizer_and_scheduler(self, folder):
            self._measure(super()._load_optimizer_and_scheduler, folder)

        def _measure(self, method, folder):
            with Alive(TENSORS * SIZE, "cpu", counts_files=False) as alive:
                method(folder)
            peaks.append(alive.per_parameter())

    def run(where, resume=None):
        options = {"step_options": {"storage": "24/8/8", "offload": where}}
        with fresh_frameworks(), torch.device("cpu"):
            arguments = {"use_cpu": False, "max_steps": 3, "save_strategy": "steps", "save_steps": 2}
            trainer = build(Measured if where else AmpStepTrainer, tmp_path, Wide(), options=options, **arguments)
            trainer.train(resume_from_checkpoint=resume)
            return exact_weights(trainer)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    expected = run(None)
    assert_same([run("all"), run("all", str(tmp_path / "checkpoint-2"))], [expected, expected])
    assert 1 <= max(peaks) <= 1 + 4 / TENSORS


_ON_THE_STAND_IN = """
import os, sys

sys.modules["triton"] = sys.modules["kernels"] = None  # TRL would run kernels of its own.
import tests.cuda_standin.installed
import torch

torch.cuda.device_count = lambda: int(os.environ["GPUS"])
_start = torch.distributed.init_process_group
torch.distributed.init_process_group = lambda backend=None, device_id=None, **options: _start("gloo", **options)
"""


@pytest.mark.every_case
@pytest.mark.parametrize("number", [0, 1], ids=["one GPU", "FSDP2"])
def test_the_commands_of_the_manual_train_save_and_resume(number, tmp_path):
    pytest.importorskip("trl")
    from tests.integrations import trl_runs

    if torch.cuda.device_count() <= number:
        pytest.skip("needs two GPUs")
    with torch.device("cpu"):
        model = trl_runs.model_folder(tmp_path / "model")
        trl_runs.dataset_of("text").to_json(tmp_path / "data" / "train.json")
    printed = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "memory.md").read_text(), re.DOTALL)[number]
    command = shlex.split(printed.replace("\\\n", " "))
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "2", "--main_process_port", "0"]
    command[: 1 + number] = launch if number else [sys.executable]
    command += ["--model", model, "--dataset", str(tmp_path / "data"), "--output_dir", str(tmp_path / "run")]
    variables = {
        "CI": "1",
        "HF_HUB_OFFLINE": "1",
        "GPUS": str(number + 1),
        "CUDA_VISIBLE_DEVICES": "0,1"[: 2 * number + 1],
    }
    if cuda_standin.is_installed():
        (tmp_path / "sitecustomize.py").write_text(_ON_THE_STAND_IN)
        command += ["--model_init_kwargs", '{"use_kernels": false}']
        variables["PYTHONPATH"] = os.pathsep.join([str(tmp_path), str(ROOT)])
    for more in (
        ["--max_steps", "1"],
        ["--max_steps", "2", "--resume_from_checkpoint", f"{tmp_path}/run/checkpoint-1"],
    ):
        done = subprocess.run(command + more, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "precision='bf16-master'" in done.stdout and f"updates={more[1]}" in done.stdout
    assert ("\n  host " in done.stdout) == (number == 0)
