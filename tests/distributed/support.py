"""A model for every wrapper, batches of unequal size, and plain torch on one process to compare with."""

import logging
from contextlib import contextmanager
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import gradient, make_step, poisoned, weight_dtype, whole

# Relative to the size of the update, or of the norm.
TOLERANCE = {"fp32": 2e-5, "fp16": 4e-3, "bf16": 3e-2, "fp16-master": 4e-3, "bf16-master": 3e-2}


def on(size, *values):
    """A parameter of a test that needs `size` ranks."""
    return pytest.param(*values, marks=pytest.mark.ranks(size))


both_wrappers = pytest.mark.parametrize("wrapper", [on(2, "ddp"), on(2, "fsdp")])
all_wrappers = pytest.mark.parametrize(
    "wrapper", [on(2, "ddp"), on(2, "fsdp"), on(2, "tp"), on(4, "hsdp"), on(4, "fsdp+tp")]
)


class Net(nn.Module):
    """Its sizes do not divide evenly, and `head` has fewer rows than there are ranks. `spare` is used on request."""

    def __init__(self):
        super().__init__()
        self.first, self.up, self.down = nn.Linear(6, 5), nn.Linear(5, 8), nn.Linear(8, 7)
        self.spare, self.head = nn.Linear(7, 7), nn.Linear(7, 1)

    def forward(self, x, spare=True):
        x = self.down(self.up(self.first(x).tanh()).tanh())
        return self.head(self.spare(x) if spare else x)


def net(mode="fp32", seed=0):
    torch.manual_seed(seed)
    return Net().to(weight_dtype(mode))


@cache
def mesh(*names):
    shape = (dist.get_world_size(),) if len(names) == 1 else (dist.get_world_size() // 2, 2)
    return init_device_mesh(torch.get_default_device().type, shape, mesh_dim_names=names)


def wrap(model, wrapper, **options):
    if wrapper == "none":
        return model
    if wrapper == "ddp":
        # Tiny buckets, so that even these models have several.
        return DistributedDataParallel(model, **{"bucket_cap_mb": 200 / 2**20, **options})
    if "tp" in wrapper:
        whole = mesh("tp") if wrapper == "tp" else mesh("dp", "tp")
        parallelize_module(model, whole["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        if wrapper == "tp":
            return model
    over = mesh("dp", "tp")["dp"] if "tp" in wrapper else mesh("dp") if wrapper == "fsdp" else mesh("copies", "dp")
    if isinstance(model, Net):
        fully_shard(model.first, mesh=over, **options)
    fully_shard(model, mesh=over, **options)
    return model


def data_ranks(wrapper):
    """Which share of the data this rank has, and how many shares there are. Tensor-parallel pairs have the same."""
    together = 2 if "tp" in wrapper else 1
    return dist.get_rank() // together, dist.get_world_size() // together


def batch(index, share):
    rows = 2 + (index + 3 * share) % 5
    x = torch.randn(rows, 6, generator=torch.Generator().manual_seed(10 * index + share), device="cpu")
    return x.to(torch.get_default_device())


def squared_error(output, x):
    return (output.float() - x[:, :1] - 1).square().mean()


def sgd(parameters):
    """Not Adam, which would hide a gradient that is off by a factor."""
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5)


def whole_weights(step):
    return [whole(tensor) for _, tensor in step.named_parameters()]


def as_lists(tensors):
    """To return from a test, so that the ranks are compared bit for bit."""
    return [tensor.tolist() for tensor in tensors]


class Run:
    """A step on this rank, beside a plain fp32 loop that sees the batches of all ranks joined into one."""

    def __init__(self, wrapper, mode="fp32", *, make_model=net, make_optimizer=sgd, wrap_with=None, **options):
        self.mode, (self.share, self.shares) = mode, data_ranks(wrapper)
        self.model = wrap(make_model(mode), wrapper, **(wrap_with or {}))
        self.optimizer = make_optimizer(self.model.parameters())
        self.step = make_step(self.optimizer, self.model, mode=mode, **options)
        self.plain = make_model(mode).float()
        self.plain_optimizer = make_optimizer(self.plain.parameters())
        self.start = [p.detach().clone() for p in self.plain.parameters()]

    def loss(self, index, **how):
        x = batch(index, self.share)
        with self.step.autocast():
            return squared_error(self.model(x, **how), x)

    def feed(self, index, **how):
        return self.step(self.loss(index, **how), weight=len(batch(index, self.share)))

    def joined(self, indices, shares=None):
        return torch.cat([batch(index, share) for index in indices for share in shares or range(self.shares)])

    def plain_update(self, x, edit=None, loss=None):
        """Returns the loss, the gradient norm and the weight. `edit(parameters)` comes before the optimizer."""
        self.plain_optimizer.zero_grad()
        loss = squared_error(self.plain(x), x) if loss is None else loss
        loss.backward()
        grads = [p.grad.to_dense().flatten() for p in self.plain.parameters() if p.grad is not None]
        expected = loss.item(), torch.cat(grads).double().norm().item(), len(x)
        if edit is not None:
            edit(list(self.plain.parameters()))
        self.plain_optimizer.step()
        return expected

    def check(self, result, expected):
        found = result.loss, result.grad_norm, result.weight
        assert result.updated and found == pytest.approx(expected, rel=TOLERANCE[self.mode]), (result, expected)
        weights = whole_weights(self.step)
        for (name, plain), weight, start in zip(self.plain.named_parameters(), weights, self.start, strict=True):
            error, moved = (weight - plain).norm().item(), (plain - start).norm().item()
            assert error <= 3 * TOLERANCE[self.mode] * moved + (3e-7 if moved else 0), (name, error, moved)
        return [found, result.loss_scale, result.clipped, as_lists(weights)]

    def window(self, indices, edit=None):
        """One update on both sides, checked. Returns what must be the same on all ranks."""
        *early, last = [self.feed(index) for index in indices]
        assert not any(result.updated or result.skipped for result in early)
        return self.check(
            self.step.flush() if self.step.pending else last, self.plain_update(self.joined(indices), edit)
        )


class Vector(nn.Module):
    """Its output is a loss whose gradient is the input, with `poison` in the first element."""

    def __init__(self, size, mode):
        super().__init__()
        self.p = nn.Parameter(torch.zeros(size, dtype=weight_dtype(mode)))

    def forward(self, g, poison=None):
        return gradient(self.p, g) if poison is None else poisoned(gradient(self.p, g), self.p, poison)


def vector_step(wrapper, size, mode="fp32", wrap_with=None, **options):
    model = wrap(Vector(size, mode), wrapper, **(wrap_with or {}))
    return model, make_step(torch.optim.SGD(model.parameters(), lr=1.0), model, mode=mode, **options)


class Collectives(TorchDispatchMode):
    """Records `(name, bytes)` of each collective, those that DDP's and FSDP's own code makes included."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        name = func.name().split("::")[1].strip("_")
        if func.namespace in ("c10d", "_c10d_functional") and "wait" not in name and "wrap" not in name:
            tensors = args[0] if isinstance(args[0], list) else [args[0]]
            self.seen.append((name, sum(tensor.nbytes for tensor in tensors)))
        return func(*args, **(kwargs or {}))


class HostReads(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        waits = ("item", "tolist", "numpy", "cpu", "nonzero", "equal", "__bool__", "__float__", "__int__")
        self.count += getattr(func, "__name__", "") in waits
        return func(*args, **(kwargs or {}))


@contextmanager
def logged():
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("ampstep").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("ampstep").removeHandler(handler)
