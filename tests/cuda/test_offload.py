"""Offload changes where tensors lie, and no bit of any result."""

import copy
import gc
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adafactor, Adagrad, Adamax, AdamW, NAdam

import ampstep
from ampstep import EMA, OptimizerStep, UnsupportedError
from ampstep.compat import torch_internals
from ampstep.engines.torch import batched
from ampstep.gradients import arrival
from ampstep.storage import packs
from ampstep.tensors import offload
from tests import cuda_standin, ptx_standin
from tests.cuda_standin import hazards
from tests.cuda_standin.activity import watching
from tests.support import Looking, assert_same, make_step, poisoned, through_a_file, weight_dtype

pytestmark = pytest.mark.cuda_only
on_the_stand_in = pytest.mark.skipif(not cuda_standin.is_installed(), reason="only the stand-in counts this")
SHAPES = [(130, 129), (7,), (129, 131), (40, 70)]
OPTIMIZERS = {
    "AdamW": AdamW,
    "fused": partial(AdamW, fused=True),
    "SGD": partial(SGD, momentum=0.9),
    "Adagrad": Adagrad,
    "Adafactor": Adafactor,
    "NAdam": NAdam,
    "Adamax": Adamax,
}
each_offload = pytest.mark.parametrize("where", ["state", "all"])


def drawn(shape, seed, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu").to("cuda", dtype)


class Job:
    def __init__(self, where, storage="24/8/8", mode="bf16-master", kind="AdamW", shapes=SHAPES, **options):
        self.model = nn.ParameterList(drawn(shape, place, weight_dtype(mode)) for place, shape in enumerate(shapes))
        self.optimizer = OPTIMIZERS[kind](self.model.parameters(), lr=1e-3)
        options = {"accumulation_steps": 2, "max_grad_norm": 1.0, **options}
        self.step = make_step(self.optimizer, self.model, mode=mode, storage=storage, offload=where, **options)

    def loss(self, index):
        return sum((p * drawn(p.shape, index, p.dtype)).float().sum() for p in self.model)

    def train(self, *indices):
        self.norms = [self.step(self.loss(index), weight=1 + index % 3).grad_norm for index in indices]
        return self

    def everything(self):
        with self.step.fp32_weights():
            masters = [p.detach().cpu() for p in self.model]
        return self.norms, masters, through_a_file(self.optimizer.state_dict())["state"]

    def kept(self):
        """The large tensors of the masters and of the state."""
        masters = [slot.master.stored for slot in self.step._inner.parameters.slots_with_masters()]
        state = [each for state in self.optimizer.state.values() for each in dict.values(state)]
        return [each for each in masters + state if each is not None and each.nbytes >= offload.SMALLEST]


@each_offload
@pytest.mark.parametrize(
    ("mode", "storage"),
    [*((mode, None) for mode in ("fp32", "fp16-master", "bf16-master")), ("fp32", "32/8/8")]
    + [("bf16-master", storage) for storage in ("24/8/8", "24/4/8", "32/16/16", "24/8")],
)
@pytest.mark.parametrize("steps", [1, 3, None])
def test_no_bit_changes(where, mode, storage, steps, engine):
    def run(where):
        job = Job(where, storage, mode, engine="auto" if engine == "triton" else engine, accumulation_steps=steps)
        job.train(0, 1, 2).step.flush()
        job.step(poisoned(job.loss(3), job.model[0]))
        assert job.step.flush().skipped or job.step.skips
        job.train(4, 5, 6).step.flush()
        return job

    job = run(where)
    assert job.kept() and all(map(offload.is_offloaded, job.kept()))
    assert_same(job.everything(), run(None).everything())


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("storage", [None, "24/8/8"])
@pytest.mark.parametrize("hooks", [(), ("Looking",), ("EMA",)], ids=str)
def test_other_optimizers_and_hooks(kind, storage, hooks):
    def run(where):
        made = [Looking() if name == "Looking" else EMA(0.5) for name in hooks]
        return Job(where, storage, kind=kind, hooks=made).train(*range(4))

    job = run("all")
    assert all(map(offload.is_offloaded, job.kept()))
    assert_same(job.everything(), run(None).everything())


@pytest.mark.parametrize(("first", "second"), [("all", "all"), ("all", None), (None, "all"), ("state", "all")])
@pytest.mark.parametrize("storage", [None, "24/8/8", "24/4/8"])
@pytest.mark.parametrize("kind", ["AdamW", "Adamax"])
@pytest.mark.parametrize("owner", ["step", "optimizer", "a copy", "the next step"])
def test_a_run_moves_between_offload_and_none(first, second, storage, kind, owner):
    def run(first, second):
        job, resumed = (
            Job(first, storage, kind=kind).train(0, 1, *[2] * (owner == "step")),
            Job(second, storage, kind=kind),
        )
        if owner == "a copy":
            resumed = copy.deepcopy(job)
        elif owner == "the next step":
            resumed = job
            job.step = OptimizerStep(job.optimizer, job.model, storage=storage, offload=second)
        else:
            for name in ("model", owner):
                getattr(resumed, name).load_state_dict(through_a_file(getattr(job, name).state_dict()))
        is_offloaded = (first if owner == "a copy" else second) is not None
        assert {offload.is_offloaded(each) for each in resumed.kept()} == {is_offloaded}
        return resumed.train(3, 4, 5).everything()

    assert_same(run(first, second), run(None, None))


@pytest.mark.parametrize("storage", [None, "24/8"])
def test_a_drop_in_optimizer_whose_tool_moves_the_state(storage):
    def run(where):
        model = nn.ParameterList(drawn(shape, 0, torch.bfloat16).cpu() for shape in SHAPES)
        optimizer = ampstep.optim.AdamW(model.parameters(), storage=storage, offload=where, max_grad_norm=1.0)
        model.cuda()
        for index in range(3):
            for state in optimizer.state.values():
                state.update({key: each.cpu().to(each.device) for key, each in state.items()})
            for p in model:
                p.grad = drawn(p.shape, index, p.dtype)
            optimizer.step()
        large = [each for each in optimizer.state[model[0]].values() if each.nbytes >= offload.SMALLEST]
        assert {offload.is_offloaded(each) for each in large} == {where is not None}
        return through_a_file(optimizer.state_dict())["state"]

    assert_same(run("state"), run(None))


MANY = [(256, 512)] * 48
COUNT = 48 * 256 * 512


@pytest.fixture
def small_batches(monkeypatch):
    """They are scaled down with the model. At their real size they are within 256 MiB, which the next test checks."""
    monkeypatch.setitem(packs.CAPACITY, "other", 2**15)
    monkeypatch.setitem(batched.STRETCH, "other", 2**15)
    monkeypatch.setattr(batched, "SMALLEST_BATCH", 2**15)
    monkeypatch.setattr(arrival, "MOST_WAITING", 2**17)


def extra_on_device(action):
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    action()
    return torch.cuda.max_memory_allocated() - before


def feed_ones(job, count):
    for _ in range(count):
        job.step(sum(_Ones.apply(p) for p in job.model))


class _Ones(torch.autograd.Function):
    """A loss that keeps nothing, and makes each gradient only when its turn comes."""

    @staticmethod
    def forward(context, weight):
        context.like = weight.detach()
        return weight.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(context, _):
        return torch.ones_like(context.like)


@on_the_stand_in
@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize(("storage", "steps", "pinned"), [("24/8/8", 2, 4.15), ("24/4/8", 1, 3.1), (None, 2, 16.01)])
def test_the_device_holds_only_the_weights_also_through_a_save_and_a_resume(storage, steps, pinned, tmp_path):
    from tests.cuda_standin.installed import pinned_bytes

    gc.collect()
    jobs, before = [], pinned_bytes()

    def run():
        jobs.append(job := Job("all", storage, shapes=MANY, accumulation_steps=steps, engine="torch-fused"))
        feed_ones(job, 2 * steps + 1)
        assert (pinned_bytes() - before) / COUNT <= pinned
        torch.save((job.step.state_dict(), job.optimizer.state_dict()), tmp_path / "both.pt")
        for owner, state in zip((job.step, job.optimizer), torch.load(tmp_path / "both.pt", "cpu"), strict=True):
            owner.load_state_dict(state)
        feed_ones(job, steps)
        with job.step.fp32_weights():
            pass

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ampstep.engines.torch_fused.blocks.CAPACITY, "cuda", 2**16)
        assert extra_on_device(run) / COUNT < 2.5
    jobs.pop().step.discard()
    gc.collect()
    assert pinned_bytes() == before


