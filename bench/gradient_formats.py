"""How much noise each format adds to the sums of distilgpt2's gradients, for windows of several lengths.

A figure is the variance that rounding adds to an element, over that element's own variance between windows, which is
what Adam divides by. It gives the mean over the elements, and in brackets the 99th percentile.

python -m bench.gradient_formats
"""

import torch

from ampstep.storage import sums
from ampstep.storage.formats import BLOCK
from ampstep.storage.keys import keys_for_sums
from ampstep.storage.moments import Moment
from ampstep.storage.sums import Addition, SumVariant
from ampstep.tensors.tables import BF16, FP32, SIGNED8, SQUARED8
from bench.finetune_quality import paragraphs_of_the_help_topics, pretrained
from examples import finetune

MICRO_BATCHES, WINDOWS, BLOCKS_PER_MATRIX = 256, (1, 8, 64, 256), 64


def gradients():
    """A row for each micro-batch, of blocks from all over each of the transformer's own matrices."""
    model, paragraphs, rows = pretrained(), paragraphs_of_the_help_topics(), []
    matrices = [each for each in model.transformer.h.parameters() if each.ndim == 2]
    for index in range(MICRO_BATCHES):
        loss, _ = finetune.mean_loss(model, paragraphs, index * finetune.ROWS, finetune.ROWS)
        blocks = [each.view(-1, BLOCK) for each in torch.autograd.grad(loss, matrices)]
        rows.append(torch.cat([each[:: len(each) // BLOCKS_PER_MATRIX + 1].flatten() for each in blocks]))
    return torch.stack(rows).bfloat16().float().cpu()


def as_sum(kind):
    def rounded(values, key):
        total = sums.empty_sum(values, kind)
        sums.add(Addition(SumVariant(kind, FP32, True), [total], [values], key))
        return sums.decoded(total).float()

    return rounded


def as_moment(values, key):
    return Moment(values).converted(values, SIGNED8, key=key).converted(values, FP32).values


def as_linear_codes(values, key):
    blocks = values.view(-1, BLOCK)
    unit = blocks.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    noise = torch.rand(blocks.shape, generator=torch.Generator().manual_seed(int(key[0])))
    return ((blocks / unit + noise).floor() * unit).flatten()


FORMATS = {
    "bf16": as_sum(BF16),
    "8-bit squares": as_sum(SQUARED8),
    "8-bit floats": as_moment,
    "8-bit linear": as_linear_codes,
}


def added_variance(rows, length, rounded):
    errors = []
    for number, window in enumerate(rows.split(length)):
        total = torch.zeros_like(window[0])
        for count, gradient in enumerate(window):
            total = rounded(total + gradient, keys_for_sums(number, [0], [count]))
        errors.append((total - window.double().sum(0)).square())
    return torch.stack(errors).mean(0) / (length * rows.double().var(0))


def main():
    rows = gradients()
    print("| micro-batches |", " | ".join(FORMATS), "|")
    for length in WINDOWS:
        shares = [added_variance(rows, length, rounded) for rounded in FORMATS.values()]
        print(f"| {length} |", " | ".join(f"{s.mean():.3%} ({s.quantile(0.99):.2%})" for s in shares), "|", flush=True)


if __name__ == "__main__":
    main()
