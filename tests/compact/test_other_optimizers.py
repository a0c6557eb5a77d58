"""Compact storage for optimizers that have no rule, and so run their own `step()` on batches."""

import copy
import gc
import pickle
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.optim import Adamax, AdamW, NAdam, SparseAdam
from torch.utils._pytree import tree_map_only

from ampstep import ClipValue, OptimizerStep, UnsupportedError
from ampstep.engines.torch import batched
from ampstep.engines.torch import engine as torch_engine
from ampstep.storage import optimizers, packs
from ampstep.tensors.tables import BF16
from ampstep.weights import optimizer_files
from tests.compact.other_optimizers import NAMES, SERVED, found, maker, values
from tests.compact.support import Run, name_of
from tests.memory import Alive
from tests.support import assert_same, default_engine, gradient, parameter, through_a_file, without_masters


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(batched, "SMALLEST_BATCH", 30)


def run_of(name, bits, seed=0, **options):
    return Run(values(name, seed), bits, maker(name), **options)


def drawn(parameters, index):
    generator = torch.Generator().manual_seed(index)
    return [torch.randn(p.shape, generator=generator, device="cpu").bfloat16().float().to(p.device) for p in parameters]


def state_of(run):
    """A copy on the CPU, since widened moments are there, and torch's loading moves NAdam's product to the device."""
    states = without_masters(run.optimizer.state_dict())["state"]
    return tree_map_only(torch.Tensor, lambda each: each.to("cpu", copy=True), states)


def outcome(run):
    return run.masters(), state_of(run)


def test_every_listed_class_is_tested():
    tested = {(package.split(".")[0], name) for package, name, _, _ in SERVED.values()}
    assert tested | {("torch", "SparseAdam")} == optimizers.ONE_BY_ONE.keys()


@pytest.mark.parametrize("name", NAMES)
def test_batches_give_the_bits_of_a_plain_loop(name):
    """With two groups, a scheduler, clipping by value, decoupled decay, idle parameters and a skip."""

    def make(parameters):
        parameters = list(parameters)
        return maker(name)([{"params": parameters[::2]}, {"params": parameters[1::2]}])

    plain = [parameter(each, "fp32") for each in values(name)]
    reference, run = make(plain), Run(values(name), (32, 32), make)
    for group in reference.param_groups + run.optimizer.param_groups:
        group.update(lr=group["lr"] or 0.01, weight_decay=0.0)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (reference, run.optimizer)]
    options = {"clip": ClipValue(0.5), "weight_decay": 0.25, "scheduler": schedulers[1]}
    run.step = OptimizerStep(run.optimizer, run.model, storage="32/32", **options)
    for index in range(7):
        used = [(p, q, g) for p, q, g in zip(plain, run.parameters, drawn(plain, index), strict=True)][index % 3 :]
        assert run.step(gradient(run.parameters[0], torch.inf)).skipped
        assert run.step(sum(gradient(q, g) for _, q, g in used)).updated
        reference.zero_grad()
        for p, _, g in used:
            p.grad = g.clamp(-0.5, 0.5)
            p.data.mul_(1 - reference.param_groups[0]["lr"] * 0.25)
        reference.step()
        schedulers[0].step()
    assert_same(run.masters(), [p.detach() for p in plain])
    both = without_masters(run.optimizer.state_dict()), reference.state_dict()
    assert_same(*tree_map_only(torch.Tensor, torch.Tensor.cpu, both))
    assert all(p.grad is None and p.dtype is torch.bfloat16 for p in run.parameters)


@pytest.mark.parametrize("name", NAMES)
def test_only_state_that_bears_it_is_narrowed_and_resuming_is_exact(name):
    run, resumed, by_torch = (run_of(name, (24, 8), seed) for seed in (0, 1, 2))
    state = run.train(0, 3).optimizer.state[run.parameters[0]]
    assert {key.removesuffix("_codes") for key in state if key.endswith("_codes")} == SERVED[name][3]
    resumed.step.load_state_dict(through_a_file(run.step.state_dict()))
    resumed.model.load_state_dict(run.model.state_dict())
    saved = through_a_file(run.optimizer.state_dict())
    assert {getattr(value, "dtype", torch.float32) for value in saved["state"][0].values()} == {torch.float32}
    by_torch.optimizer.load_state_dict(saved)
    assert_same(state_of(by_torch), state_of(run))
    assert_same(outcome(resumed.train(3, 5)), outcome(run.train(3, 5)))


