"""Inside the frameworks, and with their files, a job with no option set gets the right result or an error."""

import errno
import subprocess
import sys

import pytest
import torch
from torch import nn

from ampstep import CheckpointError, OptimizerStep, UnsupportedError, fp32_state_dict
from ampstep.integrations import files
from tests.integrations.support import small_mixture
from tests.support import assert_same

lightning, transformers, accelerate = map(pytest.importorskip, ("lightning", "transformers", "accelerate"))

from safetensors.torch import load_file

from ampstep.integrations.accelerate import prepare_step
from ampstep.integrations.lightning import AmpStepPrecision, StreamingCheckpointIO
from ampstep.integrations.transformers import AmpStepTrainer
from tests.integrations.accelerate_runs import Ours
from tests.integrations.lightning_runs import make_trainer
from tests.integrations.trainer_runs import trained

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::UserWarning")]


def exact_state(trainer):
    with trainer.step.fp32_weights():
        return {name: each.float().clone() for name, each in trainer.model.state_dict().items()}


@pytest.mark.parametrize("storage", [None, "24/8"])
def test_a_mixture_of_experts_resumes_and_exports(storage, tmp_path, caplog):
    def run(**options):
        return trained(
            AmpStepTrainer,
            tmp_path,
            small_mixture().bfloat16(),
            max_steps=3,
            options={"step_options": {"storage": storage}},
            **options,
        )

    expected = exact_state(run(save_strategy="steps", save_steps=1))
    assert_same(exact_state(run(resume=tmp_path / "checkpoint-2")), expected)
    assert not [each for each in caplog.records if each.name == "ampstep"]
    saved = load_file((last := tmp_path / "checkpoint-3") / "model.safetensors")
    exported = fp32_state_dict(saved, torch.load(last / "ampstep.pt"))
    assert exported.keys() == saved.keys()
    experts = "model.layers.1.mlp.experts"
    assert_same(exported[f"{experts}.2.up_proj.weight"], expected[f"{experts}.gate_up_proj"][2, 8:])
    assert_same(exported[f"{experts}.3.down_proj.weight"], expected[f"{experts}.down_proj"][3])


class Student(lightning.LightningModule):
    """Its loss has a gradient of `slopes[batch]`. A teacher follows it with a momentum of 0.996."""

    def __init__(self, lr=0.0, teacher=None, is_frozen=True):
        super().__init__()
        self.student, self.head, self.lr = nn.Parameter(torch.ones(())), nn.Linear(1, 1), lr
        self.teacher = nn.Parameter(torch.tensor(1.5) if teacher is None else teacher, not is_frozen)

    def training_step(self, batch):
        self.teacher.data.mul_(0.996).add_(self.student.data, alpha=0.004)
        return self.student.float() * batch

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([self.student, *self.head.parameters()], lr=self.lr)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def fitted(module, slopes, plugin=None, window=1):
    trainer = make_trainer(plugin or AmpStepPrecision("bf16-master"), max_epochs=1, accumulate_grad_batches=window)
    trainer.fit(module, torch.utils.data.DataLoader(torch.tensor(slopes), None))
    return module


@pytest.mark.every_case
@pytest.mark.parametrize("is_frozen", [True, False])
def test_a_teacher_that_no_optimizer_has_stays_fp32(is_frozen):
    module = fitted(Student(is_frozen=is_frozen), [1.0] * 100)
    assert module.teacher.item() == pytest.approx(1 + 0.5 * 0.996**100, abs=1e-5)
    assert module.student.dtype is torch.bfloat16


def test_a_student_beside_a_16_bit_teacher_is_cast():
    plugin = AmpStepPrecision("bf16-master", keep_fp32=lambda name, module: name == "head")
    module = fitted(Student(teacher=torch.tensor(1.5).bfloat16()), [1.0], plugin)
    assert (module.student.dtype, module.head.weight.dtype) == (torch.bfloat16, torch.float32)


