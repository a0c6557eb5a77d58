"""The training loop."""

import math
import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from ampstep import History, OptimizerStep, biases_and_norms, cast_model
from ampstep.demo.model import ByteTransformer
from ampstep.demo.ranks import World
from ampstep.demo.text import Text

MICRO_BATCHES, ROWS = 2, 6
_MASTER_DTYPES = {"fp16-master": torch.float16, "bf16-master": torch.bfloat16}


@dataclass(frozen=True)
class Report:
    precision: str
    engine: str
    first_loss: float
    final_loss: float
    """The mean loss over the last tenth of the updates."""
    held_out_loss: float
    updates: int
    skips: int
    final_scale: float
    ms_per_update: float
    """The median time of an update, its forward and backward passes included."""
    bytes_per_parameter: float
    """The size of the weights, masters and moments as they are saved."""


def train(
    mode: str, text: Text, world: World, options: Namespace, history: History, progress: Callable[[int, float], None]
) -> Report:
    """Trains one model. `options` are those of the command line."""
    updates, seed = options.updates, options.seed % 2**32
    torch.manual_seed(seed)
    model: nn.Module = ByteTransformer().to(world.device)
    if mode in _MASTER_DTYPES:
        cast_model(model, _MASTER_DTYPES[mode])
    model = world.wrap(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3, betas=(0.9, 0.95), weight_decay=0.1)
    step = OptimizerStep(
        optimizer,
        model,
        precision=mode,
        accumulation_steps=MICRO_BATCHES,
        max_grad_norm=1.0,
        weight_decay="decouple",
        no_decay=biases_and_norms,
        scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, partial(_warm_up_and_cosine, total=updates)),
        hooks=[history],
        engine=options.engine,
        storage=options.compact,
        offload=options.offload,
    )

    losses, seconds = [], []
    while step.updates < updates:
        started = time.perf_counter()
        # The number of updates seeds the batch, so a skipped window is retried and every mode sees the same data.
        window = text.batch(world.size * MICRO_BATCHES * ROWS, seed * 1_000_003 + step.updates)
        for batch in window.chunk(world.size)[world.rank].chunk(MICRO_BATCHES):
            with step.autocast():
                loss = model(batch.to(world.device))
            result = step(loss)
        if result.updated and result.loss is not None:
            seconds.append(time.perf_counter() - started)
            losses.append(result.loss)
            progress(step.updates, result.loss)

    with torch.no_grad(), step.autocast():
        held_out_loss = float(model(text.held_out().to(world.device)))
    return Report(
        precision=step.precision,
        engine=step.engine,
        first_loss=losses[0],
        final_loss=statistics.fmean(losses[-max(1, updates // 10) :]),
        held_out_loss=held_out_loss,
        updates=step.updates,
        skips=step.skips,
        final_scale=step.loss_scale,
        ms_per_update=1000 * statistics.median(seconds),
        bytes_per_parameter=_bytes_per_parameter(model, step),
    )


def _bytes_per_parameter(model: nn.Module, step: OptimizerStep) -> float:
    saved, weights = step.state_dict(), list(model.parameters())
    state = [tensor for entry in saved["optimizer_state"].values() for tensor in entry.get("tensors", {}).values()]
    tensors = [*weights, *saved.get("masters", {}).values(), *state]
    return float(sum(each.numel() * each.element_size() for each in tensors) / sum(map(torch.numel, weights)))


def _warm_up_and_cosine(update: int, total: int) -> float:
    warm_up = min(1.0, (update + 1) / max(1, total // 10))
    return warm_up * (0.55 + 0.45 * math.cos(math.pi * update / total))
