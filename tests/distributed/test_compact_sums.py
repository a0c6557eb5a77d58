"""`grad_bits` on several ranks, and with CPU offload."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy

from ampstep import OptimizerStep
from ampstep.storage import packs
from ampstep.tensors.batches import LARGE
from tests.distributed.support import as_lists, both_wrappers, data_ranks, on, wrap
from tests.memory import Alive
from tests.support import assert_same, gradient, poisoned, through_a_file, whole
from tests.test_docs import ROOT, script_names, text_of

# One row, so that a rank's shard is empty; an odd size; and a small tensor, which keeps an fp32 sum.
SHAPES = [(1, LARGE), (LARGE + 131,), (5,)]
ERROR = {16: 0.003, 8: 0.012}
plain_sgd = partial(torch.optim.SGD, lr=1.0)


class Tensors(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.tensors = nn.ParameterDict(
            {f"t{i}": torch.zeros(each, dtype=torch.bfloat16) for i, each in enumerate(shapes)}
        )

    def forward(self, gradients, poison=None, again=False):
        tensors = list(self.tensors.values())
        loss = sum(map(gradient, tensors, gradients))
        if again:  # Reentrant checkpointing gives each tensor a second gradient, in a pass of its own.
            start = torch.ones((), requires_grad=True)
            inner = lambda x: x * sum(map(gradient, tensors, gradients))  # noqa: E731
            loss = loss + torch.utils.checkpoint.checkpoint(inner, start, use_reentrant=True)
        return loss if poison is None else poisoned(loss, tensors[1], poison)


def drawn(index, share):
    generator = torch.Generator().manual_seed(10 * index + share)
    values = [(torch.randn(shape, generator=generator, device="cpu") * 8).round() / 8 for shape in SHAPES]
    return [each.to(torch.get_default_device()) for each in values]


class Job:
    def __init__(self, wrapper, storage, shapes=SHAPES, make=plain_sgd, wrap_with=None, **options):
        self.share, self.shares = data_ranks(wrapper)
        self.model = wrap(Tensors(shapes), wrapper, **wrap_with or {})
        self.step = OptimizerStep(make(self.model.parameters()), self.model, storage=storage, **options)

    def feed(self, index, weight=1.0, **how):
        return self.step(self.model(drawn(index, self.share), **how), weight=weight)

    def masters(self):
        with self.step.fp32_weights():
            device = torch.get_default_device()
            return torch.cat([whole(each.detach().to(device)).flatten() for each in self.model.parameters()])

    def check(self, result, weights, bits):
        """`weights[index][share]` is the weight of that micro-batch on that rank."""
        terms = [(row[share], index, share) for index, row in enumerate(weights) for share in range(self.shares)]
        total = sum(w * torch.cat([each.flatten() for each in drawn(i, s)]).double() for w, i, s in terms)
        mean = total / sum(weight for weight, _, _ in terms)
        assert result.grad_norm == pytest.approx(float(mean.norm()), rel=2e-3)
        assert (self.masters() + mean).norm() < ERROR[bits] * (len(weights) + 2) ** 0.5 * mean.norm()
        return as_lists([self.masters()])


@pytest.mark.parametrize("wrapper", [on(2, "ddp"), on(2, "fsdp"), on(4, "hsdp")])
@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("weights", [[[1, 1, 1, 1]], [[1, 2, 2, 1], [4, 0, 1, 1], [0, 8, 2, 2]]], ids=["one", "three"])
def test_all_ranks_apply_the_weighted_mean_to_the_same_bits(wrapper, bits, weights, engine):
    job = Job(wrapper, f"32/32/{bits}", engine=engine, accumulation_steps=len(weights))
    results = [job.feed(index, row[job.share]) for index, row in enumerate(weights)]
    return job.check(results[-1], weights, bits)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("bits", [16, 8])
def test_a_gradient_that_comes_after_its_bucket_has_left_counts(bits):
    job = Job("ddp", f"32/32/{bits}")
    result = job.step(job.model([each / 2 for each in drawn(0, job.share)], again=True))
    return job.check(result, [[1, 1]], bits)


@both_wrappers
@pytest.mark.parametrize("bits", [16, 8])
def test_an_infinity_on_one_rank_skips_on_all(wrapper, bits):
    job = Job(wrapper, f"24/8/{bits}", accumulation_steps=2)
    job.feed(0, poison=torch.inf if job.share else 0.0)
    assert job.feed(1).skipped and not job.masters().any()


@both_wrappers
@pytest.mark.parametrize("bits", [16, 8])
def test_resume_in_mid_window_is_exact(wrapper, bits):
    straight, resumed = (Job(wrapper, f"24/8/{bits}", make=torch.optim.AdamW, accumulation_steps=3) for _ in range(2))
    for index in range(5):
        straight.feed(index)
    model, step = through_a_file([straight.model.state_dict(), straight.step.state_dict()], weights_only=False)
    resumed.model.load_state_dict(model)
    resumed.step.load_state_dict(step)
    for job in (straight, resumed):
        for index in range(5, 9):
            job.feed(index, index)
    assert_same(resumed.masters(), straight.masters())


@pytest.mark.cpu_only
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("storage", "most"), [("24/8", 9.03), pytest.param("24/8/16", 7.03, marks=pytest.mark.long), ("24/8/8", 6.05)]
)
@pytest.mark.full
def test_the_peak_under_ddp_is_that_of_one_process_and_a_few_buckets(storage, most):
    tensors, capacity = 64, packs.CAPACITY
    packs.CAPACITY = {"cpu": 2048, "other": 2048}
    try:
        with Alive(tensors * LARGE) as alive:
            job = Job("ddp", storage, [(LARGE,)] * tensors, torch.optim.AdamW, accumulation_steps=2)
            ddps_own = alive.total / (tensors * LARGE) - 3  # DDP makes buckets that the step never uses.
            for index in range(4):
                alive.per_parameter()
                job.step(job.model([1.0 + index] * tensors))
            assert 0 < alive.per_parameter() - ddps_own - most < 0.4 and ddps_own < 2.1
    finally:
        packs.CAPACITY = capacity


@pytest.mark.cuda_only
@pytest.mark.parametrize("wrapper", [on(1, "fsdp"), on(2, "fsdp")])
@pytest.mark.parametrize("bits", [16, 8])
def test_with_offload_the_numba_kernels_clip_and_skip(wrapper, bits):
    pytest.importorskip("numba")
    options = {"wrap_with": {"offload_policy": CPUOffloadPolicy()}, "accumulation_steps": 2}
    job = Job(wrapper, f"32/32/{bits}", **options)
    job.feed(0, poison=torch.nan)
    assert job.feed(1).skipped and not job.masters().any()
    job.feed(0)
    job.check(job.feed(1, 2), [[1, 1], [2, 2]], bits)
    clipped = Job(wrapper, f"32/32/{bits}", max_grad_norm=0.5, **options)
    assert [clipped.feed(index).clipped for index in range(2)] == [False, True]
    assert float(clipped.masters().norm()) == pytest.approx(0.5, rel=1e-5)
    assert job.step.engine == clipped.step.engine == "numba"


@pytest.mark.cuda_only
@pytest.mark.ranks(1)
def test_the_manuals_recipe_for_offload_trains_with_nothing_left_on_the_gpu():
    pytest.importorskip("numba")
    names = script_names("cuda")
    names["make_model"] = lambda: nn.Sequential(nn.Linear(8, 128), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 1))
    exec(
        text_of(ROOT / "docs" / "memory.md").split("<!-- not run -->")[1].split("```")[1].removeprefix("python"), names
    )
    step, state = names["step"], names["optimizer"].state
    assert (step.updates, step.engine, dist.get_world_size()) == (3, "numba", 1)
    kept = [*state, *(value for each in state.values() for value in each.values())]
    assert {each.device.type for each in kept} == {"cpu"}