def test_a_short_window_is_a_mean_and_a_scheduler_waits_on_a_skip():
    assert fitted(Student(lr=0.25), [1.0] * 5, window=4).student.item() == 0.5
    module = fitted(Student(lr=0.25), [1.0, torch.nan, 1.0])
    assert (module.student.item(), module.lr_schedulers().last_epoch) == (0.5, 2)


@pytest.mark.every_case
@pytest.mark.parametrize("framework", ["Lightning", "Fabric", "Accelerate"])
def test_a_schedule_free_optimizers_modes_pass_through_each_wrapper(framework):
    schedulefree = pytest.importorskip("schedulefree")

    class Module(Student):
        def configure_optimizers(self):
            return schedulefree.AdamWScheduleFree([self.student], lr=2e-4)

        def on_train_start(self):
            self.optimizers().train()

        def on_train_end(self):
            self.optimizers().eval()

    plain = (expected := Module()).configure_optimizers()
    plain.train()
    for _ in range(5):
        expected.student.grad = torch.ones(())
        plain.step()
    plain.eval()
    if framework == "Lightning":
        step = fitted(Module(), [1.0] * 5).trainer.precision_plugin.step
    else:
        wrap = (
            lightning.Fabric(accelerator="cpu").setup_optimizers
            if framework == "Fabric"
            else accelerate.Accelerator(cpu=True).prepare
        )
        step = OptimizerStep(optimizer := wrap((module := Module().bfloat16()).configure_optimizers()))
        optimizer.train()
        for _ in range(5):
            step(module.student.float())
        optimizer.eval()
    assert next(step.named_parameters())[1].item() == expected.student.item()


@pytest.mark.every_case
@pytest.mark.parametrize("folder", ["new", "reused", "numbered"])
def test_a_save_that_was_killed_before_the_steps_file_is_refused(folder, tmp_path, monkeypatch):
    naming = accelerate.utils.ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=folder == "numbered")
    run, place = Ours(project_config=naming).train(0, 2), None if folder == "numbered" else tmp_path
    if folder == "reused":
        run.save(place).train(2, 4)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(files, "save_whole", lambda *_: 1 / 0)
        run.save(place)
    before = run.train(4, 6).weights(), run.step.updates
    with pytest.raises(CheckpointError, match="cut short"):
        run.load(place)
    assert_same((run.weights(), run.step.updates), before)


def test_an_accelerate_that_cannot_resume_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(accelerate.Accelerator, "load_state", lambda self, input_dir=None, **kwargs: None)
    accelerator = accelerate.Accelerator(cpu=True)
    with pytest.raises(UnsupportedError, match="Accelerate 1.8"):
        prepare_step(accelerator, accelerator.prepare(torch.optim.SGD([nn.Parameter(torch.ones(1))])))


KILLED = """
import os, pathlib, sys
from ampstep.integrations.files import save_whole
class Killing:
    def __reduce__(self):
        os._exit(9)
for index in range(3):
    if not os.fork():
        save_whole(Killing(), pathlib.Path(sys.argv[1], f"{index}.ckpt"))
    os.wait()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and limits the size of files")
def test_saves_that_were_killed_leave_nothing_behind_the_next(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED, tmp_path], check=True)
    assert len(list(tmp_path.iterdir())) == 1

    class SavingMeanwhile:
        def __reduce__(self):
            StreamingCheckpointIO().save_checkpoint({}, tmp_path / "other.ckpt")
            return int, ()

    StreamingCheckpointIO().save_checkpoint({"value": SavingMeanwhile()}, tmp_path / "last.ckpt")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["last.ckpt", "other.ckpt"]


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and limits the size of files")
def test_a_disk_that_is_full_is_named_and_the_last_file_stays(tmp_path):
    import resource

    (io := StreamingCheckpointIO()).save_checkpoint({"old": 1}, path := tmp_path / "last.ckpt")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, before[1]))
    try:
        with pytest.raises(OSError, match="Nothing was saved.*last.ckpt") as raised:
            io.save_checkpoint({"new": torch.ones(2**20)}, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (raised.value.errno, list(tmp_path.iterdir()), torch.load(path)) == (errno.EFBIG, [path], {"old": 1})
