"""With no option set, each of these gives the right result or an error, and what is legitimate stays quiet."""

import copy
import functools
import gc
from types import MethodType

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.optim import SGD, AdamW
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from ampstep import BackwardError, LossScale, OptimizerStep, UnsupportedError, cast_model
from tests.support import assert_same, gradient, mlp, mlp_loss, parameter, through_a_file, weights

pytestmark = pytest.mark.every_case


@pytest.mark.parametrize("call", ["step", "flush", "flush in a window"])
def test_a_plain_backward_pass_is_an_error(call):
    step = OptimizerStep(SGD([p := parameter([0.0])], lr=1), accumulation_steps=2)
    if call == "flush in a window":
        step(gradient(p, 1))
    gradient(p, 3).backward()
    with pytest.raises(BackwardError, match="custom_backward"):
        step(gradient(p, 1)) if call == "step" else step.flush()
    assert (p.item(), step.pending) == (0, call == "flush in a window")


@pytest.mark.parametrize("how", ["step", "custom_backward", "closure"])
def test_a_gan_needs_no_option(how, caplog):
    g, d = parameter([2.0]), parameter([3.0])
    model = nn.ParameterList([g, d])
    steps = {p: OptimizerStep(SGD([p], lr=0.5), model) for p in (g, d)}
    for p in (g, d, g, g, d):
        if how == "custom_backward":
            steps[p].custom_backward(lambda scale: (scale * (g * d).sum()).backward() or 0.0)
        else:
            steps[p]((g * d).sum() if how == "step" else lambda: (g * d).sum())
    assert (g.item(), d.item(), caplog.messages) == (-2.25, 3.875, [])


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_plain_pass_beside_another_steps_is_still_an_error(order):
    """As in a GAN whose discriminator still calls `backward()` for its real batch."""
    g, d = parameter([2.0]), parameter([3.0])
    generator, discriminator = (OptimizerStep(SGD([p], lr=1)) for p in (g, d))
    passes = [lambda: gradient(d, 1).backward(), lambda: generator((g * d).sum())]
    for each in passes if order == "before" else passes[::-1]:
        each()
    with pytest.raises(BackwardError):
        discriminator(gradient(d, 1))


def test_gradients_from_before_a_parameter_came_to_the_step_go_in_silence(caplog):
    p, q = parameter([0.0]), parameter([0.0])
    gradient(p, 3).backward()
    step = OptimizerStep(optimizer := SGD([p], lr=1))
    step(gradient(p, 1) + gradient(q, 5))
    optimizer.add_param_group({"params": [q]})
    step(gradient(p, 1) + gradient(q, 1))
    assert (p.item(), q.item(), caplog.messages) == (-2, -1, [])


def test_an_optimizer_that_idles_for_many_windows(caplog):
    p, q = parameter([0.0]), parameter([0.0])
    step = OptimizerStep([SGD([p], lr=1), SGD([q], lr=1)])
    for index in range(200):
        step(gradient(p if index < 199 else q, 1))
    assert (p.item(), q.item(), caplog.messages) == (-199, -1, [])


@pytest.mark.parametrize("kind", [SGD, AdamW])
@pytest.mark.parametrize("step_is", ["new", "used", "gone"])
def test_a_loop_that_still_calls_optimizer_step_on_16_bit_weights(kind, step_is):
    step = OptimizerStep(optimizer := kind([p := parameter([1.0], "bf16-master")], lr=2e-4))
    if step_is != "new":
        step(gradient(p, 1))
        optimizer.step()  # With no gradients it does no harm.
    if step_is == "gone":
        del step
        gc.collect()
    gradient(p, 1).backward()
    with pytest.raises(UnsupportedError, match=r"step\(loss\)"):
        optimizer.step()


@pytest.mark.parametrize("precision", ["auto", "bf16"])
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.cpu_only)])
def test_the_users_own_autocast_to_fp16(precision, is_compiled, device):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)

    def loss():
        with torch.autocast(torch.device(device).type, torch.float16):
            return model(torch.ones(1, 1)).float().sum() * 1e-8

    loss = torch.compile(loss, backend="aot_eager") if is_compiled else loss
    with pytest.raises(UnsupportedError, match="precision='fp16'"):
        OptimizerStep(SGD(model.parameters(), lr=1e8), model, precision=precision)(loss())
    OptimizerStep(SGD(model.parameters(), lr=1e8), model, precision="fp16")(loss())
    assert model.weight.item() == pytest.approx(-1, rel=1e-3)


