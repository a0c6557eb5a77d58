"""The held-out loss of examples/finetune.py in each storage, beside plain loops in fp32, under autocast and in bf16.

python -m bench.finetune_quality
"""

import argparse
import contextlib
import io
import random
import statistics
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

from ampstep import fp32_state_dict
from bench.products import fast_bf16_products
from examples import finetune

MODEL, HELD_OUT = "distilbert/distilgpt2", 48
PLAIN = "fp32", "plain autocast", "plain bf16"
RUNS = [*PLAIN, "default", "32/16/16", "24/8/8", "24/4/8", "16/8/8"]


def paragraphs_of_the_help_topics():
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "topics.txt")).write_text("\n\n".join(topics.values()), encoding="utf-8")
        rows = finetune.read_paragraphs(path, MODEL, max_tokens=32)
    # Some topics repeat others, and a held-out paragraph must not be trained on.
    return list({tuple(row.tolist()): row for row in rows if len(row) >= 16}.values())


@torch.no_grad()
def held_out_loss(model, held_out):
    """In fp32 for all."""
    parts = [finetune.mean_loss(model.float(), held_out, first, 8) for first in range(0, HELD_OUT, 8)]
    return sum(loss.item() * tokens for loss, tokens in parts) / sum(tokens for _, tokens in parts)


def pretrained():
    """Every run starts from weights that bf16 holds."""
    model = AutoModelForCausalLM.from_pretrained(MODEL).bfloat16().float().eval()
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def under_autocast(function):
    """With fp32 weights, this shows what bf16 products alone cost."""
    return torch.autocast("cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16, cache_enabled=False)(function)


def losses_after(name, paragraphs, held_out, options):
    """The held-out loss of the model's own weights, and that of the masters as `fp32_state_dict` exports them."""
    model, compact = pretrained(), list(map(int, name.split("/"))) if "/" in name else None
    with tempfile.TemporaryDirectory() as folder:
        settings = argparse.Namespace(**vars(options), checkpoint=Path(folder, "run.pt"), compact=compact)
        with fast_bf16_products(), contextlib.redirect_stdout(io.StringIO()):
            if name in PLAIN:
                weights = model.bfloat16() if name == "plain bf16" else model
                forward = under_autocast(finetune.mean_loss) if name == "plain autocast" else finetune.mean_loss
                with mock.patch.object(finetune, "mean_loss", forward):
                    list(finetune.plain_fp32(weights, paragraphs, settings))
            else:
                finetune.finetune(model, paragraphs, settings)
        own = held_out_loss(model, held_out)
        if name not in PLAIN:
            saved = torch.load(settings.checkpoint, mmap=True)
            model.load_state_dict(fp32_state_dict(saved["model"], saved["step"]))
    return own, held_out_loss(model, held_out)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="each is another order of the paragraphs")
    parser.add_argument("--updates", type=int, default=30)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--micro-batches", type=int, default=8, help="per update")
    parser.add_argument("--runs", nargs="+", default=RUNS[1:], help="those beside fp32, such as default 24/8/8")
    options, paragraphs = parser.parse_args(), paragraphs_of_the_help_topics()
    held_out, losses = paragraphs[:HELD_OUT], {name: [] for name in ("fp32", *options.runs)}
    print(f"before: {held_out_loss(pretrained(), held_out):.4f}", flush=True)
    for seed in range(options.seeds):
        order = random.Random(seed).sample(paragraphs[HELD_OUT:], len(paragraphs) - HELD_OUT)
        for name in losses:
            losses[name].append(losses_after(name, order, held_out, options))
            print(f"seed {seed}, {name}: {losses[name][-1][0]:.4f}, masters {losses[name][-1][1]:.4f}", flush=True)
    plain = statistics.fmean(own for own, _ in losses["fp32"])
    for name, each in losses.items():
        means = map(statistics.fmean, zip(*each, strict=True))
        print(f"{name}:", ", masters ".join(f"{mean:.4f} ({mean / plain - 1:+.2%})" for mean in means))


if __name__ == "__main__":
    main()
