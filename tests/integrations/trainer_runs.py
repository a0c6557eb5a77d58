"""A tiny GPT-2 on rows of unequal length, under any Trainer."""

from contextlib import nullcontext
from pathlib import Path

import torch
import transformers

from tests.integrations.support import forget_accelerator
from tests.support import whole

# 22 rows in batches of 2 are windows of 3, 3, 3 and 2 micro-batches.
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "num_train_epochs": 2,
    "learning_rate": 0.01,
    "adam_epsilon": 1e-3,  # Or Adam would blow up the rounding in gradients that are nearly 0.
    "weight_decay": 0.1,
    "warmup_steps": 2,
    "max_grad_norm": 0.9,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


def rows(count=22):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(1, 20, (count, 8), generator=generator, device="cpu")
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8, device="cpu") > 1 + index % 7, -100)}
        for index, row in enumerate(tokens)
    ]


def gpt2(dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=16, n_layer=1, n_head=2, use_cache=False)
    config.bos_token_id = config.eos_token_id = 0
    return transformers.GPT2LMHeadModel(config).bfloat16().to(dtype)


def with_lora(model):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def build(kind, folder, model=None, *, options=None, arguments_class=transformers.TrainingArguments, **arguments):
    forget_accelerator()
    on_cpu = torch.get_default_device().type == "cpu"
    arguments = arguments_class(str(folder), **{**ARGUMENTS, "use_cpu": on_cpu, **arguments})
    trainer = kind(
        model=gpt2() if model is None else model, args=arguments, **{"train_dataset": rows(), **(options or {})}
    )
    if not hasattr(trainer, "step"):
        trainer.accelerator.gradient_accumulation_steps = 1  # From 5.3 to 5.5.0 the stock Trainer divides by it twice.
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def trained(*args, resume=None, **kwargs):
    trainer = build(*args, **kwargs)
    with torch.device("cpu"):  # For the samplers.
        trainer.train(resume_from_checkpoint=resume and str(Path(resume)))
    return trainer


def logs(trainer, *keys):
    return [[entry[key] for key in keys] for entry in trainer.state.log_history if "loss" in entry]


def model_weights(trainer):
    return [whole(each) for each in trainer.model.parameters()]


def assert_as_stock(ours, stock, tolerance=2e-5):
    keys = "step", "loss", "grad_norm", "learning_rate"
    found, expected = (torch.tensor(logs(each, *keys), dtype=torch.float64) for each in (ours, stock))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=0)
    torch.testing.assert_close(model_weights(ours), model_weights(stock), rtol=0, atol=tolerance / 10)
    assert len(found) > 1


class Line(torch.nn.Module):
    """Weights of 1.0, each with a gradient of 1. Under `SLOWLY` an update takes 2e-4 off, which bf16 cannot hold."""

    def __init__(self, dtype=torch.bfloat16, size=8):
        super().__init__()
        self.first, self.second = (torch.nn.Parameter(torch.ones(size, dtype=dtype)) for _ in range(2))

    def forward(self, input_ids, labels):
        return {"loss": self.first.float().sum() + self.second.float().sum()}


SLOWLY = {
    "optim": "sgd",
    "learning_rate": 2e-4,
    "lr_scheduler_type": "constant",
    "warmup_steps": 0,
    "weight_decay": 0,
    "max_grad_norm": 0,
    "gradient_accumulation_steps": 1,
}


def exact_weights(trainer):
    """The model's parameters by name, at their masters' precision."""
    with trainer.step.fp32_weights() if hasattr(trainer, "step") else nullcontext():
        return {name: whole(each).float() for name, each in trainer.model.named_parameters()}


def distance(found, expected, start):
    """How far `found` is from `expected`, as a share of how far that has moved from `start`."""
    found, expected, start = (torch.cat([each[key].flatten() for key in expected]) for each in (found, expected, start))
    return ((found - expected).norm() / (expected - start).norm()).item()


def best_after(update):
    """Arguments and options with which the checkpoint of that update is the best one."""

    class Scoring(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            metrics["eval_loss"] = abs(state.global_step - update)

    arguments = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    return arguments | {"load_best_model_at_end": True}, {"callbacks": [Scoring()], "eval_dataset": rows(2)}
