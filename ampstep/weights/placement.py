"""Fitting masters to their weights. Where weights overlap in memory, their masters overlap in the same way."""

from collections.abc import Sequence
from weakref import WeakSet

import torch

from ampstep.compat.torch_internals import local
from ampstep.tensors.layout import overlapping, span_of
from ampstep.tensors.offload import empty_flat
from ampstep.tensors.precision import HALF_DTYPES
from ampstep.weights.masters import Master


def fit_masters(masters: Sequence[Master]) -> None:
    """Fits masters whose weights are new or have moved, and those of any step that lie on the same memory."""
    alone = dict.fromkeys(masters)
    everyone = [each for each in dict.fromkeys([*masters, *Master.living()]) if each.weight.dtype in HALF_DTYPES]
    groups = [[everyone[index] for index in each] for each in overlapping([local(m.weight) for m in everyone])]
    for group in groups:
        if any(master in alone for master in group):
            # A master that is in use on this memory beats one that comes from elsewhere, and that beats a new one.
            _share(sorted(group, key=lambda master: (master.place is not None, not master.has_moved)))
            for master in group:
                alone.pop(master, None)
    for master in alone:
        master.fit()


def _share(masters: list[Master]) -> None:
    """Makes them views of one block of fp32 memory. Where they disagree, the last one wins."""
    weights, values = [local(each.weight) for each in masters], [each.known_values() for each in masters]
    spans = [span for span in map(span_of, weights) if span is not None]
    start, end, width = min(span[1] for span in spans), max(span[2] for span in spans), weights[0].element_size()
    block = empty_flat((end - start) // width, torch.float32, weights[0].device, masters[-1].host).zero_()
    overlaps = WeakSet(masters)
    for master, weight, known in zip(masters, weights, values, strict=True):
        view = block.as_strided(weight.shape, weight.stride(), (weight.data_ptr() - start) // width)
        master.become_whole(view.copy_(known).data)  # With `.data`, each has its own version counter.
        if master.overlaps is not None:
            master.overlaps.discard(master)
        master.overlaps = overlaps
        master.mark_shared()
