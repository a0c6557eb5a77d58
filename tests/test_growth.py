"""Long runs, many tensors and huge ones. Work is counted, not timed, so that a busy machine changes nothing."""

import gc
import sys
import threading
import tracemalloc
import weakref

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils._python_dispatch import TorchDispatchMode

from ampstep import EMA, AdaptiveClip, GradNormLogger, History, OptimizerStep, RestoreBuffers, cast_model
from tests.support import gradient, make_step, mlp, mlp_loss, parameter, poisoned


def tensor_bytes():
    # Python's cache of attribute look-ups keeps up to 4,096 strings that torch has made.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    return len(tensors), sum(
        t.untyped_storage().nbytes() for t in tensors if type(t) is torch.Tensor and not t.is_sparse
    )


@pytest.mark.parametrize("updates", [1_000, pytest.param(20_000, marks=pytest.mark.long)])
@pytest.mark.full
def test_memory_is_flat_with_every_feature_on(engine, updates):
    mode = "fp16-master"
    model = nn.ParameterList([parameter([1.0] * 8, mode), parameter([1.0], mode)])
    model.register_buffer("statistic", torch.zeros(2))
    optimizer = AdamW(model.parameters())
    hooks = [EMA(0.9), History(max_points=10), RestoreBuffers(), GradNormLogger(lambda *_: None)]
    options = {"clip": AdaptiveClip(), "scheduler": ExponentialLR(optimizer, 0.9999), "hooks": hooks}
    step = make_step(optimizer, model, mode=mode, engine=engine, accumulation_steps=2, loss_scale=16.0, **options)

    def train(windows):
        for index in range(windows):
            # The second parameter comes and goes, so that the engine's tables are built again and again.
            step(gradient(model[0], 1), weight=1 + index % 3)
            loss = gradient(model[index % 10 == 0], 1)
            step(poisoned(loss, model[0]) if index % 100 == 50 else loss)

    check_flat(train, updates + updates // 50)
    assert step.updates >= updates and step.skips


@pytest.mark.full
def test_memory_is_flat_over_20000_updates():
    p = parameter([1.0] * 8, "bf16-master")
    step = OptimizerStep(AdamW([p]), max_grad_norm=1.0)
    check_flat(lambda windows: all(step(p.sum()) for _ in range(windows)), 20_000, trace=False)
    assert step.updates > 20_000


def check_flat(train, windows, trace=True):
    """Tracing counts bytes, and so finds a list that grows; it is slow. Without it, Python's blocks are counted."""
    train(1_100 if trace else 200)
    tensors, blocks = tensor_bytes(), sys.getallocatedblocks()
    if not trace:
        train(windows)
        assert tensor_bytes() == tensors and sys.getallocatedblocks() - blocks < windows / 20
        return
    tracemalloc.start()
    try:
        growth = []
        for _ in range(3):
            before = tracemalloc.get_traced_memory()[0]
            train(windows // 3)
            assert tensor_bytes() == tensors
            growth.append(tracemalloc.get_traced_memory()[0] - before)
        # A leak shows in every stretch. Python 3.10 gives each function a cache once, at its 1,024th call.
        assert min(growth) < 2_500, growth
    finally:
        tracemalloc.stop()


@pytest.fixture
def no_collector():
    """Device memory must not wait for the cycle collector."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
def test_dropping_a_step_frees_its_masters_and_hooks(engine):
    model = cast_model(nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)), torch.bfloat16)
    optimizer = AdamW(model.parameters())

    def use_a_step():
        hooks = [EMA(0.9), RestoreBuffers(), History()]
        step = OptimizerStep(optimizer, model, engine=engine, hooks=hooks, accumulation_steps=2)
        for index in range(4):
            step(mlp_loss(step, model, index))
        step.load_state_dict(step.state_dict())
        return [weakref.ref(each) for each in (step, dict(step.named_parameters())["0.weight"], *hooks)]

    use_a_step()  # Imports and compilation leave garbage of their own, which holds frames.
    gc.collect()
    assert [reference() for reference in use_a_step()] == [None] * 5
    # Each layer that has weights keeps the two hooks that watch its loads, and the optimizer the one on its `step`.
    for owner, count in ((optimizer, 1), (model, 0), (model[0], 2), (model[1], 2)):
        assert sum(len(hooks) for name, hooks in vars(owner).items() if name.endswith("_hooks")) == count


@pytest.mark.usefixtures("no_collector")
def test_a_finished_graph_is_not_kept(mode, engine):
    model = mlp(mode)
    step = make_step(AdamW(model.parameters()), model, mode=mode, engine=engine, accumulation_steps=2)
    for index in range(6):
        saved = torch.ones(())
        loss = mlp_loss(step, model, index) * saved
        references = weakref.ref(saved), weakref.ref(loss)
        step(loss, retain_graph=True)
        del loss, saved
        if index < 2:
            gc.collect()
        assert [reference() for reference in references] == [None, None]


@pytest.mark.cpu_only
def test_dropping_a_step_ends_its_threads(monkeypatch):
    pytest.importorskip("numba")
    # Where torch's own OpenMP team can be borrowed, the step has no threads to end.
    monkeypatch.setattr("ampstep.engines.numba.threads._torch_openmp", lambda: None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    before, p = set(threading.enumerate()), nn.Parameter(torch.zeros(2**20))
    step = OptimizerStep(SGD([p], lr=1), engine="numba")
    step(p.sum())
    started = set(threading.enumerate()) - before
    del step
    gc.collect()
    for thread in started:
        thread.join(60)
    assert started and not any(thread.is_alive() for thread in started)


class Work(TorchDispatchMode):
    """Counts the lines of Python that run, and the elements that torch's operations are given."""

    lines = elements = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if not operation.is_view:
            for argument in arguments:
                items = argument if isinstance(argument, list) else [argument]
                self.elements += sum(item.numel() for item in items if isinstance(item, torch.Tensor))
        return operation(*arguments, **(options or {}))

    def trace(self, frame, event, argument):
        self.lines += 1
        return self.trace


def work_of(mode, engine, tensors, size):
    """Of building a step, two windows, a save and a load."""
    model = nn.ParameterList(parameter(torch.ones(size), mode) for _ in range(tensors))
    losses = [sum(p.float().mean() for p in model) for _ in range(4)]
    optimizer, tracer = AdamW(model.parameters()), sys.gettrace()
    with Work() as work:
        sys.settrace(work.trace)
        try:
            step = make_step(optimizer, model, mode=mode, engine=engine, accumulation_steps=2, max_grad_norm=1e-3)
            for loss in losses:
                step(loss)
            step.load_state_dict(step.state_dict())
        finally:
            sys.settrace(tracer)
    assert step.updates == 2
    return work


@pytest.mark.parametrize("mode", ["fp32", "bf16-master"])
def test_ten_times_the_tensors_or_elements_is_ten_times_the_work(mode, engine):
    work_of(mode, engine, 2, 2)  # Imports and compilation.
    few, many = work_of(mode, engine, 20, 2), work_of(mode, engine, 200, 2)
    assert many.lines < 10.5 * few.lines and many.elements < 10.5 * few.elements
    small, large = work_of(mode, engine, 2, 50_000), work_of(mode, engine, 2, 500_000)
    assert large.lines < 1.5 * small.lines and large.elements < 10.5 * small.elements


class Constant(torch.autograd.Function):
    """A loss whose gradient is 1, and 64 in the last element, with no temporary of the parameter's size."""

    @staticmethod
    def forward(context, p):
        context.like = p.shape, p.dtype
        return torch.zeros(())

    @staticmethod
    def backward(context, _):
        grad = torch.ones(context.like[0], dtype=context.like[1])
        grad[-1] = 64
        return grad


@pytest.mark.long
@pytest.mark.parametrize("size", ["elements", "bytes"])
def test_a_tensor_beyond_32_bits(engine, size):
    """More than 2**31 elements take 17.2 GB: 2 bytes each for the weight and the gradient, and 4 for the master."""
    if size == "elements" and engine == "torch":
        pytest.skip("the torch engine's fp32 gradient would need 26 GB")
    count = (2**31 if size == "elements" else 2**29) + 1001
    needed = count * (8 if size == "elements" else 16)
    if (available := available_bytes()) < needed + 2**29:
        pytest.skip(f"needs {needed / 1e9:.1f} GB, and {available / 1e9:.1f} are available")
    p = nn.Parameter(torch.ones(count, dtype=torch.bfloat16))
    step = OptimizerStep(SGD([p], lr=2**-7), engine=engine)
    p.data[-2] = 2  # An edit, which must be found too.
    result = step(Constant.apply(p))
    assert result.grad_norm == pytest.approx((count - 1 + 64**2) ** 0.5, rel=2e-7)
    for tensor in (p.detach(), next(step.named_parameters())[1]):
        assert tensor[-2:].tolist() == [2 - 2**-7, 0.5]
        assert all(bool((part == 1 - 2**-7).all()) for part in tensor[:-2].split(2**24))


def available_bytes():
    if torch.empty(0).is_cuda:
        return torch.cuda.mem_get_info()[0]
    if sys.platform != "linux":
        pytest.skip("cannot tell how much memory is free")
    with open("/proc/meminfo") as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable"))
