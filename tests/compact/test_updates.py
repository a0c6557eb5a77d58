"""Updates on compact storage: against float64, between the engines, and on badly scaled blocks."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop

from ampstep import ClipValue, Compact, OptimizerStep
from ampstep.check.trial import Setup, Trial
from ampstep.engines.torch import batched
from ampstep.storage import packs
from tests.compact.support import FORMATS, Run, name_of, random_values
from tests.engines.formulas import FORMULAS, optimizer_for
from tests.engines.twin import skip_unless_served
from tests.support import assert_same, poisoned, weight_dtype

each_format = pytest.mark.parametrize("bits", FORMATS, ids=name_of)


@pytest.fixture(autouse=True)
def _several_packs(monkeypatch):
    monkeypatch.setattr(packs, "CAPACITY", {"cpu": 1024, "other": 1024})
    monkeypatch.setattr(batched, "STRETCH", {"cpu": 1024, "other": 1024})


@pytest.mark.all_engines
@pytest.mark.parametrize(
    ("mode", "bits"),
    [("bf16-master", (24, 8)), ("bf16-master", (16, 16)), ("fp16-master", (32, 16)), ("fp32", (32, 8))],
)
@pytest.mark.parametrize("formula", FORMULAS, ids=lambda formula: formula.name)
def test_each_rule_is_within_one_rounding_of_float64(engine, bits, mode, formula, device):
    (flat,) = (each.to(weight_dtype(mode)) for each in random_values([(2500,)]))
    weights = [
        flat[1:2300],
        flat[2300:2420].view(2, 3, 4, 5).permute(0, 3, 1, 2),
        flat[2420],
        flat[:0],
        flat[2430:].float().clone(),
    ]
    skip_unless_served(engine, formula.rule.optimizers[0])
    trial = Trial(Setup(torch.device(device), engine, mode, Compact(*bits)), weights, partial(optimizer_for, formula))
    for window in ([1], [1, 3], [1]):
        trial.update(window)


@pytest.mark.all_engines
@each_format
@pytest.mark.parametrize("options", [{}, {"clip": ClipValue(0.5)}, {"weight_decay": "decouple"}], ids=str)
def test_every_engine_gives_the_same_bits(engine, bits, options):
    """With SGD, since torch's root on a CPU is not always the nearest, and powers of two, since it fuses products."""

    def train(engine):
        sgd = partial(SGD, lr=2**-7, momentum=0.5, weight_decay=0.125, maximize=True)
        return Run(random_values([(70, 33), (5,)]), bits, sgd, engine=engine, **options).train(0, 3).everything()

    assert_same(train(engine), train("torch-fused" if engine == "torch" else "torch"))


def test_32_bits_train_to_the_bits_of_the_default_storage(engine):
    compact, default = (Run(random_values(), bits, engine=engine).train(0, 20) for bits in ((32, 32), None))
    tolerance = 0 if engine in ("numba", "triton") else 1e-5
    torch.testing.assert_close(compact.masters(), default.masters(), rtol=0, atol=tolerance)


@pytest.mark.cpu_only
def test_neither_threads_nor_torchs_generator_play_a_part(engine):
    def train(threads, seed):
        before, run = torch.get_num_threads(), Run(random_values([(300_000,)]), (24, 8), engine=engine)
        torch.set_num_threads(threads)
        try:
            state = torch.manual_seed(seed).get_state()
            outcome = run.train(0, 2).everything()
        finally:
            torch.set_num_threads(before)
        assert torch.equal(torch.get_rng_state(), state)
        return outcome

    packs.CAPACITY["cpu"] = 2**17
    assert_same(train(1, 1), train(3, 2))


@pytest.mark.all_engines
@each_format
def test_a_skip_changes_nothing_not_even_the_next_rounding(engine, bits):
    run, straight = (Run(random_values(), bits, engine=engine).train(0, 2) for _ in range(2))
    assert run.step(poisoned(run.parameters[1].sum(), run.parameters[0])).skipped
    assert_same(run.everything(), straight.everything())
    assert_same(run.train(2, 3).everything(), straight.train(2, 3).everything())


@each_format
def test_an_unused_parameter_is_untouched(engine, bits):
    run = Run(random_values(), bits, engine=engine).train(0, 2)
    before = run.everything()
    run.feed(1.0)
    assert_same([each[1] for each in run.everything()], [each[1] for each in before])
    assert not torch.equal(run.masters()[0], before[1][0])


