"""The demo's language model on text with corrupt batches, with and without `AdaptiveClip`.

Prints the held-out loss for each seed: `python examples/spike_control.py [SEEDS]`.
"""

import logging
import random
import statistics
import sys
from collections.abc import Callable

import torch

from ampstep import AdaptiveClip, ClipNorm, OptimizerStep
from ampstep.demo.model import ByteTransformer
from ampstep.demo.text import Text, read_text

BATCHES, ROWS, CORRUPT_SHARE = 300, 12, 0.03
CLIPS: dict[str, Callable[[], AdaptiveClip | ClipNorm | None]] = {
    "no clipping": lambda: None,
    "ClipNorm(1.0)": lambda: ClipNorm(1.0),
    "AdaptiveClip()": AdaptiveClip,
    'AdaptiveClip(on_spike="skip")': lambda: AdaptiveClip(on_spike="skip"),
}


def train(clip: AdaptiveClip | ClipNorm | None, seed: int, corrupt_share: float = CORRUPT_SHARE) -> float:
    torch.manual_seed(seed)
    text, model, chance = Text(read_text(None)), ByteTransformer(), random.Random(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3, betas=(0.9, 0.95), weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, BATCHES, eta_min=6e-4)
    step = OptimizerStep(optimizer, model, clip=clip, scheduler=scheduler)

    for index in range(BATCHES):
        batch = text.batch(ROWS, seed * BATCHES + index)
        if chance.random() < corrupt_share:
            batch.fill_(chance.randrange(256))  # One byte over and over, as in a damaged file.
        step(model(batch))

    with torch.no_grad():
        return float(model(text.held_out(rows=512)))


def compare(seeds: int) -> None:
    logging.getLogger("ampstep").setLevel(logging.ERROR)  # Each run would warn of its first skipped spike.
    for share in (CORRUPT_SHARE, 0.0):
        print(f"{share:.0%} of the batches corrupt")
        for name, make_clip in CLIPS.items():
            losses = [train(make_clip(), seed, share) for seed in range(seeds)]
            print(f"  {name:30} mean {statistics.fmean(losses):.3f}  ", *(f"{loss:.3f}" for loss in losses), flush=True)


if __name__ == "__main__":
    compare(int(sys.argv[1]) if len(sys.argv) > 1 else 1)