@pytest.mark.long
@pytest.mark.parametrize("engine", ["auto", "torch-fused"])
def test_the_device_needs_256_mib_beside_the_weights_and_one_gradient(engine):
    job = Job("all", shapes=[(8192, 8192), *[(2048, 2048)] * 16], engine=engine)
    assert extra_on_device(partial(feed_ones, job, 4)) <= 2 * 8192**2 + 2**28


@pytest.mark.skipif(not ptx_standin.is_installed(), reason="only the PTX stand-in counts this")
def test_a_window_of_8_moves_24_bytes_for_each_parameter_over_the_bus():
    from tests.ptx_standin.memory import bus

    feed_ones(job := Job("all", shapes=[(512, 512)], accumulation_steps=8), 8)
    bus.clear()
    feed_ones(job, 8)
    assert job.step.engine == "triton" and 23 < bus.total() / 512**2 <= 24


def test_a_window_pins_nothing_new_and_waits_once(monkeypatch):
    job = Job("all").train(0, 1, 2, 3)
    losses = [job.loss(index) for index in (4, 5)]
    monkeypatch.setattr(offload, "_Block", None)
    with watching() as activity:
        assert [job.step(loss).updated for loss in losses] == [False, True]
    assert len(activity.waits) == 1


def test_memory_that_cannot_be_pinned(monkeypatch):
    offload.check_device(torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "cudart", lambda: type("Full", (), {"cudaHostRegister": lambda *_: 2}))
    with pytest.raises(UnsupportedError, match="could not pin .*ulimit -l"):
        Job("all")


def test_wsl_is_refused(monkeypatch):
    monkeypatch.setattr(offload, "devices_in_use", set())
    monkeypatch.setattr(offload.platform, "release", lambda: "5.15.1-microsoft-standard-WSL2")
    with pytest.raises(UnsupportedError, match="not WSL"):
        Job("state")


@on_the_stand_in
def test_the_stand_in_finds_pageable_memory_and_a_host_that_is_too_early(monkeypatch):
    pageable, device = torch.zeros(64, dtype=torch.uint8, device="cpu"), torch.device("cuda", 0)
    with pytest.raises(AssertionError, match="pageable: aten::add_"), hazards.forbidden():
        torch_internals.bytes_at(pageable.data_ptr(), 64, device, pageable).add_(1)
    with pytest.raises(AssertionError, match="race: aten::copy_"), hazards.forbidden():
        written = offload.Host().allocate(4096, device).fill_(1)
        with torch.cuda.stream(torch.cuda.Stream()):
            written.cpu()
    with pytest.raises(AssertionError, match="too early"), hazards.forbidden():
        monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
        offload.Host().allocate(4096, device).fill_(1)
