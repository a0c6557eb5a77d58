"""What `nn.DataParallel` needs of a CUDA build: copies between devices, and memory sizes to compare."""

import sys

import torch


def _broadcast_coalesced(tensors, devices, buffer_size):
    return [[tensor.to(torch.device("cuda", device)) for tensor in tensors] for device in devices]


def _scatter(tensor, devices, chunk_sizes, dim, streams):
    chunks = tensor.chunk(len(devices), dim) if chunk_sizes is None else tensor.split(list(chunk_sizes), dim)
    scattered = []
    for chunk, device, stream in zip(chunks, devices, streams or [None] * len(devices), strict=False):
        with torch.cuda.stream(stream):
            scattered.append(chunk.to(torch.device("cuda", device), non_blocking=True))
    return scattered


def _gather(tensors, dim, destination):
    device = torch.device("cpu") if destination == -1 else torch.device("cuda", destination)
    return torch.cat([tensor.to(device) for tensor in tensors], dim)


def install():
    vars(torch._C).update(_broadcast_coalesced=_broadcast_coalesced, _scatter=_scatter, _gather=_gather)
    sys.modules["torch.nn.parallel.data_parallel"]._check_balance = lambda device_ids: None
