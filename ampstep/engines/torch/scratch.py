"""The fp32 memory that all batches of one update use in turn."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

# Each tensor starts where a new one would. torch's reductions may add in another order at other addresses.
_ALIGNMENT = 128


class Scratch:
    """Has room on each device for the largest of `batches`, which list sizes. It lasts for one update."""

    def __init__(self, batches: Sequence[Sequence[tuple[torch.device, int]]]) -> None:
        largest: Counter[torch.device] = Counter()
        for batch in batches:
            sizes: Counter[torch.device] = Counter()
            for device, size in batch:
                sizes[device] += _room_for(size)
            largest |= sizes
        self._memory = {
            device: torch.empty(size, dtype=torch.float32, device=device) for device, size in largest.items()
        }
        self._used: Counter[torch.device] = Counter()

    def clear(self) -> None:
        self._used.clear()

    def like(self, tensor: Tensor) -> Tensor:
        """An fp32 tensor without values that is laid out like a dense one."""
        device, start = tensor.device, self._used[tensor.device]
        memory, end = self._memory.get(device), start + _room_for(tensor.numel())
        if memory is None or end > len(memory):
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=torch.float32, device=device)
        self._used[device] = end
        return memory.as_strided(tensor.shape, tensor.stride(), start)


def _room_for(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