@pytest.mark.parametrize("updates_before", [0, 2])
def test_parameters_that_were_replaced_are_an_error(updates_before):
    step = OptimizerStep(SGD((model := mlp()).parameters(), lr=0.1), model)
    for index in range(updates_before):
        step(mlp_loss(step, model, index))
    model[3].load_state_dict(copy.deepcopy(model[3].state_dict()), assign=True)
    before = weights(step)
    for _ in range(2):
        with pytest.raises(UnsupportedError, match="3.weight, 3.bias were replaced"):
            step(mlp_loss(step, model, 0))
    assert_same((weights(step), step.updates), (before, updates_before))


@pytest.mark.parametrize("trainer", ["plain", "step", None])
def test_a_plain_optimizer_beside_a_loss_scale_is_an_error(trainer):
    """It would apply the scaled gradient."""
    model = nn.ParameterList([p := parameter([0.0]), q := parameter([0.0])])
    step, other = OptimizerStep(SGD([p], lr=1), model, loss_scale=LossScale(4.0)), SGD([q], lr=1)
    other_step = OptimizerStep(other) if trainer == "step" else None
    step(gradient(p, 1) + gradient(q, 1))
    if trainer == "plain":
        other.step()
        with pytest.raises(UnsupportedError, match="still have the loss scale"):
            step(gradient(p, 1))
        return
    if other_step is not None:
        other_step(gradient(q, 1))
    assert step(gradient(p, 1)).updated and p.item() == -2


@pytest.mark.cpu_only
def test_a_compiled_part_outside_autocast_has_fp32_gradients():
    from torch._functorch import config

    if not hasattr(config, "backward_pass_autocast"):
        pytest.skip("this torch cannot be told")

    class Partly(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x)

    nn.init.zeros_((model := Partly(1, 1, bias=False)).weight)
    compiled = torch.compile(model, backend="aot_eager")
    step = OptimizerStep(SGD(model.parameters(), lr=1), compiled, precision="bf16")
    with step.autocast():
        loss = compiled(torch.full((1, 1), 1.003)).sum()
    step(loss)
    assert model.weight.item() == pytest.approx(-1.003, rel=1e-6) and config.backward_pass_autocast != "off"