@pytest.mark.full
@pytest.mark.parametrize("bits", [(32, 16), (24, 8, 8)], ids=name_of)
@pytest.mark.parametrize("name", [name for name in SERVED if SERVED[name][3]] + ["Adamax"])
def test_narrowed_state_follows_the_fp32_run(name, bits):
    """Each column has a drift and noise of its own size. Lion's signs flip with any rounding, so it strays most."""
    generator = torch.Generator().manual_seed(0)
    start, drift, *noise = torch.randn(502, 16, 32, generator=generator, device="cpu").to(torch.get_default_device())
    run, plain = Run([start], bits, maker(name)), parameter(start.bfloat16(), "fp32")
    reference = maker(name)([plain])
    for each in noise:
        plain.grad = ((0.3 * drift + each) * torch.logspace(-2, 0, 32)).bfloat16().float()
        run.feed(plain.grad)
        reference.step()
    moved, expected = (each - start.bfloat16() for each in (run.masters()[0], plain.detach()))
    error, bias = (moved - expected).norm() / expected.norm(), (moved * expected).sum() / expected.square().sum() - 1
    assert error < (0.02 if bits[1] == 16 else 0.2) and abs(bias) < (0.005 if bits[1] == 16 else 0.05)


@pytest.mark.all_engines
@pytest.mark.parametrize("mode", ["fp32", "fp16-master", "bf16-master"])
@pytest.mark.full
def test_the_bits_depend_on_neither_the_batches_nor_the_engine(mode, engine, monkeypatch):
    def trained():
        start = [torch.ones(130, 128), torch.ones(4, 3).t(), torch.ones(0, 3), torch.ones(())]
        return outcome(Run(start, (24, 8, 8), NAdam, mode, accumulation_steps=2).train(0, 6))

    monkeypatch.setenv("AMPSTEP_ENGINE", engine)
    ours = trained()
    monkeypatch.setenv("AMPSTEP_ENGINE", "torch")
    monkeypatch.setattr(batched, "SMALLEST_BATCH", 2**20)
    assert_same(ours, trained())


@pytest.mark.full
def test_a_batch_may_have_no_parameter_of_some_group():
    """This Lion calls `_foreach` functions for each group, and those refuse an empty list."""

    def make(parameters):
        parameters = list(parameters)
        return found("lion_pytorch.foreach", "Lion")([{"params": parameters[:2]}, {"params": parameters[2:]}])

    start = [torch.ones(40) for _ in range(4)]
    plain = [parameter(each, "fp32") for each in start]
    reference, run = make(plain), Run(start, (32, 32), make)
    for index in range(3):
        for p, g in zip(plain, drawn(plain, index), strict=True):
            p.grad = g
        run.step(sum(gradient(q, p.grad) for p, q in zip(plain, run.parameters, strict=True)))
        reference.step()
    assert_same(run.masters(), [p.detach() for p in plain])
    assert_same(without_masters(run.optimizer.state_dict()), reference.state_dict())


def test_sparse_adam():
    table, plain = torch.nn.Embedding(9, 4, sparse=True).bfloat16(), torch.nn.Embedding(9, 4, sparse=True)
    plain.load_state_dict(table.state_dict())
    step, reference = OptimizerStep(SparseAdam(table.parameters()), table, storage="32/8/8"), SparseAdam([plain.weight])
    for rows in map(torch.tensor, ([1, 2, 2], [2, 7])):
        step(table(rows).float().sum())
        reference.zero_grad()
        plain(rows).sum().backward()
        reference.step()
    with step.fp32_weights():
        assert_same(table.weight.detach(), plain.weight.detach())


def test_calls_are_bounded_and_adamw_beside_muon_keeps_its_kernels(monkeypatch, caplog):
    matrices, vector = [parameter(torch.ones(6, 6), "bf16-master") for _ in range(200)], parameter([1.0], "bf16-master")
    muon, adamw, calls = maker("Muon", ns_steps=1)(matrices), AdamW([vector]), []
    step = OptimizerStep([muon, adamw], storage="24/8")
    monkeypatch.setattr(
        torch_engine, "apply", lambda each, run=torch_engine.apply: (calls.extend(each.optimizers), run(each))
    )
    step(sum(gradient(p, 1.0) for p in [*matrices, vector]))
    assert (
        32 < calls.count(muon) <= 65 and (adamw in calls) == (default_engine() == "torch-fused") and not caplog.messages
    )
    assert {each.dtype for each in step.state_dict()["masters"].values()} == {torch.int8}
    assert muon.state[matrices[-1]]["momentum_buffer"].itemsize == 2 and "exp_avg_codes" in adamw.state[vector]


def test_a_step_hook_is_called_once_and_sees_all_gradients(caplog):
    run, straight, seen = run_of("NAdam", (24, 8)), run_of("NAdam", (24, 8)), []
    run.optimizer.register_step_pre_hook(lambda *_: seen.append([p.grad.dtype for p in run.parameters]))
    assert_same(outcome(run.train(0, 3)), outcome(straight.train(0, 3)))
    assert seen == [[torch.float32] * 5] * 3 and sum("widened to fp32" in each for each in caplog.messages) == 1


