"""`state_bits=4`: the format, and AdamW on it beside torch's in float64."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

from ampstep import OptimizerStep
from ampstep.storage import paired_moments, pairs
from ampstep.storage.moments import PAIR, Moment
from ampstep.tensors.tables import FP32
from tests.support import assert_same, gradient, through_a_file

RATE = 1e-3


def drawn(*shape, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values.to(torch.get_default_device())


def through_the_format(first, second):
    codes = paired_moments.paired(Moment(first), Moment(second), first, None)
    return [codes._replace(part=part).converted(first, FP32).values for part in PAIR.values()]


def test_the_codes_of_the_second_moment():
    top = torch.tensor(127, dtype=torch.int32)
    fine = [half * 2.0**power for power in range(-10, 1) for half in (1, 1.5)]
    expected = [0, *(2.0**power for power in range(-19, -10)), *fine]
    assert pairs.load_second(torch.arange(32, dtype=torch.int32), top).tolist() == expected


@pytest.mark.parametrize("value", [1.2, 0.7, 2**-10 * 1.1, 2**-11 * 1.7, 1e-5, 0.0])
def test_the_second_moment_is_rounded_without_bias(value):
    noise, top = torch.arange(0, 2**20, 4, dtype=torch.int32), torch.tensor(127, dtype=torch.int32)
    stored = pairs.load_second(pairs.store_second(torch.full(noise.shape, value), top, noise), top)
    assert stored.double().mean().item() == pytest.approx(value, rel=1e-5) and len(stored.unique()) <= 2


@pytest.mark.parametrize("size", [1e-17, 1e-3, 1e15])
@pytest.mark.parametrize("spread", [0, 1, 4])
def test_what_comes_out_fits_bf16_and_is_stored_again_as_it_is(size, spread):
    root = size * (spread * drawn(5000, seed=1)).exp().clamp(max=100)
    stored = through_the_format(drawn(5000) * root / 4, root.square())
    assert_same([each.bfloat16().float() for each in stored], stored)
    assert_same(through_the_format(*stored), stored)
    assert (stored[1] > 0).eq(root.square() > 0).all()


def test_the_first_moment_is_within_a_fifth_of_its_blocks_largest_ratio():
    first, second = drawn(40, 128), (drawn(40, 128, seed=1) / 2).exp()
    stored, _ = through_the_format(first, second)
    ratios, errors = first / second.sqrt(), (stored - first) / second.sqrt()
    assert (errors.abs() <= 0.25 * ratios.abs().amax(1, keepdim=True)).all()


class Run:
    def __init__(self, shape, storage="32/4", kind=AdamW, dtype=torch.bfloat16, engine="auto", **options):
        self.model = nn.ParameterList([torch.zeros(shape, dtype=dtype)])
        self.optimizer = kind(self.model, **{"lr": RATE, "weight_decay": 0} | options)
        self.step = OptimizerStep(self.optimizer, self.model, storage=storage, engine=engine, loss_scale=1.0)

    def feed(self, *gradients):
        for each in gradients:
            self.step(gradient(self.model[0], each))
        return self

    @property
    def master(self):
        with self.step.fp32_weights():
            return self.model[0].detach().clone()

    @property
    def keys(self):
        return set(dict.keys(self.optimizer.state[self.model[0]])) - {"step"}


def paths(gradients, engine, rates=None, **options):
    """The weights after each update: with 4 bits, and by torch in float64."""
    run, exact = Run(gradients[0].shape, engine=engine, **options), nn.Parameter(gradients[0].double() * 0)
    reference, ours, theirs = AdamW([exact], weight_decay=0, **options), [run.master], [exact.detach().clone()]
    for index, each in enumerate(gradients):
        run.optimizer.param_groups[0]["lr"] = reference.param_groups[0]["lr"] = RATE * (rates or {}).get(index, 1)
        exact.grad = each.bfloat16().double()
        reference.step()
        ours.append(run.feed(each).master)
        theirs.append(exact.detach().clone())
    return torch.stack(ours).double(), torch.stack(theirs)


@pytest.mark.parametrize("beta2", [0.95, 0.999])
def test_it_moves_as_fp32_does(beta2, engine):
    ours, theirs = (
        each[-1] for each in paths(drawn(120, 2048) + 0.1 * drawn(2048, seed=1), engine, betas=(0.9, beta2))
    )
    assert (ours @ theirs / (theirs @ theirs)).item() == pytest.approx(1, abs=0.03)
    assert torch.cosine_similarity(ours, theirs, 0) > 0.97


def hard(name):
    gradients, updates = drawn(100, 16, 128), torch.arange(100).view(-1, 1, 1)
    if name == "idle rows":
        return gradients * ((updates < 10) | (torch.arange(16).view(-1, 1) % 2 == 0))
    if name == "rare tokens":
        return gradients * (drawn(100, 16, 1, seed=1) > 1.8)
    if name == "rare elements":
        return gradients * (drawn(100, 16, 128, seed=1) > 1.8)
    return gradients * torch.where(torch.arange(128) == 5, 1000, 1) if name == "outlier columns" else gradients + 2


@pytest.mark.parametrize("name", ["idle rows", "rare tokens", "rare elements", "outlier columns", "steady"])
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95), (0.99, 0.999)], ids=str)
@pytest.mark.parametrize("warms_up", [False, True])
def test_no_weight_moves_twice_as_far_as_fp32_allows(name, betas, warms_up, engine):
    rates = {index: index / 30 for index in range(30)} if warms_up else None
    ours, theirs = paths(hard(name), engine, rates, betas=betas)
    # By Cauchy and Schwarz, this bounds m / √v.
    allowed = RATE * (1 - betas[0]) / ((1 - betas[1]) * (1 - betas[0] ** 2 / betas[1])) ** 0.5
    assert ours.diff(dim=0).abs().max() <= 2.001 * allowed and ours.abs().max() <= 1.5 * theirs.abs().max()
    # Beside a column that is 1,000 times larger, a second moment is raised to the least that its block can hold.
    slowest = {"outlier columns": 0.6, "rare elements": 0.8}.get(name, 0.9)
    assert slowest < (ours[-1] * theirs[-1]).sum() / theirs[-1].square().sum() < 1.1
    assert not ours[-1][theirs[-1] == 0].any()


def test_a_block_that_idles_pays_out_all_its_momentum(engine):
    ours, theirs = paths(torch.cat([drawn(1, 256), torch.zeros(80, 256)]), engine)
    assert (ours[-1] - ours[-10]).abs().max() < RATE / 50
    assert (ours[-1] / theirs[-1]).mean().item() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        (AdamW, {"moments"}),
        (partial(Adam, betas=(0.8, 0.9), weight_decay=0.1, maximize=True), {"moments"}),
        (partial(AdamW, betas=(0.95, 0.999)), {"exp_avg", "exp_avg_sq"}),
        (partial(SGD, momentum=0.9), {"momentum_buffer"}),
        (torch.optim.NAdam, {"exp_avg", "exp_avg_sq"}),
    ],
)
def test_where_it_cannot_serve_it_means_8_bits(kind, keys, engine):
    run = Run((300,), kind=kind, engine="torch" if kind is torch.optim.NAdam else engine).feed(drawn(300))
    assert run.keys - {"mu_product"} == {f"{key}_{part}" for key in keys for part in ("codes", "scales")}


def test_it_follows_a_momentum_that_changes(engine):
    run = Run((300,), engine=engine)
    for beta1, is_paired in ((0.9, True), (0.95, False), (0.85, True)):
        run.optimizer.param_groups[0]["betas"] = beta1, 0.999
        assert ("moments_codes" in run.feed(torch.ones(300), torch.ones(300)).keys) == is_paired
    assert run.master.mean().item() == pytest.approx(-6 * RATE, rel=0.25)


@pytest.mark.all_engines
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_engines_agree(dtype, engine):
    """torch's own step differs from the kernels in its last bits, which now and then gives another code."""
    found, expected = (
        Run((5, 333), dtype=dtype, engine=name, weight_decay=0.1).feed(*drawn(3, 5, 333)).master
        for name in (engine, "torch")
    )
    assert torch.isclose(found, expected, rtol=0, atol=RATE / 1000).float().mean() > 0.98