class Wrapping(torch.Tensor):
    """Keeps its values in another tensor, as the weights of torchao's int8 and float8 training do."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        result = function(*tree_map_only(cls, lambda each: each.inner, args), **(kwargs or {}))
        return (
            return_and_correct_aliasing(function, args, kwargs or {}, cls(result))
            if "detach" in str(function)
            else result
        )


def test_a_16_bit_subclass_that_cannot_have_a_master_is_refused():
    wrapped = nn.Parameter(Wrapping(torch.ones(2, dtype=torch.bfloat16)))
    with pytest.raises(UnsupportedError, match="16-bit Wrapping.*precision='bf16'"):
        OptimizerStep(SGD([wrapped], lr=1))
    assert OptimizerStep(SGD([wrapped.requires_grad_(False), p := parameter([0.0])], lr=1))(gradient(p, 1)).updated


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_weights_that_a_model_lists_stay_fp32(dtype):
    model = nn.ModuleDict({"router": nn.Linear(2, 2), "wo": nn.Linear(2, 2), "other": nn.Linear(2, 2)})
    model._keep_in_fp32_modules_strict, model._keep_in_fp32_modules = ["router.bias"], {"wo"}
    kept = [
        name for name, each in cast_model(nn.Sequential(model), dtype).named_parameters() if each.dtype is not dtype
    ]
    assert kept == ["0.router.bias", *["0.wo.weight", "0.wo.bias"] * (dtype is torch.float16)]


class AfterALinear(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.layer = nn.Linear(4, 4), layer

    def forward(self, x):
        if isinstance(self.layer, nn.EmbeddingBag):
            return self.layer(torch.arange(4).expand(4, 4), per_sample_weights=self.first(x) + x)
        return self.layer(self.first(x), x) if isinstance(self.layer, nn.Bilinear) else self.layer(self.first(x))


DELICATE = {
    "Bilinear": lambda: nn.Bilinear(4, 4, 2),
    "EmbeddingBag": lambda: nn.EmbeddingBag(4, 2, mode="sum"),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
    "fake quantised": lambda: torch.ao.nn.qat.Linear(4, 4, qconfig=torch.ao.quantization.get_default_qat_qconfig()),
}


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", DELICATE)
def test_torchs_layers_that_cannot_bear_16_bits_stay_fp32(name):
    model, x = AfterALinear(DELICATE[name]()), torch.randn(4, 4)
    expected = model(x)
    step = OptimizerStep(SGD(cast_model(model, torch.bfloat16).parameters(), lr=0.1), model)
    assert max(model.layer.parameters(), key=torch.numel).dtype is torch.float32
    with step.autocast():
        found = model(x).float()
    torch.testing.assert_close(found, expected, rtol=0, atol=0.05)
    assert step(found.sum()).updated


def test_a_cast_model_whose_forward_is_wrapped_and_unwrapped_still_takes_fp32():
    model = mlp("bf16-master")
    expected, function = model(x := torch.randn(2, 6)), model.forward.__func__
    model.forward = MethodType(functools.wraps(function)(lambda *args: function(*args)), model)
    assert_same(model(x), expected)
    forward = model.forward
    while hasattr(forward, "__wrapped__"):
        forward = forward.__wrapped__
    model.forward = MethodType(forward, model)
    assert_same(model(x), expected)


@pytest.mark.parametrize(("kind", "storage"), [(AdamW, None), (AdamW, "32/16"), (torch.optim.NAdam, "32/16")])
@pytest.mark.parametrize("wraps", [False, True])
def test_a_step_method_that_is_patched_on_the_class_is_called_once_per_update(kind, storage, wraps, monkeypatch):
    ours = [parameter(torch.zeros(2**20), "bf16-master") for _ in range(2)]
    step, calls = OptimizerStep(kind(ours), storage=storage), []
    step(sum(gradient(p, 1) for p in ours))
    original = kind.step

    def patched(self, *args):
        calls.append(sum(p.grad is not None for p in ours))
        return original(self, *args)

    monkeypatch.setattr(kind, "step", functools.wraps(original)(patched) if wraps else patched)
    step(sum(gradient(p, 1) for p in ours))
    assert calls == [2]


def test_the_gradients_of_two_losses_and_then_a_step():
    step = OptimizerStep(SGD([p := parameter([2.0])], lr=1), precision="fp16", loss_scale=4.0)
    square = p.square()
    first, second = (3 * square).sum(), square.sum()
    (one,), (other,) = (step.grad(each, p, retain_graph=True) for each in (first, second))
    step(first + (one / other).item() * second)
    assert p.item() == 2 - 24


@pytest.mark.parametrize("mode", ["bf16-master", "fp16-master"])
@pytest.mark.parametrize("storage", [None, "32/16"])
def test_an_optimizer_that_is_loaded_before_its_step_is_built_resumes_exactly(mode, storage, caplog):
    def trained(saved=None, first=0):
        optimizer = AdamW((model := mlp(mode)).parameters())
        if saved is not None:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        step = OptimizerStep(optimizer, model, loss_scale=16.0, storage=storage)
        loaded = copy.deepcopy(optimizer.state_dict()["state"])
        step(1e-3 * mlp_loss(step, model, first))
        return through_a_file((model.state_dict(), optimizer.state_dict())), loaded

    saved, _ = trained()
    assert_same(trained(through_a_file(saved), 1)[1], saved[1]["state"])
    assert not [each for each in caplog.messages if "rounded" in each]


def test_second_moments_that_torch_has_rounded_to_fp16_are_an_error():
    gradient(p := parameter([1.0]), 1e-3).backward()
    (theirs := AdamW([p])).step()
    (optimizer := AdamW([parameter([1.0], "fp16-master")])).load_state_dict(theirs.state_dict())
    with pytest.raises(UnsupportedError, match="after building the step"):
        OptimizerStep(optimizer)


@pytest.mark.parametrize("is_step_gone", [False, True])
def test_a_schedule_free_optimizers_modes_work_on_the_masters(is_step_gone):
    schedulefree = pytest.importorskip("schedulefree")
    p, q = parameter([1.0], "bf16-master"), parameter([1.0])
    ours, theirs = (schedulefree.AdamWScheduleFree([each], lr=2e-4) for each in (p, q))
    step = OptimizerStep(ours)
    for each in (ours, theirs):
        each.train()
    for _ in range(5):
        step(gradient(p, 1))
        q.grad = torch.ones_like(q)
        theirs.step()
    if is_step_gone:
        del step
    for each in (ours, theirs):
        each.eval()
    assert cast_model(nn.ParameterList([p]), torch.float32)[0].item() == q.item() != 1


@pytest.mark.parametrize("lacking", ["TensorGuards", "_storage_Use_Count"])
def test_a_torch_that_lacks_a_private_name_is_only_slower(lacking, engine, monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards if lacking == "TensorGuards" else torch._C, lacking, raising=False)
    p = parameter([1.0, 1.0], "bf16-master")
    step = OptimizerStep(SGD([p], lr=2**-12), accumulation_steps=2, engine=engine)
    for index in range(8):
        if index == 4:
            p.data = p.data.repeat_interleave(2)[::2].clone()
        step(gradient(p, 1))
    assert weights(step)[0].tolist() == [1 - 2**-10] * 2
