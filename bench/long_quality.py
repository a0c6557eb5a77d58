"""The held-out loss of the demo's model after a long run with a decaying rate, beside plain loops in fp32.

python -m bench.long_quality
"""

import argparse
import statistics
from contextlib import nullcontext
from unittest import mock

import torch
from torch.optim.lr_scheduler import LambdaLR

from ampstep import OptimizerStep, cast_model
from ampstep.demo.model import ByteTransformer
from ampstep.demo.text import Text, read_text
from ampstep.gradients import compact_sums
from bench.products import fast_bf16_products, fast_muon

ROWS, LEARNING_RATE, WEIGHT_DECAY, WARM_UP, MAX_NORM = 8, 2e-3, 0.1, 200, 1.0
RUNS = [
    *(f"AdamW {storage}" for storage in ("fp32", "32/16/16", "24/8/8", "24/4/8", "16/8/8", "bf16")),
    *(f"Muon {storage}" for storage in ("fp32", "24/8/8")),
]
"""`fp32` and `bf16` are plain torch loops on such weights. Muon leaves all but the blocks' matrices to AdamW."""


def optimizers_for(kind, model):
    options = {"lr": LEARNING_RATE, "weight_decay": WEIGHT_DECAY}
    if kind == "AdamW":
        return [torch.optim.AdamW(model.parameters(), fused=True, **options)]
    matrices = [each for each in model.blocks.parameters() if each.ndim == 2]
    others = [each for each in model.parameters() if all(each is not matrix for matrix in matrices)]
    muon = torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw", **options)
    return [muon, torch.optim.AdamW(others, fused=True, **options)]


def plain_loop(model, optimizers, schedulers):
    def step(loss):
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        for each in (*optimizers, *schedulers):
            each.step()
        model.zero_grad()

    return step


# The model's matrices are small enough to keep fp32 sums, which would leave nothing to measure.
@mock.patch.object(compact_sums, "LARGE", 1024)
@fast_muon()
def held_out_loss(name, updates, seed):
    """In fp32 for all, from the model's own weights. A seed gives every run the same start and batches."""
    kind, storage = name.split()
    torch.manual_seed(seed)
    text, model = Text(read_text(None)), ByteTransformer().bfloat16().float()
    if storage != "fp32":
        cast_model(model, torch.bfloat16)
    optimizers = optimizers_for(kind, model)
    schedulers = [LambdaLR(each, lambda n: min((n + 1) / WARM_UP, 1 - n / updates)) for each in optimizers]
    if storage in ("fp32", "bf16"):
        step = plain_loop(model, optimizers, schedulers)
    else:
        step = OptimizerStep(optimizers, model, max_grad_norm=MAX_NORM, scheduler=schedulers, storage=storage)
    for update in range(updates):
        with nullcontext() if storage == "fp32" else fast_bf16_products():
            loss = model(text.batch(ROWS, seed * 1_000_003 + update))
        step(loss)
    with torch.no_grad():
        return cast_model(model, torch.float32)(text.held_out(2048)).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=20_000)
    parser.add_argument("--runs", nargs="+", default=RUNS, help="such as 'AdamW fp32' 'AdamW 24/8/8'")
    options = parser.parse_args()
    torch.set_num_threads(1)  # The model is too small to gain from more.
    losses = {name: [] for name in options.runs}
    for seed in range(options.seeds):
        for name, each in losses.items():
            each.append(held_out_loss(name, options.updates, seed))
            print(f"seed {seed}, {name}: {each[-1]:.4f}", flush=True)
    for name, each in losses.items():
        plain = losses.get(f"{name.split()[0]} fp32")
        print(f"{name}: {statistics.fmean(each):.4f}", f"({sum(each) / sum(plain) - 1:+.2%})" if plain else "")


if __name__ == "__main__":
    main()