def test_a_failure_in_one_batch_leaves_a_usable_step(monkeypatch):
    run, calls, real = run_of("NAdam", (24, 8)).train(0, 1), [], torch_engine.apply
    with monkeypatch.context() as patch:
        patch.setattr(torch_engine, "apply", lambda each: (calls.append(each), 1 / (2 - len(calls)), real(each)))
        with pytest.raises(ZeroDivisionError):
            run.train(1, 2)
    assert len(run.optimizer.param_groups[0]["params"]) == 5
    assert all(p.dtype is torch.bfloat16 and "exp_avg_codes" in run.optimizer.state[p] for p in run.parameters)
    assert run.train(1, 2).step.updates == 2


@pytest.mark.parametrize(("name", "peak"), [("Muon", 6.1), ("Adafactor", 4.1)])
@pytest.mark.parametrize("window", [1, 2])
def test_the_peak(name, peak, window, monkeypatch):
    monkeypatch.setattr(packs, "CAPACITY", {"cpu": 2**13, "other": 2**13})
    make, size = maker(name, **{"ns_steps": 0} if name == "Muon" else {}), 256 * 128
    with Alive(1) as alive:
        model = torch.nn.ParameterList(torch.ones(256, 128, dtype=torch.bfloat16) for _ in range(64))
        storage = "24/8/8" if name == "Muon" else "24/32/8"
        step = OptimizerStep(make(model), model, max_grad_norm=1.0, accumulation_steps=window, storage=storage)
        for _ in range(2 * window):
            step(sum(p.sum().float() for p in model))
    # On top come the scratch and the optimizer's own temporaries for one batch, which is one tensor here.
    assert alive.peak <= peak * 64 * size + 20 * size


@pytest.mark.parametrize(("saved", "loaded"), [(None, (32, 32)), ((32, 8), None), ((32, 8), (32, 16))], ids=name_of)
@pytest.mark.parametrize("name", ["Muon", "Adamax"])
def test_a_checkpoint_moves_between_storages(name, saved, loaded):
    run, resumed = run_of(name, saved).train(0, 3), run_of(name, loaded, seed=1)
    resumed.model.load_state_dict(run.model.state_dict())
    resumed.step.load_state_dict(through_a_file(run.step.state_dict()))
    assert_same(outcome(resumed), outcome(run))