def badly_scaled(kind, generator):
    """Gradients for 16 rows of 16: eight rows share each block."""
    noise = torch.randn(16, 16, generator=generator, device="cpu") + 0.5
    if kind == "rare rows":
        sizes = torch.tensor([1.0, 1e-3] * 8, device="cpu")[:, None]
        return noise * sizes * ((sizes == 1) | (torch.rand(16, 1, generator=generator, device="cpu") < 0.1))
    noise *= {"one huge": 1e-4, "one beyond reach": 1e-12, "zeros": 0.0}[kind]
    noise[0, 0] = 0.0 if kind == "zeros" else 1.0
    return noise


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("kind", ["rare rows", "one huge", "one beyond reach", "zeros"])
@pytest.mark.parametrize(
    "make",
    [partial(Adam, eps=1e-30), partial(Adam, amsgrad=True), RMSprop, partial(RMSprop, centered=True), Adagrad],
    ids=["adam", "amsgrad", "rmsprop", "centred", "adagrad"],
)
def test_no_update_in_a_badly_scaled_block_is_much_larger_than_in_fp32(engine, bits, kind, make, device, monkeypatch):
    # Rare rows in 8 bits are off by 10% on average over the salts, so the last bound holds for one draw of the noise.
    monkeypatch.setattr("ampstep.storage.salt.Salt.seed_after", lambda salt, updates: updates)
    skip_unless_served(engine, getattr(make, "func", make))
    run, generator = (
        Run([torch.zeros(16, 16)], (32, bits), make, "fp32", engine=engine),
        torch.Generator().manual_seed(0),
    )
    exact = torch.zeros(16, 16, dtype=torch.float64)
    plain, (weight,), largest = make([exact]), run.parameters, [0.0, 0.0]
    for _ in range(60):
        exact.grad, before = badly_scaled(kind, generator).to(exact), (weight.detach().clone(), exact.clone())
        run.feed(exact.grad)
        plain.step()
        largest = [
            max(most, (new - old).abs().max().item())
            for most, new, old in zip(largest, (weight, exact), before, strict=True)
        ]
    assert largest[0] <= 1.3 * largest[1]
    if kind == "one beyond reach" and bits == 8:  # Its block's other elements are held back, and no more.
        assert weight[:8].flatten()[1:].abs().sum() <= 1.01 * exact[:8].flatten()[1:].abs().sum()
        weight, exact = weight[8:], exact[8:]
    for rows in (slice(0, None, 2), slice(1, None, 2)):
        assert (weight[rows] - exact[rows]).norm() <= {16: 0.01, 8: 0.1}[bits] * exact[rows].norm()


@pytest.mark.all_engines
@each_format
def test_huge_gradients_and_infinite_weights(engine, bits):
    run = Run([torch.tensor([1.0, -math.inf, 0.0, 3e38] * 40)], bits, engine=engine)
    for size in (1e20, 1e30, 1.0):
        backward = partial(run.parameters[0].backward, torch.tensor([size, 1.0, 0.0, 1.0] * 40).bfloat16())
        assert run.step.custom_backward(lambda _, backward=backward: backward() or 0.0).updated
    masters = run.masters()[0].view(-1, 4)
    assert ((masters[:, 0] - 1).abs() < 0.02).all() and (masters[:, 1] == -math.inf).all()
    assert (masters[:, 2] == 0).all() and masters[:, 3].isfinite().all()


def _hooked(model):
    optimizer = AdamW(model.parameters(), lr=0.01)
    optimizer.register_step_pre_hook(lambda *_: model.seen.append(model.table.weight.grad.dtype))
    return optimizer


def _with_gaps(model):
    model.table.weight.data = torch.zeros(6, 4, 2, dtype=torch.bfloat16)[..., 0].copy_(model.table.weight.detach())
    return AdamW(model.parameters(), lr=0.01)


def _sparse(model):
    model.table.sparse = True
    return Adagrad(model.parameters(), lr=0.01)


def _beside_one_without_a_rule(model):
    unlisted = type("Mine", (torch.optim.Adamax,), {})  # It keeps the default storage.
    return [unlisted([model.table.weight], lr=0.01), AdamW(model.head.parameters(), lr=0.01)]


@pytest.mark.parametrize("bits", [(32, 32), (24, 8)], ids=name_of)
@pytest.mark.parametrize("make", [_hooked, _with_gaps, _sparse, _beside_one_without_a_rule])
@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_what_needs_the_optimizers_own_step(bits, make, engine, caplog):
    def train(storage):
        torch.manual_seed(0)
        model = nn.ModuleDict({"table": nn.Embedding(6, 4), "head": nn.Linear(4, 1)}).bfloat16()
        model.seen = []
        step = OptimizerStep(make(model), model, engine=engine, storage=storage)
        for _ in range(4):
            step(
                model.table(torch.tensor([1, 4])).float().sum() + sum(p.float().sum() for p in model.head.parameters())
            )
        assert model.seen == [torch.float32] * 4 * (make is _hooked)
        with step.fp32_weights():
            return [p.detach().clone() for p in model.parameters()], step

    (found, step), (expected, _) = train(Compact(*bits)), train(None)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6 if bits[1] == 32 else 3e-3)
    saved = step.state_dict()
    assert saved["masters"]["head.weight"].itemsize == bits[0] // 8 - 2
    assert all(each.itemsize == bits[1] // 8 for each in saved["optimizer_state"]["head.weight"]["tensors"].values())
    warns = make is _hooked
    assert len([message for message in caplog.messages if "widened to fp32" in message]) == warns
    if make is _beside_one_without_a_rule:
        assert_same(found[0], expected[0])
