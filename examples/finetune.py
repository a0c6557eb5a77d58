"""Fine-tunes a pretrained language model on the paragraphs of a text file, in bf16 with fp32 masters.

    python examples/finetune.py book.txt --checkpoint run.pt

Press Ctrl-C at any time, and run the same command again: it goes on to the same bits as if it had not stopped.
With --compare it also trains in a plain fp32 loop on whole batches, and shows both losses.
"""

import argparse
import copy
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from ampstep import OptimizerStep, biases_and_norms, cast_model

MICRO_BATCHES, ROWS = 2, 2
WEIGHT_DECAY, MAX_GRAD_NORM = 0.01, 1.0
PADDING = -100  # The label that cross_entropy ignores.


def read_paragraphs(path: Path, model_name: str, max_tokens: int) -> list[Tensor]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")
    tokenizer: Any = AutoTokenizer.from_pretrained(model_name)
    paragraphs = [" ".join(words) for part in text.split("\n\n") if (words := part.split())]
    pieces = [
        piece for part in paragraphs for piece in torch.tensor(tokenizer.encode(part, verbose=False)).split(max_tokens)
    ]
    pieces = [piece for piece in pieces if len(piece) > 1]
    if len(pieces) < MICRO_BATCHES * ROWS:
        sys.exit(f"{path} is too short. It needs at least {MICRO_BATCHES * ROWS} paragraphs, with blank lines between.")
    order = torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))
    return [pieces[index] for index in order.tolist()]


def mean_loss(model: nn.Module, paragraphs: list[Tensor], first: int, count: int) -> tuple[Tensor, int]:
    """The mean loss over the real tokens of `count` paragraphs, and how many those are."""
    rows = [paragraphs[index % len(paragraphs)] for index in range(first, first + count)]
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING).to(
        next(model.parameters()).device
    )
    logits = model(tokens[:, :-1].clamp(min=0), attention_mask=tokens[:, :-1] != PADDING).logits
    loss = nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten(), ignore_index=PADDING)
    return loss, sum(len(row) - 1 for row in rows)


def warm_up(optimizer: torch.optim.Optimizer, updates: int) -> torch.optim.lr_scheduler.LRScheduler:
    return torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=max(1, updates // 4))


def finetune(model: nn.Module, paragraphs: list[Tensor], options: argparse.Namespace) -> list[float] | None:
    """The loss of each update, or `None` if it was interrupted."""
    cast_model(model, torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, weight_decay=WEIGHT_DECAY)
    step = OptimizerStep(
        optimizer,
        model,
        precision="bf16-master",
        accumulation_steps=options.micro_batches,
        max_grad_norm=MAX_GRAD_NORM,
        weight_decay="decouple",
        no_decay=biases_and_norms,
        scheduler=warm_up(optimizer, options.updates),
        storage=options.compact and "/".join(map(str, options.compact)),
    )
    position: int = 0
    losses: list[float] = []
    if options.checkpoint and options.checkpoint.exists():
        saved = torch.load(options.checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        step.load_state_dict(saved["step"])
        position, losses = saved["position"], saved["losses"]
        print(f"Resumed after update {step.updates}, with {step.pending} micro-batch(es) pending")

    # A flag rather than KeyboardInterrupt, so that the loop stops between two micro-batches.
    interrupts: list[int] = []
    handlers = {s: signal.signal(s, lambda s, _: interrupts.append(s)) for s in (signal.SIGINT, signal.SIGTERM)}
    while step.updates < options.updates and not interrupts:
        with step.autocast():
            loss, tokens = mean_loss(model, paragraphs, position, ROWS)
        result = step(loss, weight=tokens)
        position += ROWS
        if result.updated and result.loss is not None:
            losses.append(result.loss)
            print(f"update {step.updates:3}  loss {result.loss:.4f}  tokens {result.weight:.0f}", flush=True)

    if options.checkpoint:
        # Written beside the old one and then renamed, so that a crash while saving loses nothing.
        partial = options.checkpoint.with_name(options.checkpoint.name + ".partial")
        state = {"model": model.state_dict(), "step": step.state_dict(), "position": position, "losses": losses}
        torch.save(state, partial)
        os.replace(partial, options.checkpoint)
        print(f"Saved {options.checkpoint}")
    step.discard()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return None if step.updates < options.updates else losses


def plain_fp32(model: nn.Module, paragraphs: list[Tensor], options: argparse.Namespace) -> Iterator[float]:
    groups: list[dict[str, Any]] = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=options.lr)
    scheduler = warm_up(optimizer, options.updates)
    rows = options.micro_batches * ROWS
    for update in range(options.updates):
        loss, _ = mean_loss(model, paragraphs, update * rows, rows)
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        yield loss.item()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--updates", type=int, default=30)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--max-tokens", type=int, default=48, help="longer paragraphs are split")
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--micro-batches", type=int, default=MICRO_BATCHES, help="per update")
    parser.add_argument("--compact", type=int, nargs="+", metavar="BITS", help="such as 32 16, or 24 8 8")
    parser.add_argument("--compare", action="store_true")
    options = parser.parse_args(argv)
    if options.checkpoint and not options.checkpoint.parent.is_dir():
        sys.exit(f"The folder of {options.checkpoint} does not exist.")

    paragraphs = read_paragraphs(options.text, options.model, options.max_tokens)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model)
    # Dropout is off, so that runs can be compared. With it on, save torch's random state in the checkpoint too.
    model = model.float().eval().to("cuda" if torch.cuda.is_available() else "cpu")
    reference = copy.deepcopy(model) if options.compare else None
    losses = finetune(model, paragraphs, options)
    if losses is None:
        sys.exit(130)
    if reference is not None:
        print("update  bf16 masters  plain fp32  difference")
        for update, (ours, plain) in enumerate(
            zip(losses, plain_fp32(reference, paragraphs, options), strict=False), 1
        ):
            print(f"{update:6}  {ours:12.4f}  {plain:10.4f}  {ours / plain - 1:+10.2%}", flush=True)


if __name__ == "__main__":
    main()
