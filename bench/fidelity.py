"""How far each storage's movement is from fp32's, when all are given the same gradients of a pretrained model.

    python -m bench.fidelity    # rewrites the tables of docs/performance.md

A loss cannot judge a format: a small model's is as low with updates that point elsewhere. *Pace* is the movement's
projection on fp32's, as a share of that. *Cosine* is that of the angle between the two.
"""

import argparse
import importlib
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import nn

from ampstep import OptimizerStep
from ampstep.demo.text import read_text
from bench.report import DOCS, rewrite, table

MODEL, BATCHES, TOKENS, ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 256, 64, 32
LAYERS = ("layers.2.", "layers.15.", "layers.28.")
RATE = 2e-5
STORAGES = ["32/16/16", "24/8/8", "24/4/8", "16/8/8"]
PEERS = {
    "bitsandbytes, 8-bit": ("bitsandbytes.optim", "AdamW8bit"),
    "torchao, 8-bit": ("torchao.optim", "AdamW8bit"),
    "torchao, 4-bit": ("torchao.optim", "AdamW4bit"),
}


def recorded(path):
    """The first rows of 21 matrices, and their gradients for each batch. It takes a few minutes, and is then kept."""
    if not path.exists():
        from transformers import AutoModelForCausalLM, AutoTokenizer

        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
        text = read_text(None).decode(errors="replace")
        tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
        batches = tokens[: len(tokens) // TOKENS * TOKENS].view(-1, 1, TOKENS)
        chosen = [p for name, p in model.named_parameters() if p.ndim == 2 and any(each in name for each in LAYERS)]
        chosen, found = [each.requires_grad_() for each in chosen], []
        for batch in batches[:: len(batches) // BATCHES][:BATCHES]:
            gradients = torch.autograd.grad(model(batch, labels=batch).loss, chosen)
            found.append([each[:ROWS].clone() for each in gradients])
        # Training would soon remove most of the mean, which would otherwise make every format look good.
        stacks = [torch.stack(each) for each in zip(*found, strict=True)]
        gradients = [(each - 0.9 * each.mean(0)).bfloat16() for each in stacks]
        torch.save(([each[:ROWS].detach().bfloat16() for each in chosen], gradients), path)
    return torch.load(path)


class _Given(torch.autograd.Function):
    """A loss whose gradients are the given ones."""

    @staticmethod
    def forward(context, gradients, *weights):
        context.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(context, _):
        return None, *(each.clone() for each in context.gradients)


def windows(count, updates, length):
    return torch.randint(count, (updates, length), generator=torch.Generator().manual_seed(0))


def of_a_step(weights, gradients, drawn, make, storage):
    model = nn.ParameterList(each.clone() for each in weights)
    step = OptimizerStep(make(model), model, storage=storage, accumulation_steps=drawn.shape[1])
    for index in drawn.flatten().tolist():
        step(_Given.apply([each[index] for each in gradients], *model))
    with step.fp32_weights():
        return [end.detach() - start for end, start in zip(model, weights, strict=True)]


def by_hand(weights, gradients, drawn, make):
    """The weights are fp32, and so is each window's mean."""
    model = nn.ParameterList(each.float() for each in weights)
    optimizer = make(model.parameters())
    for window in drawn:
        for weight, each in zip(model, gradients, strict=True):
            weight.grad = each[window].float().mean(0)
        optimizer.step()
    return [end.detach() - start for end, start in zip(model, weights, strict=True)]


def pace_and_cosine(found, expected):
    """Each as the mean over the matrices, and for the worst one."""
    pairs = [(a.double().flatten(), b.double().flatten()) for a, b in zip(found, expected, strict=True)]
    paces = torch.stack([a @ b / (b @ b) for a, b in pairs])
    cosines = torch.stack([a @ b / (a.norm() * b.norm()) for a, b in pairs])
    return (
        f"{paces.mean():.3f} ({paces[(paces - 1).abs().argmax()]:.2f})",
        f"{cosines.mean():.3f} ({cosines.min():.2f})",
    )


def rows_for(data, updates, length, kind, options, storages, peers=()):
    drawn, make = windows(len(data[1][0]), updates, length), partial(kind, lr=RATE, weight_decay=0.0, **options)
    expected = by_hand(*data, drawn, make)
    rows = {f"`{each}`": pace_and_cosine(of_a_step(*data, drawn, make, each), expected) for each in storages}
    for name in peers:
        module, peer = PEERS[name]
        make = partial(getattr(importlib.import_module(module), peer), lr=RATE, weight_decay=0.0, **options)
        with torch.compiler.set_stance("force_eager"):
            rows[name] = pace_and_cosine(by_hand(*data, drawn, make), expected)
    print(kind.__name__, updates, length, options, rows, flush=True)
    return rows


def side_by_side(columns):
    header = ["", *(f"{title}: {what}" for title in columns for what in ("pace", "cosine"))]
    names = next(iter(columns.values()))
    return table(header, [[name, *(cell for rows in columns.values() for cell in rows[name])] for name in names])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gradients", type=Path, default=Path(tempfile.gettempdir(), "ampstep-gradients.pt"))
    parser.add_argument("--updates", type=int, default=2000)
    parser.add_argument("--docs", type=Path, default=DOCS)
    options = parser.parse_args()
    data, updates, adamw = recorded(options.gradients), options.updates, torch.optim.AdamW
    long = {f"β₂ = {b}": rows_for(data, updates, 4, adamw, {"betas": (0.9, b)}, STORAGES, PEERS) for b in (0.999, 0.95)}
    wide = {f"windows of {n}": rows_for(data, updates // 10, n, adamw, {}, STORAGES[:3]) for n in (16, 64)}
    rewrite(options.docs / "performance.md", {"fidelity": side_by_side(long), "windows": side_by_side(wide)})


if __name__ == "__main__":
    main()
