"""Trainer and Accelerate with FSDP2, as they wrap a model by default. They offer it only on a GPU."""

import importlib.util
from contextlib import nullcontext
from itertools import compress
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from ampstep import Compact, LossScale, OptimizerStep, UnsupportedError, cast_model
from tests.integrations.support import as_under_torchrun, forget_accelerator
from tests.support import assert_same, whole

MISSING = [name for name in ("accelerate", "peft", "transformers") if importlib.util.find_spec(name) is None]
pytestmark = [
    pytest.mark.ranks(2),
    pytest.mark.cuda_only,
    pytest.mark.every_case,
    pytest.mark.skipif(bool(MISSING), reason=f"{MISSING} not installed"),
]

# Relative to the size of the update.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
SHARDED_FILES = {"state_dict_type": "SHARDED_STATE_DICT"}


def masters(run):
    """The trained weights of a Trainer or an `AccelerateRun`, at their full precision."""
    trained = [each.requires_grad for group in run.optimizer.param_groups for each in group["params"]]
    with run.step.fp32_weights():
        named = compress(run.step.named_parameters(), trained)
        return {name: whole(each.detach().cuda()).cpu() for name, each in named}


def comparable(weights):
    return {name: each.tolist() for name, each in weights.items()}


class Job(NamedTuple):
    dtype: torch.dtype = torch.float32
    mixed: str | None = None
    fsdp: dict | None = None
    storage: Compact | None = None
    lora: bool = False
    arguments: dict | None = None

    @property
    def computes_in(self):
        return {"bf16": torch.bfloat16, "fp16": torch.float16, None: self.dtype}[self.mixed]

    @property
    def shards_dtype(self):
        """Under mixed precision, Accelerate by itself widens the trained weights."""
        return torch.float32 if self.mixed else self.dtype


JOBS = {
    "fp32": Job(),
    "fp32, sharded files, activation checkpointing": Job(fsdp=SHARDED_FILES | {"activation_checkpointing": True}),
    "fp32, offload": Job(fsdp={"cpu_offload": True}),
    "fp32, lora": Job(lora=True),
    "bf16=True": Job(mixed="bf16"),
    "bf16=True on a bf16 model, compact": Job(torch.bfloat16, "bf16", storage=Compact(32, 8)),
    "fp16=True, sharded files": Job(mixed="fp16", fsdp=SHARDED_FILES),
    "bf16 model": Job(torch.bfloat16),
    "bf16 model, compact, sharded files": Job(torch.bfloat16, fsdp=SHARDED_FILES, storage=Compact(24, 8)),
    "bf16 model, compact, offload": Job(torch.bfloat16, fsdp={"cpu_offload": True}, storage=Compact(24, 16)),
    "bf16 model, lora, sharded files": Job(torch.bfloat16, fsdp=SHARDED_FILES, lora=True),
}


def trainer_for(job, folder, model=None, *, kind=None, step_options=None, **arguments):
    from ampstep.integrations.transformers import AmpStepTrainer
    from tests.integrations import sharded_runs as runs
    from tests.integrations.trainer_runs import build, rows

    options = {"train_dataset": rows(runs.ROWS), "eval_dataset": runs.held_out()}
    if kind is None:
        options["step_options"] = {"storage": job.storage, **(step_options or {})}
    arguments = {
        "use_cpu": False,
        "fsdp": True,
        "fsdp_config": dict(job.fsdp or {}),
        "train_sampling_strategy": "sequential",
        "lr_scheduler_type": "constant",
        "learning_rate": runs.ADAMW["lr"],
        "adam_epsilon": runs.ADAMW["eps"],
        "weight_decay": runs.ADAMW["weight_decay"],
        "max_grad_norm": runs.MAX_NORM,
        "label_names": ["labels"],
        **({job.mixed: True} if job.mixed else {}),
        **(job.arguments or {}),
        **arguments,
    }
    model = runs.llama(job.dtype, lora=job.lora) if model is None else model
    return build(kind or AmpStepTrainer, folder, model, options=options, **arguments)


def resumed(trainer, checkpoint):
    dist.barrier()
    trainer.train(resume_from_checkpoint=str(checkpoint))
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


