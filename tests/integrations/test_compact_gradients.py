"""A job that accumulates under "24/8/8" in each framework: its update, its peak, and its resume."""

import gc

import pytest
import torch

from ampstep import Compact
from ampstep.engines.torch_fused import blocks
from ampstep.storage import packs
from tests.integrations.support import forget_accelerator
from tests.memory import Alive

pytestmark = [pytest.mark.cpu_only, pytest.mark.full, pytest.mark.filterwarnings("ignore::UserWarning")]
TENSORS, SIZE, WINDOW, UPDATES, LR = 48, 2**14, 3, 4, 1e-3


def weights():
    return torch.nn.ParameterList(torch.ones(SIZE, dtype=torch.bfloat16) for _ in range(TENSORS))


def loss_of(parameters, index):
    slope = (torch.rand(SIZE, generator=torch.Generator().manual_seed(int(index))) - 0.3).bfloat16()
    return sum((each * slope).sum().float() for each in parameters)


def masters(step, model):
    with step.fp32_weights():
        return torch.stack([each.detach() for each in model.parameters()])


def in_trainer(folder, storage, resumes):
    transformers = pytest.importorskip("transformers")
    from ampstep.integrations.transformers import AmpStepTrainer
    from tests.integrations.trainer_runs import build

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = weights()

        def forward(self, index):
            return {"loss": loss_of(self.weights, index)}

    rows = [{"index": index} for index in range(WINDOW * UPDATES)]
    options = {"train_dataset": rows, "step_options": {"storage": storage}}
    arguments = {"learning_rate": LR, "lr_scheduler_type": transformers.SchedulerType.CONSTANT, "adam_epsilon": 1e-8}
    arguments |= {"weight_decay": 0.01, "max_grad_norm": 1.0, "per_device_train_batch_size": 1, "num_train_epochs": 1}
    arguments |= {"save_strategy": "steps", "save_steps": 2, "train_sampling_strategy": "sequential"}
    trainer = build(AmpStepTrainer, folder, Model(), options=options, **arguments)
    trainer.train(str(folder / "checkpoint-2") if resumes else None)
    return trainer.step, trainer.model


def in_lightning(folder, storage, resumes):
    lightning = pytest.importorskip("lightning")
    from ampstep.integrations.lightning import AmpStepPrecision
    from tests.integrations.lightning_jobs import trainer_for

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weights = weights()

        def training_step(self, index):
            return loss_of(self.weights, index + self.current_epoch * 2 * WINDOW)

        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                self.trainer.save_checkpoint(folder / "run.ckpt")

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=LR)

    plugin, module = AmpStepPrecision("bf16-master", storage=storage), Module()
    options = {"max_epochs": 2, "limit_train_batches": None, "limit_val_batches": 0, "gradient_clip_val": 1.0}
    trainer = trainer_for([plugin], accumulate_grad_batches=WINDOW, **options)
    trainer.fit(
        module, torch.utils.data.DataLoader(range(2 * WINDOW)), ckpt_path=folder / "run.ckpt" if resumes else None
    )
    return plugin.step, module


def in_accelerate(folder, storage, resumes):
    accelerate = pytest.importorskip("accelerate")
    from ampstep.integrations.accelerate import prepare_step

    forget_accelerator()
    accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=WINDOW), weights()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=LR))
    step = prepare_step(accelerator, optimizer, model, storage=storage, accumulation_steps=WINDOW, max_grad_norm=1.0)
    if resumes:
        accelerator.load_state(folder)
    for index in range(5 * resumes, WINDOW * UPDATES):
        step(loss_of(model, index))
        if index == 4:  # The window is open.
            accelerator.save_state(folder)
    return step, model


def by_hand():
    plain = [torch.ones(SIZE, requires_grad=True) for _ in range(TENSORS)]
    optimizer = torch.optim.AdamW(plain, lr=LR)
    for index in range(WINDOW * UPDATES):
        (loss_of(plain, index) / WINDOW).backward()
        if index % WINDOW == WINDOW - 1:
            torch.nn.utils.clip_grad_norm_(plain, 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return torch.stack(plain).detach()


@pytest.mark.parametrize("job", [in_trainer, in_lightning, in_accelerate])
def test_a_job_follows_fp32_in_6_bytes_and_resumes_exactly(job, tmp_path, monkeypatch):
    monkeypatch.setattr(packs, "CAPACITY", {"cpu": 4096, "other": 4096})
    monkeypatch.setattr(blocks, "CAPACITY", {"cpu": 4096, "cuda": 4096})
    gc.collect()
    with Alive(TENSORS * SIZE, counts_files=False) as alive:
        ended = job(tmp_path, lambda *_: Compact(24, 8, 8), resumes=False)
    found, expected = masters(*ended), by_hand()
    assert ended[0].updates == UPDATES and (found - expected).norm() < 0.1 * (expected - 1).norm()
    # A save in mid-window copies the sums, which take a byte.
    assert 6 < alive.per_parameter() < 6.3 + (job is in_accelerate)
    assert torch.equal(masters(*job(tmp_path, "24/8/8", resumes=True)), found)
