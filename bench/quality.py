"""The held-out loss that a contender reaches on the demo's model and text."""

import json
import multiprocessing
import statistics
import sys
from functools import partial

import torch

from ampstep import cast_model
from ampstep.demo.model import ByteTransformer
from ampstep.demo.text import Text, read_text
from bench.contenders import make
from bench.products import fast_bf16_products

# At this rate most updates are under half a step of bf16 for the weights that matter, as late in any long run.
UPDATES, ROWS, LEARNING_RATE = 800, 8, 3e-4


def held_out_loss(name, device, updates, seed):
    """With the model's own weights, in their dtype. A seed gives every contender the same start and batches."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    contender, text = make(name), Text(read_text(None))
    model = cast_model(ByteTransformer().bfloat16().float().to(device), contender.dtype)
    contender.build(model, device, lr=LEARNING_RATE)
    for update in range(updates):
        with fast_bf16_products():
            loss = model(text.batch(ROWS, seed * 1_000_003 + update).to(device))
        contender.close_window(loss, 1, retain_graph=False)
    with torch.no_grad(), fast_bf16_products():
        return model(text.held_out(512).to(device)).item()


def main(name, device, seeds, small):
    run = partial(held_out_loss, name, device, 2 if small else UPDATES)
    if seeds == 1 or device != "cpu":
        losses = list(map(run, range(seeds)))
    else:
        with multiprocessing.get_context("fork").Pool(2) as pool:
            losses = pool.map(run, range(seeds), chunksize=1)
    print(json.dumps({"loss": statistics.fmean(losses), "losses": losses}))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
