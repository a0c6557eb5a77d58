"""Bytes per parameter while Trainer trains, saves, trains again and resumes under `Compact(24, 8)`."""

import gc
import sys

import pytest

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from ampstep.integrations.transformers import AmpStepTrainer
from ampstep.storage import packs
from tests.integrations.trainer_runs import best_after, build
from tests.memory import SIZE, TENSORS, Alive, Wide

pytestmark = [pytest.mark.cpu_only, pytest.mark.full, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


class Peaks(transformers.TrainerCallback):
    """The highest peak in the time before each kind of event."""

    def __init__(self, alive):
        self.alive, self.before = alive, {}

    def note(self, event):
        self.before[event] = max(self.before.get(event, 0), self.alive.per_parameter())

    def on_train_begin(self, *_, **__):
        self.note("begin")

    def on_step_end(self, *_, **__):
        self.note("update")

    def on_save(self, *_, **__):
        self.note("save")

    def on_train_end(self, *_, **__):
        self.note("end")


def test_nothing_takes_more_than_training_does(tmp_path, monkeypatch):
    monkeypatch.setattr(packs, "CAPACITY", {"cpu": 16384, "other": 16384})

    def peaks_of(*resumes):
        gc.collect()
        with Alive(TENSORS * SIZE, counts_files=False) as alive:
            arguments, options = best_after(2)
            options["callbacks"].append(peaks := Peaks(alive))
            options["step_options"] = {"storage": "24/8"}
            arguments |= {"max_steps": 4, "gradient_accumulation_steps": 1}
            trainer = build(AmpStepTrainer, tmp_path, Wide(), options=options, **arguments)
            for resume in resumes:
                trainer.train(resume_from_checkpoint=resume)
        return peaks.before

    for peaks in (peaks_of(None, None), peaks_of(str(tmp_path / "checkpoint-2"))):
        assert 7 < peaks["update"] < 9 and max(peaks.values()) == peaks["update"]
    on_disk = sum(each.stat().st_size for each in (tmp_path / "checkpoint-4").iterdir()) / (TENSORS * SIZE)
    assert 7 < on_disk < 7.1


def test_a_resumed_optimizer_does_not_depend_on_its_file(tmp_path):
    def run(resume, **arguments):
        trainer = build(AmpStepTrainer, tmp_path, Wide(), options={"step_options": {"storage": "32/32"}}, **arguments)
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    run(None, max_steps=1, save_strategy="steps", save_steps=1)
    trainer = run(True, max_steps=2)
    with open("/proc/self/maps") as regions:
        assert str(tmp_path) not in regions.read()
    assert {each["step"].item() for each in trainer.optimizer.state.values()} == {2}
