"""Any optimizer, against the same one in a plain loop."""

import copy
import importlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ampstep import OptimizerStep
from tests.support import assert_same, gradient, make_step, mlp, mlp_loss, parameter, weights, without_masters

NAMES = sorted(
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and name not in ("Optimizer", "LBFGS")
)
OPTIONS = {"SGD": {"momentum": 0.9}, "Adagrad": {"initial_accumulator_value": 0.1}, "RMSprop": {"centered": True}}


def torch_optimizer(name):
    return lambda parameters: getattr(torch.optim, name)(parameters, lr=0.01, **OPTIONS.get(name, {}))


def third_party(module, name, **options):
    def build(parameters):
        pytest.importorskip(module.split(".")[0])
        optimizer = getattr(importlib.import_module(module), name)(parameters, **options)
        getattr(optimizer, "train", lambda: None)()
        return optimizer

    return build


BUILDERS = {name: torch_optimizer(name) for name in NAMES} | {
    "transformers.Adafactor": third_party("transformers.optimization", "Adafactor"),
    "AdamWScheduleFree": third_party("schedulefree", "AdamWScheduleFree", lr=0.01),
    "Lion": third_party("lion_pytorch", "Lion", lr=0.01, weight_decay=0.1),
}


def exact(shape):
    """Values that every dtype holds exactly, also after the weights and the loss scale of these tests."""
    return torch.randint(-8, 9, shape) / 8


def loss_for(name, p, g):
    if name == "SparseAdam":
        return gradient(nn.functional.embedding(torch.arange(len(p)), p, sparse=True), g)
    return gradient(p, g)


@pytest.mark.parametrize("name", BUILDERS)
def test_every_optimizer_in_every_mode_equals_its_fp32_self(name, mode):
    starts = [exact((4, 3)), exact((3, 5))]
    ours, plain = [parameter(start, mode) for start in starts], [parameter(start) for start in starts]
    optimizer, reference = BUILDERS[name](ours), BUILDERS[name](plain)
    step = make_step(optimizer, mode=mode, engine="torch", accumulation_steps=2)
    for _ in range(6):
        batches = [[exact(start.shape) for start in starts] for _ in range(2)]
        for batch in batches:
            step([loss_for(name, p, g) for p, g in zip(ours, batch, strict=True)])
            sum(loss_for(name, p, g / 2) for p, g in zip(plain, batch, strict=True)).backward()
        reference.step()
        reference.zero_grad()
    assert step.updates == 6 and not torch.equal(plain[0], starts[0])
    assert_same(weights(step), [p.detach() for p in plain])
    assert_same([p.detach() for p in ours], [p.detach().to(ours[0].dtype) for p in plain])
    assert_same(without_masters(optimizer.state_dict()), reference.state_dict())


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("SparseAdam", "Muon")])
def test_fp32_equals_a_plain_loop_bit_for_bit(name):
    model, plain = mlp(), mlp()
    optimizer, reference = BUILDERS[name](model.parameters()), BUILDERS[name](plain.parameters())
    schedule, plain_schedule = (torch.optim.lr_scheduler.CosineAnnealingLR(o, 10) for o in (optimizer, reference))
    step = OptimizerStep(optimizer, model, scheduler=schedule, engine="torch")
    for index in range(10):
        step(mlp_loss(step, model, index))
        reference.zero_grad()
        mlp_loss(step, plain, index).backward()
        reference.step()
        plain_schedule.step()
    assert_same(model.state_dict(), plain.state_dict())


def test_a_schedule_free_optimizer_switches_to_its_average_on_the_masters(mode):
    start = exact((4, 3))
    p, plain = parameter(start, mode), parameter(start)
    optimizer, reference = BUILDERS["AdamWScheduleFree"]([p]), BUILDERS["AdamWScheduleFree"]([plain])
    step = make_step(optimizer, mode=mode)
    for switch in ("eval", "train", "eval"):
        for _ in range(3 if switch == "eval" else 0):
            g = exact(start.shape)
            step(gradient(p, g))
            plain.grad = g
            reference.step()
        with step.fp32_weights():
            getattr(optimizer, switch)()
        getattr(reference, switch)()
        assert_same(weights(step), [plain.detach()])
        assert_same(p.detach(), plain.detach().to(p.dtype))


def test_fused_sgd_survives_a_parameter_that_joins_late(mode):
    early, late = parameter([0.0], mode), parameter([0.0], mode)
    step = make_step(torch.optim.SGD([early, late], lr=1, momentum=0.5, fused=True), mode=mode, engine="torch")
    step(gradient(early, 1))
    step(gradient(early, 1) + gradient(late, 1))
    assert (early.item(), late.item()) == (-2.5, -1)


@pytest.mark.parametrize("fused", [None, True])
def test_optimizer_hooks_run_and_see_true_gradients(mode, fused):
    p, seen = parameter([0.0], mode), []
    optimizer = torch.optim.AdamW([p], fused=fused)
    step = make_step(optimizer, mode=mode, max_grad_norm=1)
    step(gradient(p, 4))
    optimizer.register_step_pre_hook(lambda *_: seen.append(p.grad.item()))
    optimizer.register_step_post_hook(lambda *_: seen.append("after"))
    step(gradient(p, 4))
    assert seen == [pytest.approx(1), "after"] and step.engine == "torch"


def test_complex_parameters_equal_a_plain_loop():
    p = nn.Parameter(torch.randn(5, dtype=torch.complex64))
    plain, x = copy.deepcopy(p), torch.randn(5, dtype=torch.complex64)
    reference = torch.optim.Adam([plain], lr=0.1)
    step = OptimizerStep(torch.optim.Adam([p], lr=0.1), max_grad_norm=1, accumulation_steps=2, loss_scale=4.0)
    for _ in range(3):
        for _ in range(2):
            result = step((p.conj() * x).abs().square().sum())
        (plain.conj() * x).abs().square().sum().backward()
        plain.grad = plain.grad.resolve_conj()  # Autograd leaves a lazy conjugate, which plain torch cannot step with.
        assert result.grad_norm == pytest.approx(float(nn.utils.clip_grad_norm_([plain], 1)), rel=1e-5)
        reference.step()
        reference.zero_grad()
    torch.testing.assert_close(p, plain)


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        x = self[0](x)
        for layer in list(self)[1:]:
            x = checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.parametrize("wrapper", ["checkpoint", "reentrant checkpoint", "compile"])
def test_wrapped_models_train_as_plain_ones(mode, wrapper):
    outcomes = []
    for wrapped in (False, True):
        model = mlp(mode)
        if wrapped and wrapper == "compile":
            torch.compiler.reset()
            model = torch.compile(model, backend="aot_eager")
        elif wrapped:
            model = Checkpointed(*model)
            model.reentrant = wrapper.startswith("reentrant")
        step = make_step(torch.optim.SGD(model.parameters(), lr=0.1), model, mode=mode, accumulation_steps=2)
        torch.manual_seed(1)
        for x in torch.randn(6, 4, 6):
            with step.autocast():
                loss = model(x).float().square().mean()
            step(loss)
        outcomes.append({name: tensor.detach() for name, tensor in step.named_parameters()})
    torch.testing.assert_close(*outcomes, rtol=0, atol=1e-6 if mode == "fp32" else 2e-3)