@pytest.mark.parametrize("owner", ["step", "optimizer"])
@pytest.mark.parametrize("other", ["32/4", "32/8", "32/16", None])
def test_it_resumes_exactly_also_by_way_of_another_storage(owner, other, engine):
    run, gradients = Run((7, 300), engine=engine), drawn(5, 7, 300)
    last = run.feed(*gradients[:3])
    state = through_a_file(run.optimizer.state_dict())["state"][0]
    assert {key: state[key].dtype for key in PAIR} == dict.fromkeys(PAIR, torch.float32)
    for storage in (other, "32/4"):
        resumed = Run((7, 300), storage, engine=engine)
        for name in ("model", owner):
            getattr(resumed, name).load_state_dict(through_a_file(getattr(last, name).state_dict()))
        last, found = resumed, resumed.optimizer.state_dict()["state"][0]
        torch.testing.assert_close(
            [found[key].cpu() for key in PAIR],
            [state[key].cpu() for key in PAIR],
            rtol=0.07 * (other == "32/8"),
            atol=0,
        )
    if owner == "step" and other in ("32/4", "32/16"):
        assert_same(last.feed(*gradients[3:]).master, run.feed(*gradients[3:]).master)


def test_it_stores_5_bytes_and_saves_no_more():
    run = Run((256, 128), "24/4/8").feed(drawn(256, 128))
    assert "total       5.03 bytes each" in str(run.step)
    saved = run.step.state_dict()
    tensors = saved["optimizer_state"]["0"]["tensors"]
    assert saved["version"] == 4 and tensors["exp_avg"] is tensors["exp_avg_sq"] and tensors["exp_avg"].itemsize == 1


def test_a_moment_can_be_read_and_edited_by_its_name(engine):
    run = Run((300,), engine=engine).feed(torch.ones(300))
    state, before = run.optimizer.state[run.model[0]], run.master
    assert "exp_avg" in state and state["exp_avg"].float().mean().item() == pytest.approx(0.1, rel=0.2)
    state["exp_avg"].zero_()
    assert_same(run.feed(torch.zeros(300)).master, before)
    assert run.keys == {"moments_codes", "moments_scales"}


@pytest.mark.parametrize("size", [1e-30, 1e19, 1e37])
def test_no_finite_gradient_makes_a_weight_infinite(size, engine):
    assert Run((300,), engine=engine).feed(drawn(300) * size, drawn(300), drawn(300)).master.abs().max() < 1
