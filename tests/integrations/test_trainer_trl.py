"""TRL's trainers and callbacks on a bf16 model, beside their own fp32 runs."""

import pytest
import torch

pytest.importorskip("trl")
peft = pytest.importorskip("peft")

import trl
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Trainer

from ampstep.integrations.transformers import AmpStepMixin, AmpStepTrainer
from tests.integrations import trl_runs
from tests.integrations.sharded_runs import llama
from tests.integrations.support import forget_accelerator
from tests.integrations.trainer_runs import SLOWLY, Line, build, distance, exact_weights

pytestmark = [pytest.mark.cpu_only, pytest.mark.full, pytest.mark.filterwarnings("ignore::UserWarning")]
each_storage = pytest.mark.parametrize("storage", [None, "32/8"])

JOBS = {
    "SFT": (["text"], {}, {}),
    "DPO": (["prompt", "chosen", "rejected"], {}, {}),
    "GRPO": (
        ["prompt"],
        {"num_generations": 2, "max_completion_length": 3, "beta": 0.01},
        {"reward_funcs": trl_runs.reward},
    ),
}


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    trl_runs.keep_offline(monkeypatch)


@pytest.mark.parametrize(("name", "lora"), [*((name, False) for name in JOBS), ("DPO", True)])
def test_two_phases_with_trls_defaults(name, lora, tmp_path):
    """Those are bf16 autocast and activation checkpointing."""
    columns, arguments, options = JOBS[name]
    folder, stock = trl_runs.model_folder(tmp_path / "model"), getattr(trl, f"{name}Trainer")

    def run(kind, dtype, **more):
        forget_accelerator()
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        if lora:  # TRL gives a quantized model's adapters 16 bits, and copies a given adapter as the reference.
            torch.manual_seed(0)
            config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
            model = peft.get_peft_model(model.float(), config)
            for each in model.parameters():
                each.data = each.data.bfloat16().to(dtype)
        gently = {"learning_rate": 2e-5, "adam_epsilon": 1e-3, "max_steps": 2, "per_device_train_batch_size": 4}
        config = getattr(trl, f"{name}Config")(str(tmp_path), use_cpu=True, disable_tqdm=True, **gently, **arguments)
        trainer = kind(model, args=config, train_dataset=trl_runs.dataset_of(*columns), **options, **more)
        start = {key: each.detach().float().clone() for key, each in trainer.model.named_parameters()}
        trainer.train()
        trainer.train()
        return exact_weights(trainer), start

    expected, start = run(stock, torch.float32)
    for storage in (None, "32/8"):
        found, _ = run(type("Ours", (AmpStepMixin, stock), {}), torch.bfloat16, step_options={"storage": storage})
        assert distance(found, expected, start) < 0.1


@each_storage
@pytest.mark.parametrize("share", [0.02, 0.6])
def test_the_reference_model_follows_the_masters(share, storage, tmp_path):
    """With a share of 0.02 each move is below half a step of bf16, so by TRL's own arithmetic it would stay at 1."""
    reference = Line()
    callback = trl.SyncRefModelCallback(reference, None)
    options = {"callbacks": [callback], "step_options": {"storage": storage}}
    trainer = build(AmpStepTrainer, tmp_path, Line(), options=options, **SLOWLY | {"learning_rate": 1e-3}, max_steps=20)
    vars(trainer.args).update(ref_model_sync_steps=1, ref_model_mixup_alpha=share)
    trainer.train()
    trainer.train()
    expected = 1.0
    for update in range(1, 41):
        expected += share * (1 - update * 1e-3 - expected)
    assert reference.first[0].item() == pytest.approx(expected, abs=2**-9 / (1 if share < 0.5 else share))
    assert "sync_target_model" not in vars(callback)


@each_storage
def test_bema_averages_the_masters(storage, tmp_path):
    def run(kind, dtype, **options):
        options["callbacks"] = [trl.BEMACallback(update_freq=1, update_after=1)]
        build(kind, tmp_path, llama(dtype), options=options, learning_rate=2e-5, warmup_steps=0, max_steps=6).train()
        return {key: each.clone() for key, each in load_file(tmp_path / "bema" / "model.safetensors").items()}

    expected, found = (
        run(Trainer, torch.float32),
        run(AmpStepTrainer, torch.bfloat16, step_options={"storage": storage}),
    )
    assert distance(found, expected, llama().state_dict()) < 0.1
