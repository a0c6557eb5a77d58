"""Keeping tensors in a temporary file, so that the system can take their memory back whenever it is short."""

import mmap
import os
import tempfile
from collections.abc import Iterable

import torch
from torch import Tensor


def spilled(tensors: Iterable[Tensor], folder: str | os.PathLike[str]) -> list[Tensor]:
    """Copies of CPU tensors that lie in a nameless file in `folder`. It is deleted with the last of them.

    `tensors` may be a generator, and only one of its tensors is alive at a time. None of them may be empty.
    """
    places = []
    with tempfile.TemporaryFile(dir=folder) as file:
        for tensor in tensors:
            places.append((file.tell(), tensor.dtype, tensor.shape))
            # Writing through the mapping would turn a full disk into a crash. This way it is an OSError.
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
            del tensor
        file.flush()
        if not places:
            return []
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return [
        torch.frombuffer(memory, dtype=dtype, count=shape.numel(), offset=offset).view(shape)
        for offset, dtype, shape in places
    ]
