"""Fine-tunes distilgpt2 three times under Trainer: in fp32, in bf16, and in bf16 with `AmpStepTrainer`.

python -m bench.trainer_quality
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments

from ampstep.integrations.transformers import AmpStepTrainer
from bench.products import fast_bf16_products

MODEL, TOKENS, HELD_OUT = "distilbert/distilgpt2", 64, 32
RUNS = {
    "Trainer, fp32": (Trainer, torch.float32),
    "Trainer, bf16": (Trainer, torch.bfloat16),
    "AmpStepTrainer, bf16": (AmpStepTrainer, torch.bfloat16),
}


def rows():
    """Python's help topics, in pieces, shuffled."""
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    pieces = torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(text, verbose=False)).split(TOKENS)[:-1]
    order = torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": pieces[index], "labels": pieces[index]} for index in order]


@torch.no_grad()
def held_out_loss(model, held_out):
    """In fp32 for all, from the weights that `save_model` would write."""
    tokens = torch.stack([row["input_ids"] for row in held_out]).to(model.device)
    model = model.float().eval()
    return torch.stack([model(part, labels=part).loss for part in tokens.split(4)]).mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=60)
    parser.add_argument("--lr", type=float, default=2e-5)
    options, data = parser.parse_args(), rows()
    print(f"before: {held_out_loss(AutoModelForCausalLM.from_pretrained(MODEL), data[:HELD_OUT]):.3f}", flush=True)
    for name, (kind, dtype) in RUNS.items():
        no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, **no_dropout)
        with tempfile.TemporaryDirectory() as folder:
            settings = {"max_steps": options.updates, "learning_rate": options.lr, "per_device_train_batch_size": 2}
            arguments = TrainingArguments(folder, **settings, save_strategy="no", report_to=[], disable_tqdm=True)
            trainer = kind(model, arguments, train_dataset=data[HELD_OUT:])
            trainer.remove_callback(PrinterCallback)
            with fast_bf16_products():
                trainer.train()
        print(f"{name}: {held_out_loss(model, data[:HELD_OUT]):.3f}", flush=True)


if __name__ == "__main__":
    main()
