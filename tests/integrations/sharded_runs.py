"""A tiny Llama with tied embeddings for the frameworks to shard, and plain torch on one process to compare with."""

import torch
import transformers

from tests.integrations.trainer_runs import rows

# Two ranks with batches of 2 and windows of 3 take 12 rows per update, so each epoch ends with a short window.
ROWS, ROWS_PER_UPDATE, EPOCHS = 20, 12, 2
MAX_NORM = 0.9
# With the default epsilon, Adam would hide a gradient that is off by a factor.
ADAMW = {"lr": 0.02, "eps": 0.05, "weight_decay": 0.0}


def llama(dtype=torch.float32, *, lora=False, seed=0):
    """Its weights are the same in every dtype, and some of its sizes do not divide by two."""
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=21,
        hidden_size=16,
        intermediate_size=9,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.1,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    if lora:
        import peft

        adapters = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, adapters)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().to(dtype)
    return model


def stacked(some_rows, device="cpu"):
    return {key: torch.stack([row[key] for row in some_rows]).to(device) for key in some_rows[0]}


def windows():
    everything = rows(ROWS)
    return [everything[first : first + ROWS_PER_UPDATE] for first in range(0, ROWS, ROWS_PER_UPDATE)] * EPOCHS


def trained_weights(model):
    return {name: each.detach().clone() for name, each in model.named_parameters() if each.requires_grad}


class PlainRun:
    """fp32 on the CPU, with each window as one batch."""

    def __init__(self, lora=False, max_norm=MAX_NORM):
        model = llama(lora=lora)
        self.start, optimizer = trained_weights(model), torch.optim.AdamW(model.parameters(), **ADAMW)
        self.losses, self.norms, self.held_out_losses = [], [], []
        for window in windows():
            (loss := model(**stacked(window)).loss).backward()
            self.losses.append(loss.item())
            self.norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm).item())
            optimizer.step()
            optimizer.zero_grad()
            self.held_out_losses.append(model(**stacked(held_out())).loss.item())
        self.weights = trained_weights(model)

    def assert_close(self, weights, tolerance):
        """Relative to how far each tensor has moved."""
        assert weights.keys() == self.weights.keys()
        for name, expected in self.weights.items():
            error, moved = (weights[name] - expected).norm(), (expected - self.start[name]).norm()
            assert error <= tolerance * moved + 3e-7, (name, error, moved)


def held_out():
    """Every token counts, so that the mean of the batches' losses is the loss of all."""
    return [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in rows(4)]