@pytest.mark.parametrize("name", ["Muon", "Adamax", "Adafactor"])
def test_a_fresh_step_is_a_template_and_a_pickle_goes_on(name, tmp_path):
    run, resumed = run_of(name, (24, 8)).train(0, 3), run_of(name, (24, 8), seed=1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save({"step": run.step, "model": run.model}, checkpoint_id=tmp_path)
        dcp.load({"step": resumed.step, "model": resumed.model}, checkpoint_id=tmp_path)
    copied, expected = pickle.loads(pickle.dumps(run)), outcome(run.train(3, 5))
    copied.optimizer._warned_capturable_if_run_uncaptured = True  # Pickling drops it, and Adafactor on a GPU needs it.
    assert_same([outcome(each.train(3, 5)) for each in (resumed, copied)], [expected] * 2)


def test_other_state_stays_fp32_in_a_bf16_export_and_after_an_early_load():
    run = run_of("Adamax", (24, 8)).train(0, 2)
    with optimizer_files.without_masters([run.optimizer], BF16):
        saved = run.optimizer.state_dict()
    assert (saved["state"][0]["exp_avg"].dtype, saved["state"][0]["exp_inf"].dtype) == (torch.bfloat16, torch.float32)
    del run.step
    gc.collect()
    (early := Adamax(run.parameters)).load_state_dict(saved)
    OptimizerStep(early, storage="24/8")
    assert early.state[run.parameters[0]]["exp_inf"].dtype is torch.float32


REFUSED = [
    ("prodigyopt", "Prodigy"),
    ("pytorch_optimizer", "DAdaptAdam"),
    ("timm.optim", "Lamb"),
    ("optimi", "AdamW"),
    ("schedulefree", "AdamWScheduleFree"),
    ("bitsandbytes.optim", "AdamW"),
    ("torchao.optim", "AdamW8bit"),
]


@pytest.mark.full
@pytest.mark.parametrize(("package", "name"), REFUSED)
def test_an_optimizer_that_couples_or_quantises_is_refused_by_its_full_name(package, name):
    optimizer = found(package, name)([parameter([1.0], "bf16-master")], lr=0.1)
    with pytest.raises(UnsupportedError, match=rf"{package}\S*\.{name} is not among.*leave storage out"):
        OptimizerStep(optimizer, storage="24/8")


class Normalised(torch.optim.SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 1.0)
        super().step()


class KeepsGradients(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data -= self.state[p].get("last", 0)
            self.state[p]["last"] = p.grad


@pytest.mark.parametrize("kind", [Normalised, KeepsGradients])
def test_a_listed_class_that_has_changed_fails_the_trial(kind, monkeypatch):
    monkeypatch.setitem(optimizers.ONE_BY_ONE, (__name__.split(".")[0], kind.__name__), optimizers.Narrowable())
    with pytest.raises(UnsupportedError, match="in a trial, it updated a parameter differently"):
        OptimizerStep(kind([parameter([1.0], "bf16-master")], lr=0.0), storage="24/8")


@pytest.mark.parametrize("is_asked", [True, False])
def test_one_that_cannot_be_compact_keeps_its_storage_and_the_step_says_so(is_asked, caplog):
    first, second = (parameter(torch.ones(2**14), "bf16-master") for _ in range(2))
    storage = "24/8/8" if is_asked else lambda _, p: "24/8/8" if p is first else None
    step = OptimizerStep([Adamax([first]), Normalised([second], lr=1.0)], storage=storage)
    for _ in range(2):
        step(gradient(first, 1.0) + gradient(second, 1.0))
    assert [each.dtype for each in step.state_dict()["masters"].values()] == [torch.int8, torch.float32]
    assert second.unique().item() == 1 - 2 / 128
    assert [f"{__name__}.Normalised" in each and "returns None" in each for each in caplog.messages] == [
        True
    ] * is_asked


@pytest.mark.parametrize("kind", [AdamW, NAdam])
@pytest.mark.parametrize("history", ["trained", "copied", "loaded", "loaded by torch"])
def test_zeroing_an_8_bit_moment_if_it_is_there_moves_as_in_fp32(kind, history, monkeypatch, engine):
    monkeypatch.setenv("AMPSTEP_ENGINE", engine)
    moves = []
    for bits in ((32, 32), (32, 8)):
        run = Run([torch.zeros(4)], bits, kind)
        for _ in range(8):
            run.feed(1.0)
        if history == "copied":
            run = copy.deepcopy(run)
        elif history != "trained":
            holder = run.step if history == "loaded" else run.optimizer
            holder.load_state_dict(through_a_file(holder.state_dict()))
        state, before = run.optimizer.state[run.parameters[0]], run.masters()[0]
        if "exp_avg" in state:
            state["exp_avg"].zero_()
        run.feed(-1.0)
        moves.append(run.masters()[0] - before)
    assert moves[0].min() > 0 and "exp_avg" not in list(state)
    torch.testing.assert_close(moves[1], moves[0], rtol=0.25, atol=0)


@pytest.mark.parametrize("kind", [AdamW, NAdam])
def test_reading_an_8_bit_moment_changes_nothing(kind):
    run, straight = (Run(values("NAdam"), (24, 8), kind).train(0, 3) for _ in range(2))
    for key in ("exp_avg", "exp_avg_sq"):
        assert_same([run.optimizer.state[p].get(key).float() for p in run.parameters], straight.moments(key))
    assert_same(outcome(run.train(3, 5)), outcome(straight.train(3, 5)))


@pytest.mark.full
@pytest.mark.cpu_only
def test_trainer_with_adafactor(tmp_path, caplog):
    runs = pytest.importorskip("tests.integrations.trainer_runs")
    from ampstep.integrations.transformers import AmpStepTrainer

    def trained(storage, folder, resume=None):
        arguments = {"optim": "adafactor", "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
        options = {"step_options": {"storage": storage}}
        trainer = runs.build(AmpStepTrainer, tmp_path / folder, runs.gpt2().bfloat16(), options=options, **arguments)
        trainer.train(resume and str(tmp_path / resume))
        with trainer.step.fp32_weights():
            return [p.detach().clone() for p in trainer.model.parameters()]

    torch.testing.assert_close(trained("32/32", "exact"), trained(None, "default"), rtol=0, atol=1e-4)
    assert_same(trained("24/32/8", "first"), trained("24/32/8", "second", "first/checkpoint-2"))
    assert not any("widened to fp32" in each for each in caplog.messages)


@pytest.mark.cuda_only
def test_an_optimizer_that_runs_only_on_a_gpu_has_its_trial_there():
    """So it is with lion-pytorch's `use_triton=True`, which puts a kernel in the place of `update_fn`."""
    lion = pytest.importorskip("lion_pytorch").Lion([p := parameter([1.0], "bf16-master")], lr=2**-10)

    def only_on_a_gpu(weight, *arguments, plain=lion.update_fn):
        assert weight.is_cuda
        plain(weight, *arguments)

    lion.update_fn = only_on_a_gpu
    (step := OptimizerStep(lion, storage="32/8"))(gradient(p, 1))
    with step.fp32_weights():
        assert p.item() == 1 - 2**-10