@pytest.mark.parametrize("name", JOBS)
@as_under_torchrun
def test_trainer_from_start_to_export(name, tmp_path):
    from safetensors.torch import load_file

    from tests.integrations.sharded_runs import PlainRun

    job = JOBS[name]
    plain, tolerance = PlainRun(job.lora), TOLERANCE[job.computes_in]
    scale = {"loss_scale": LossScale(init_scale=256.0, growth_interval=2)} if job.mixed == "fp16" else {}
    every = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 3}
    straight = trainer_for(job, tmp_path, step_options=scale, **every)
    straight.train()
    weights = masters(straight)
    plain.assert_close(weights, tolerance)
    assert logged(straight, "grad_norm") == pytest.approx(plain.norms, rel=tolerance / 2)
    assert logged(straight, "loss") == pytest.approx(plain.losses, rel=tolerance / 10)
    assert logged(straight, "eval_loss") == pytest.approx(plain.held_out_losses, rel=tolerance / 10)

    straight.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    straight.save_model(str(tmp_path / "export"))
    dist.barrier()
    exported = load_file(next((tmp_path / "export").glob("*model.safetensors")))
    for key, master in weights.items():
        saved = exported[key.replace(".default", "")]
        assert saved.dtype is job.dtype
        torch.testing.assert_close(saved.float(), master, rtol=2**-8 if saved.dtype is torch.bfloat16 else 0, atol=0)

    second = resumed(trainer_for(job, tmp_path, step_options=scale), tmp_path / "checkpoint-3")
    assert_same(masters(second), weights)
    assert (second.step.updates, second.step.loss_scale) == (4, straight.step.loss_scale)
    return comparable(weights)


def as_in_accelerate_1_15():
    """That release hands its own wrapper to torch, which calls `step()` to get a state that it can load into."""
    from accelerate.utils import fsdp_utils

    return mock.patch.object(fsdp_utils, "_unwrap_optimizer", lambda optimizer: optimizer, create=True)


@pytest.mark.parametrize("name", ["fp32", "fp16=True, sharded files"])
@as_under_torchrun
def test_trainer_resumes_exactly_on_accelerate_1_15(name, tmp_path):
    with as_in_accelerate_1_15():
        straight = trainer_for(JOBS[name], tmp_path, save_strategy="steps", save_steps=3)
        straight.train()
        second = resumed(trainer_for(JOBS[name], tmp_path), tmp_path / "checkpoint-3")
    assert_same(masters(second), masters(straight))
    assert straight.step.updates > 1


@pytest.mark.parametrize("name", ["fp32", "bf16 model, compact, sharded files"])
@as_under_torchrun
def test_a_checkpoint_before_the_first_update_changes_nothing(name, tmp_path):
    """To save an optimizer that has no state, torch lets it take a step, and Adam counts that."""

    def run(resume=None, **arguments):
        trainer = trainer_for(JOBS[name], tmp_path, max_steps=2, **arguments)
        compute = trainer.compute_loss
        trainer.compute_loss = lambda *a, **k: compute(*a, **k) * (1 if trainer.state.global_step else torch.nan)
        dist.barrier()
        trainer.train(resume_from_checkpoint=resume)
        assert (trainer.step.skips, trainer.step.updates) == (1, 1)
        return masters(trainer)

    expected = run()
    assert_same(run(save_strategy="steps", save_steps=1), expected)
    assert_same(run(resume=str(tmp_path / "checkpoint-1")), expected)


@pytest.mark.parametrize("stock_comes", ["first", "second"])
@as_under_torchrun
def test_each_trainer_resumes_the_others_checkpoint(stock_comes, tmp_path):
    from transformers import Trainer

    from tests.integrations.sharded_runs import PlainRun

    first, second = (Trainer, None) if stock_comes == "first" else (None, Trainer)
    trainer_for(Job(), tmp_path, kind=first, max_steps=2, save_strategy="steps", save_steps=2).train()
    model = resumed(trainer_for(Job(), tmp_path, kind=second), tmp_path / "checkpoint-2").model
    weights = {name: whole(each).cpu() for name, each in model.named_parameters()}
    PlainRun().assert_close(weights, TOLERANCE[torch.float32])


@as_under_torchrun
def test_trainer_refuses_a_cast_model_with_a_fix_that_works(tmp_path):
    from tests.integrations.sharded_runs import PlainRun, llama

    with pytest.raises(UnsupportedError, match=r"p\.data = p\.data\.to\(torch\.bfloat16\)"):
        trainer_for(Job(), tmp_path, cast_model(llama(), torch.bfloat16)).train()
    model = cast_model(llama(), torch.bfloat16)
    for p in model.parameters():
        p.data = p.data.to(torch.bfloat16)
    (trainer := trainer_for(Job(), tmp_path, model)).train()
    PlainRun().assert_close(masters(trainer), TOLERANCE[torch.bfloat16])


class AccelerateRun:
    def __init__(self, job, seed=0):
        from accelerate import Accelerator, FullyShardedDataParallelPlugin

        from tests.integrations.sharded_runs import ADAMW, MAX_NORM, llama

        forget_accelerator()
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap", **(job.fsdp or {})
        )
        self.accelerator = Accelerator(fsdp_plugin=plugin, mixed_precision=job.mixed or "no")
        model = llama(job.dtype, lora=job.lora, seed=seed)
        self.model, self.optimizer = self.accelerator.prepare(model, torch.optim.AdamW(model.parameters(), **ADAMW))
        self.step = OptimizerStep(
            self.optimizer, self.model, accumulation_steps=3, max_grad_norm=MAX_NORM, storage=job.storage
        )

    def update(self, window):
        from tests.integrations.sharded_runs import stacked

        for first in range(2 * dist.get_rank(), len(window), 4):
            batch = stacked(window[first : first + 2], self.accelerator.device)
            with nullcontext() if self.step.will_update else self.accelerator.no_sync(self.model):
                with self.step.autocast():
                    loss = self.model(**batch).loss
                result = self.step(loss, weight=int((batch["labels"][:, 1:] != -100).sum()))
        return result if result.updated else self.step.flush()

    def state(self):
        return {"model": get_model_state_dict(self.model), "step": self.step}


@pytest.mark.parametrize(
    "job",
    [
        Job(fsdp={"activation_checkpointing": True}),
        Job(mixed="bf16", fsdp={"cpu_ram_efficient_loading": True}),
        Job(torch.bfloat16, "bf16", lora=True),
        Job(torch.bfloat16, storage=Compact(24, 8)),
        Job(torch.bfloat16, fsdp={"cpu_offload": True, "cpu_ram_efficient_loading": True}),
    ],
    ids=["fp32", "mixed", "mixed, lora", "bf16 model, compact", "bf16 model, offload"],
)
@as_under_torchrun
def test_accelerate_from_start_to_export(job, tmp_path):
    from tests.integrations.sharded_runs import PlainRun, held_out, stacked, windows

    plain, straight, tolerance = PlainRun(job.lora), AccelerateRun(job), TOLERANCE[job.computes_in]
    for index, window in enumerate(windows()):
        result = straight.update(window)
        assert result.grad_norm == pytest.approx(plain.norms[index], rel=tolerance / 2)
        with torch.no_grad():
            loss = straight.model(**stacked(held_out(), straight.accelerator.device)).loss.item()
        assert (result.loss, loss) == pytest.approx((plain.losses[index], plain.held_out_losses[index]), tolerance / 10)
        if index == 2:
            dcp.save(straight.state(), checkpoint_id=tmp_path)
    weights = masters(straight)
    plain.assert_close(weights, tolerance)

    with straight.step.fp32_weights():
        exported = straight.accelerator.get_state_dict(straight.model)
    if straight.accelerator.is_main_process:
        assert_same({name: exported[name] for name in weights}, weights)

    second = AccelerateRun(job, seed=1)
    dcp.load(state := second.state(), checkpoint_id=tmp_path)
    set_model_state_dict(second.model, state["model"])
    second.update(windows()[3])
    assert_same(masters(second), weights)
    return comparable(weights)
